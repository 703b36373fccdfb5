"""An import path that was released. `get_weights` is also exported by `lora_bridge` itself."""

from lora_bridge.models.adapted import get_weights

__all__ = ["get_weights"]
