"""Adapters on megatron-core and Transformer Engine layers."""
