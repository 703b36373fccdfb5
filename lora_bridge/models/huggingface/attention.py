"""Our implementation of transformers' attention interface: the caller of the model says which keys each query sees.

Shapes: B batch; N query heads; M key heads; Q queries; K keys; D head size.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.grouped import ALIGNMENT
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.language_model import decoder_of

_IMPLEMENTATION = "lora_bridge"
_PROBE = "lora_bridge_probe"
# The attribute of an attention module in which `read_windows` leaves its window, and whether that is a chunk.
_WINDOW = "_lora_bridge_window"
# The settings of a config that limit how far back some layers see.
WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
# Queries per call where a mask is needed, which bounds the mask's size.
_BLOCK = 512
# For fewer queries than this, the CPU's kernel is several times faster in fp32 than in 16 bits.
_FEW_QUERIES = 192
_LARGEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class AttentionLayer:
    """One layer's settings. A query sees the last `window` keys, its own included. Sinks are logits with no value.

    If the layer `is_chunked`, a sequence is cut into chunks of `window` tokens, and a query sees only into its own.
    """

    index: int
    scale: float
    window: int | None
    sinks_N: Tensor | None
    is_chunked: bool = False


class AttentionPattern(Protocol):
    """Computes a layer's attention, and so decides which keys each query sees.

    The model takes one as `attention_pattern`. It takes [B, heads, tokens, D] tensors and returns [B, Q, N, D].
    """

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


def use_attention_patterns(model: Any) -> None:
    """Switches the model to our attention. From then on, every call of it must pass an `attention_pattern`."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    model.config._attn_implementation = _IMPLEMENTATION
    read_windows(model)


@torch.no_grad()
def read_windows(model: Any) -> None:
    """Finds each layer's sliding window, from the mask that the model builds for that layer from its config.

    The `sliding_window` argument of the attention call is no guide: some families leave it out, and use only the mask.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ()

    def describe_mask(local_size: int | None = None, **_: Any) -> Tensor:
        return torch.full((1, 1, 1, 1), local_size or 0, device="cpu")

    def note_window(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: Any) -> tuple:
        if mask is not None:
            is_chunked = bool(layer_types) and layer_types[module.layer_idx] == "chunked_attention"
            setattr(module, _WINDOW, (int(mask) or None, is_chunked))
        return query.new_zeros(1, 1, query.shape[1], value.shape[3]), None

    if any(getattr(config, key, None) for key in WINDOW_KEYS):
        AttentionMaskInterface.register(_PROBE, describe_mask)
        AttentionInterface.register(_PROBE, note_window)
        token = torch.ones(1, 1, dtype=torch.int64, device=model.device)
        with _implementation(model, _PROBE):
            decoder_of(model)(input_ids=token, attention_mask=token, use_cache=False)


def stock_attention(model: Any) -> AbstractContextManager[None]:
    """Switches back to transformers' eager attention, for calls that pass no pattern, such as `generate`."""
    return _implementation(model, "eager") if model.config._attn_implementation == _IMPLEMENTATION else nullcontext()


@contextmanager
def _implementation(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def causal_attention(layer: AttentionLayer, query_BNQD: Tensor, key_BMKD: Tensor, value_BMKD: Tensor) -> Tensor:
    """Attends from the last Q of K positions. Returns [B, N, Q, D], and never holds a Q x K score matrix per head."""
    num_queries, num_keys = query_BNQD.shape[2], key_BMKD.shape[2]
    window = min(layer.window or num_keys, num_keys)
    if num_queries == num_keys == window:
        return masked_attention(layer, query_BNQD, key_BMKD, value_BMKD, None)
    blocks, start = [], num_keys - num_queries
    for block_BNQD in query_BNQD.split(_BLOCK, dim=2):
        first, end = max(0, start - window + 1), start + block_BNQD.shape[2]
        positions_K = torch.arange(first, end, device=query_BNQD.device)
        distance_QK = positions_K[start - first :, None] - positions_K
        visible_QK = (distance_QK >= 0) & (distance_QK < window)
        if layer.is_chunked:
            visible_QK &= distance_QK <= positions_K[start - first :, None] % window
        blocks.append(
            masked_attention(layer, block_BNQD, key_BMKD[:, :, first:end], value_BMKD[:, :, first:end], visible_QK)
        )
        start = end
    return torch.cat(blocks, dim=2)


def masked_attention(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None
) -> Tensor:
    """Makes one fused attention call. `visible` broadcasts to [B, N, Q, K]; None means causal, with Q equal to K."""
    num_queries, value_size = query.shape[2], value.shape[3]
    if query.is_cpu and query.dtype.itemsize == 2 and num_queries < _FEW_QUERIES:
        return masked_attention(layer, query.float(), key.float(), value.float(), visible).to(query.dtype)
    if layer.sinks_N is not None:
        # Fused kernels know no sinks. So a sink becomes a first key with a zero value, along an extra feature in which
        # each query holds its head's sink logit.
        sinks = (layer.sinks_N / layer.scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
        query = torch.cat([query, F.pad(sinks, (0, ALIGNMENT - 1))], dim=3)
        key, value = (F.pad(x, (0, ALIGNMENT, 1, 0)) for x in (key, value))
        key[:, :, 0, -ALIGNMENT] = 1
        if visible is None:
            query = F.pad(query, (0, 0, 1, 0))  # keeps the causal diagonal in place
        else:
            visible = F.pad(visible, (1, 0), value=True)
    if query.is_cuda and (visible is not None or query.dtype == torch.float32 or query.shape[3] > _LARGEST_FLASH_HEAD):
        # The CUDA kernel that takes masks, fp32 and heads as large as Gemma 4's does not take grouped keys.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        visible,
        is_causal=visible is None,
        scale=layer.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return output[:, :, -num_queries:, :value_size]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    attention_pattern: AttentionPattern | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_pattern is None or softcap is not None or attention_mask is not None:
        raise UserError(f"{type(module).__name__} needs a kind of attention that cannot be packed")
    if not getattr(module, "is_causal", True):
        raise UserError(f"{type(module).__name__} is not causal")
    window, is_chunked = getattr(module, _WINDOW, (sliding_window, False))
    layer = AttentionLayer(module.layer_idx, scaling or query.shape[-1] ** -0.5, window, s_aux, is_chunked)
    return attention_pattern(layer, query, key, value), None
