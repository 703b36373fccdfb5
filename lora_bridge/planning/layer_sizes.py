"""The widths of a model's layers, read off its projections, so that the memory estimate needs no code for a family."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import PretrainedConfig

from lora_bridge.spec import Projection

_RECURRENT_TYPES = ("linear_attention", "mamba")
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class Mlp:
    """A dense MLP, or the experts of a layer. The sizes are values for one token, in one expert."""

    input: int
    before_activation: int
    after_activation: int
    top_k: int
    # A frozen projection does not keep its input for backward. An adapted one does.
    adapts_input: bool
    adapts_output: bool


@dataclass(frozen=True)
class LayerSizes:
    """One decoder layer. Its mixer is attention or a recurrent layer, and the sizes are values for one token."""

    mixer_inner: int  # queries, keys, values and gates together
    mixer_output: int
    adapts_mixer: bool
    is_recurrent: bool
    cached: int  # what the sampler keeps of a token
    window: int | None
    state: int  # what the sampler keeps of a sequence, in a recurrent layer
    dense: Mlp | None
    experts: Mlp | None


def layer_sizes(
    config: PretrainedConfig, projections: Sequence[Projection], adapted: Collection[str]
) -> list[LayerSizes]:
    """Returns the sizes of each layer of the language model. `adapted` names the projections that get an adapter."""
    layers = defaultdict(list)
    for projection in projections:
        if projection.role != "towers" and (number := re.search(r"\.(\d+)\.", projection.name)):
            layers[int(number[1])].append(projection)
    return [_sizes_of(config.get_text_config(), index, layers[index], adapted) for index in sorted(layers)]


def _sizes_of(config: PretrainedConfig, index: int, own: list[Projection], adapted: Collection[str]) -> LayerSizes:
    mixer = [projection for projection in own if projection.role == "attention"]
    last = next((p for p in mixer if re.fullmatch(r"(o|out|c)_proj|dense", p.leaf)), None)
    inner = sum(projection.out_features for projection in mixer if projection is not last)
    output = last.in_features if last else 0
    layer_types = getattr(config, "layer_types", None)
    kind = layer_types[index % len(layer_types)] if layer_types else "sliding_attention"
    is_recurrent = kind in _RECURRENT_TYPES
    # Latent attention caches the output of its first key-value projection alone.
    keys = sum(p.out_features for p in mixer if p.leaf in ("k_proj", "v_proj") or p.leaf.startswith("kv_a"))
    state_size = getattr(config, "linear_key_head_dim", None) or getattr(config, "ssm_state_size", 0)
    return LayerSizes(
        mixer_inner=inner,
        mixer_output=output,
        adapts_mixer=any(projection.name in adapted for projection in mixer),
        is_recurrent=is_recurrent,
        cached=0 if is_recurrent else keys or max(0, inner - output),
        window=getattr(config, _WINDOW_KEYS.get(kind, ""), None),
        state=output * state_size if is_recurrent else 0,
        dense=_mlp([projection for projection in own if projection.role == "mlp"], adapted),
        experts=_mlp([projection for projection in own if projection.num_experts], adapted),
    )


def _mlp(projections: list[Projection], adapted: Collection[str]) -> Mlp | None:
    if len(projections) < 2:
        return None
    last = next((projection for projection in projections if projection.leaf == "down_proj"), projections[-1])
    first = [projection for projection in projections if projection is not last]
    return Mlp(
        input=last.out_features,
        before_activation=sum(projection.out_features for projection in first),
        after_activation=last.in_features,
        top_k=last.top_k or 1,
        adapts_input=any(projection.name in adapted for projection in first),
        adapts_output=last.name in adapted,
    )
