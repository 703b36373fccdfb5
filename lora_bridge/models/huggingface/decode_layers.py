"""A model's layers in a decode step: attention over the paged cache, and a fused forward for the usual layer.

The usual layer is norm, attention with a rotary embedding, add, norm, MLP or experts, add. transformers spends some
twenty small operators around its matmuls, and in decoding each costs a launch. Ours keeps the layer's own linears,
adapters and MLP, and fuses what lies between them. Any other layer runs as it is.

Shapes: B sequences, which the model sees as one row of B tokens; H hidden; N query heads; M key heads; D head size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from lora_bridge.adapters.self_check import WrongResultError, tolerance
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import AttentionLayer
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.routing import wrapped_method
from lora_bridge.ops import paged
from lora_bridge.ops.norm import add_rms_norm
from lora_bridge.ops.registry import FastPath

FUSED_LAYERS = FastPath("fused decode layers", fallback="decoding runs the model's own layers")

_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm"}
_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj"}


@dataclass(frozen=True)
class PagedAttention:
    """The attention pattern of a decode step: it stores each sequence's new key, and attends over its pages."""

    caches: Mapping[int, paged.LayerCache]
    tables: Mapping[int | None, paged.PageTable]

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query_BND, key_BMD, value_BMD = (x[0].transpose(0, 1) for x in (query, key, value))
        cache, pages = self.of(layer)
        paged.store(key_BMD, value_BMD, cache, pages)
        return paged.attend(query_BND, cache, pages, layer.scale, layer.sinks_N)[None]

    def of(self, layer: AttentionLayer) -> tuple[paged.LayerCache, paged.PageTable]:
        pages = self.tables[layer.window]
        return self.caches[layer.index], pages.since_chunk_start if layer.is_chunked else pages


def fused_layers_match(model: Any, attention_layers: Sequence[AttentionLayer], decode: Callable[[], None]) -> bool:
    """Runs `decode`, and tells whether our fused forward matches each layer's own on the same input."""

    def compare(attention: AttentionLayer, layer: Any, args: tuple, kwargs: dict, expected: Tensor) -> None:
        errors_B = (_fused_forward(layer, attention, *args, **kwargs) - expected).float().norm(dim=-1)
        updates_B = (expected - args[0]).float().norm(dim=-1)
        # The median, since rounding may flip an expert in one row.
        if not (errors_B / updates_B).median() <= max(1e-4, tolerance(expected.dtype)):
            raise WrongResultError(f"layer {attention.index} of {type(model).__name__} computes something else")

    def check() -> None:
        with ExitStack() as hooks:
            for layer, attention in _usual_layers(model, attention_layers):
                hooks.enter_context(layer.register_forward_hook(partial(compare, attention), with_kwargs=True))
            decode()

    return FUSED_LAYERS.accepts(model.device, check)


@contextmanager
def fused_layers(model: Any, attention_layers: Sequence[AttentionLayer]) -> Iterator[None]:
    """Makes the decoder layers run our fused forward in the block's decode steps. Other calls run their own."""

    def choose(layer: Any, attention: AttentionLayer, own_forward: Callable, /, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(kwargs.get("attention_pattern"), PagedAttention):
            return _fused_forward(layer, attention, *args, **kwargs)
        return own_forward(*args, **kwargs)

    with ExitStack() as stack:
        for layer, attention in _usual_layers(model, attention_layers):
            stack.enter_context(wrapped_method(layer, "forward", partial(choose, layer, attention)))
        yield


def _usual_layers(model: Any, attention_layers: Sequence[AttentionLayer]) -> list[tuple[Any, AttentionLayer]]:
    layers = list(getattr(decoder_of(model), "layers", ()))
    if len(layers) != len(attention_layers) or not all(map(_is_usual, layers)):
        raise UserError(f"{type(model).__name__} has another kind of layer")
    return list(zip(layers, attention_layers, strict=True))


def _is_usual(layer: Any) -> bool:
    """Tells whether a decoder layer has exactly the submodules that our fused forward runs. It would skip any other."""
    parts = {name for name, _ in layer.named_children()}
    if not parts > _PARTS or len(parts - _PARTS) != 1:
        return False
    # A cap on the projections acts only on outliers, so comparing outputs would not show it.
    is_capped = getattr(getattr(layer.self_attn, "config", None), "clip_qkv", None) is not None
    return (
        not is_capped and {name for name, _ in layer.self_attn.named_children()} - {"q_norm", "k_norm"} == _PROJECTIONS
    )


def _fused_forward(
    layer: Any,
    attention: AttentionLayer,
    hidden_1BH: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attention_pattern: PagedAttention,
    **_: Any,
) -> Tensor:
    block = layer.self_attn
    cache, pages = attention_pattern.of(attention)
    head_size = cache.key_SMD.shape[2]
    cos, sin = (x[0] for x in position_embeddings)
    if cos.shape[1] not in (head_size, head_size // 2) or cache.value_SMV.shape != cache.key_SMD.shape:
        raise UserError(f"{type(block).__name__} rotates only a part of each head, or has values of another size")
    multiplier = getattr(layer, "residual_multiplier", 1)

    def heads(x: Tensor, norm: Any = None) -> Tensor:
        if norm is not None:  # over each head, or over all of them, as its weight says
            x = norm(x.view(-1, len(norm.weight)))
        return x.view(len(cos), -1, head_size)

    def scaled(update: Tensor) -> Tensor:
        return update if multiplier == 1 else update * multiplier

    normed_BH = layer.input_layernorm(hidden_1BH[0])
    query_BND = heads(block.q_proj(normed_BH), getattr(block, "q_norm", None))
    key_BMD = heads(block.k_proj(normed_BH), getattr(block, "k_norm", None))
    query_BND = paged.rotate_and_store(query_BND, key_BMD, heads(block.v_proj(normed_BH)), cos, sin, cache, pages)
    update_BH = block.o_proj(paged.attend(query_BND, cache, pages, attention.scale, attention.sinks_N).flatten(1))

    norm = layer.post_attention_layernorm
    hidden_BH, normed_BH = add_rms_norm(hidden_1BH[0], scaled(update_BH), norm.weight, norm.variance_epsilon)
    (mlp,) = (child for name, child in layer.named_children() if name not in _PARTS)
    output = mlp(normed_BH[None])
    return hidden_BH + scaled(output[0] if isinstance(output, tuple) else output)
