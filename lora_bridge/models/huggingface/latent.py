"""Multi-head latent attention in the sampler, which caches a token's latent in place of every head's key and value.

A head's key and value are linear in the latent. So a decode step moves the key's matrix onto the query, attends over
the latents as over one shared head, and applies the value's matrix to the result.

Shapes: T tokens; N heads; R latent size; D size of a key's unrotated part; V value size.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.models.huggingface.attention import AttentionLayer, AttentionPattern
from lora_bridge.models.routing import wrapped_method


class LatentAttention:
    """Holds a model's latent attention layers. Most models have none, and then this changes nothing."""

    def __init__(self, decoder: nn.Module) -> None:
        self._blocks: dict[Any, Any] = {
            each.layer_idx: each for each in decoder.modules() if hasattr(each, "expand_kv")
        }
        self._matrices: dict[int, list[Tensor]] = {}

    @contextmanager
    def compressed(self) -> Iterator[None]:
        """Makes these layers give their pattern one head: the latent as value, and with the rotated part as key."""
        with ExitStack() as stack:
            stack.callback(self._matrices.clear)
            for index, block in self._blocks.items():
                stack.enter_context(wrapped_method(block, "expand_kv", _keep_latent))
                self._matrices[index] = _matrices(block)
            yield

    def expand(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns every head's keys and values, with which a whole prompt is cheaper to compute."""
        if (block := self._blocks.get(layer.index)) is None:
            return key, value
        return type(block).expand_kv(block, value, key[..., value.shape[3] :])

    def absorbed(self, pattern: AttentionPattern) -> AttentionPattern:
        """Returns a pattern that runs `pattern` on the latents."""

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if layer.index not in self._matrices:
                return pattern(layer, query, key, value)
            key_NDR, value_NVR = self._matrices[layer.index]
            size = key_NDR.shape[1]
            query = torch.cat([query[..., :size] @ key_NDR, query[..., size:]], dim=3)
            return (pattern(layer, query, key, value).transpose(1, 2) @ value_NVR.mT).transpose(1, 2)

        return attend if self._blocks else pattern


def _keep_latent(expand: Any, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotated], dim=3), latent


def _matrices(block: Any) -> list[Tensor]:
    """Returns the [N, D, R] and [N, V, R] matrices. They come from calling the layer, so they include its adapter."""
    norm_R = block.kv_a_layernorm.weight
    identity_RR = torch.eye(len(norm_R), dtype=norm_R.dtype, device=norm_R.device)
    both = block.kv_b_proj(identity_RR).T.unflatten(0, (block.num_heads, -1))
    return [part.contiguous() for part in both.split([block.qk_nope_head_dim, block.v_head_dim], dim=1)]
