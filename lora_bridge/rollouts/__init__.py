"""Samples completions from the current adapter on a vLLM or SGLang server."""
