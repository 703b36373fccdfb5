"""Handles the differences between Transformer Engine (TE) builds and platforms. TE is imported only when needed."""

from lora_bridge.vendors.rocm import install_rocm_fallback

__all__ = ["install_rocm_fallback"]
