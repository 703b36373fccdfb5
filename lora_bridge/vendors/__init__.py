"""What differs between Transformer Engine builds and platforms. Nothing here imports TE until it is needed."""

from lora_bridge.vendors.rocm import install_rocm_fallback

__all__ = ["install_rocm_fallback"]
