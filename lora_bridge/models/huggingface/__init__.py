"""Adapters on transformers models."""
