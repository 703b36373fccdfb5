"""Sampling from a transformers model in this process: a scheduler, a paged KV cache and a decode runner."""
