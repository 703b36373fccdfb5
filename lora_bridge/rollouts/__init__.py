"""Sampling completions from the current adapter: in this process, or on a vLLM or SGLang server."""
