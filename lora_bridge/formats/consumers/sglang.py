"""SGLang. It takes experts as stacks with all gate rows first, and knows one rank and one alpha for a whole adapter.

`make test-consumers` checks these rules against SGLang's own loader.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.families import Family, family_of
from lora_bridge.families.family import ServerSupport
from lora_bridge.formats.consumers.consumer import ExportOptions, InspectedFile
from lora_bridge.formats.consumers.server import (
    DELTA_NET_INPUTS,
    GATE_UP,
    LATENT_INPUTS,
    QKV,
    Server,
    delta_net_key_features,
)
from lora_bridge.formats.delta_net import JOINED_INPUT, split_input
from lora_bridge.formats.keys import StoredFactor
from lora_bridge.formats.peft import factor_pair
from lora_bridge.formats.peft_config import pattern_name, plan_named
from lora_bridge.formats.reshaping import join_gate_up, split_gate_up
from lora_bridge.spec import Projection

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SUPPORTED_LEAVES = (*QKV, *GATE_UP, "qkv_proj", "o_proj", "gate_up_proj", "down_proj")
_DELTA_NET_LAYER = "in_proj_qkvz"
# The layer into which SGLang fuses each projection.
_FUSED_LAYERS = dict.fromkeys(QKV, "qkv_proj") | dict.fromkeys(GATE_UP, "gate_up_proj")
_FUSED_LAYERS |= dict.fromkeys(LATENT_INPUTS, "fused_qkv_a_proj_with_mqa")
_FUSED_LAYERS |= dict.fromkeys(DELTA_NET_INPUTS, _DELTA_NET_LAYER)
# For each projection, those without which SGLang fails on it or skips it.
_NEEDED_BESIDE = {
    "q_proj": ("v_proj",),
    "k_proj": ("q_proj", "v_proj"),
    "v_proj": ("q_proj",),
    "up_proj": ("gate_proj",),
    "w3": ("w1",),
    **{leaf: (other,) for pair in (LATENT_INPUTS, DELTA_NET_INPUTS) for leaf, other in (pair, pair[::-1])},
}
# The copies of MXFP4 checkpoints that SGLang's makers publish.
_BF16_COPIES = {"openai/gpt-oss-20b": "lmsys/gpt-oss-20b-bf16", "openai/gpt-oss-120b": "lmsys/gpt-oss-120b-bf16"}


class Sglang(Server):
    format = "sglang"
    name = "SGLang"
    command = ("python", "-m", "sglang.launch_server", "--model-path")
    takes_shared_outer = True
    splits_delta_net_input = True
    takes_lower_expert_rank = False
    needs_whole_dense_layers = True

    def support(self, family: Family) -> ServerSupport:
        return family.sglang

    def unsupported_reason(self, projection: Projection, config: PreTrainedConfig) -> str | None:
        if projection.role == "router":
            return "it does not adapt routers"
        reason = super().unsupported_reason(projection, config)
        supported = (*_SUPPORTED_LEAVES, *self.support_for(config).more_layers)
        if reason is None and projection.leaf not in supported:
            return f"only these layers are known to load there: {', '.join(supported)}"
        text = config.get_text_config()
        is_latent_input = getattr(text, "kv_lora_rank", None) and projection.leaf in ("q_proj", *LATENT_INPUTS)
        if is_latent_input and not getattr(text, "q_lora_rank", None):
            return "it adapts the inputs of latent attention only in models that have a q_lora_rank"
        return reason

    def target_name(self, leaf: str) -> str:
        return _DELTA_NET_LAYER if leaf in DELTA_NET_INPUTS else leaf

    def tensors(self, weights: AdapterWeights, config: PreTrainedConfig, options: ExportOptions) -> dict[str, Tensor]:
        family = family_of(config)
        tensors: dict[str, Tensor] = {}
        for name, factors in weights.items():
            if factors.projection.num_experts:
                # SGLang knows the first projection of experts that have no gate only as `gate_proj`.
                module = name.replace(".experts.up_proj", ".experts.gate_proj")
                tensors |= factor_pair(module, *_expert_stacks(factors, family, shared_outer=options.shared_outer))
            elif factors.projection.leaf == JOINED_INPUT:
                for module, a, b in split_input(factors, delta_net_key_features(config)):
                    tensors |= factor_pair(module, a, b)
            else:
                tensors |= factor_pair(name, factors.a, factors.b)
        return tensors

    def lora_arguments(self, weights: AdapterWeights, adapter_config: Mapping[str, Any], folder: str) -> list[str]:
        has_experts = any(factors.projection.num_experts for factors in weights.values())
        backend = ["--lora-backend", "triton"] if has_experts else []
        return ["--enable-lora", "--lora-paths", f"adapter={folder}", "--lora-strict-loading", *backend]

    def command_line(
        self, base: str, revision: str | None, config: PreTrainedConfig, arguments: list[str], *, adapts_experts: bool
    ) -> str:
        arguments = [*arguments, *self.support_for(config).arguments]
        quantisation = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if not (adapts_experts and quantisation == "mxfp4"):
            return super().command_line(base, revision, config, arguments, adapts_experts=adapts_experts)
        copy = _BF16_COPIES.get(base, "BF16_COPY")
        command = super().command_line(copy, None, config, arguments, adapts_experts=adapts_experts)
        return f"{command}  # SGLang cannot adapt MXFP4 experts, so it needs a bf16 copy of the base model."

    def loading_problem(self, stored: StoredFactor, file: InspectedFile) -> str | None:
        if stored.storage == "fused":
            return "SGLang ignores PEFT's fused experts, whose keys name no projection"
        parent, _, leaf = stored.module.rpartition(".")
        if absent := [other for other in _NEEDED_BESIDE.get(leaf, ()) if f"{parent}.{other}" not in file.modules]:
            return f"SGLang needs {' and '.join(absent)} beside this"
        return _target_problem(stored, file.adapter.config) or _rank_or_scale_problem(stored, file.adapter.config)

    def warnings(self, file: InspectedFile) -> Iterator[str]:
        if any(stored.storage == "stacked" and len(file.adapter.tensors[stored.key]) == 1 for stored in file.factors):
            yield "Unless SGLang starts with this adapter, it needs --experts-shared-outer-loras."


def _expert_stacks(factors: Factors, family: Family, *, shared_outer: bool) -> tuple[Tensor, Tensor]:
    """Returns A and B with an entry for each expert, except for the outer factor under `shared_outer`.

    Unless the server is in its shared-outer mode, it would apply a stack of one to the first expert alone.
    """
    is_down = factors.projection.leaf == "down_proj"
    if shared_outer and not (factors.plan.shared_b if is_down else factors.plan.shared_a):
        name = factors.projection.name
        raise UserError(f"SGLang is set to share the outer factors, but each expert has its own at {name}.")
    a = factors.a if shared_outer and not is_down else factors.per_expert("a")
    b = factors.b if shared_outer and is_down else factors.per_expert("b")
    if not is_down and family.interleaves_gate_up:  # SGLang interleaves the rows itself
        b = join_gate_up(*split_gate_up(b, interleaved=True), interleaved=False)
    return a, b


def _target_problem(stored: StoredFactor, config: Mapping[str, Any]) -> str | None:
    """Says why `target_modules` would not make SGLang wrap the layer that this factor belongs to."""
    targets = config.get("target_modules")
    if targets in ("all", "all-linear"):
        return None
    if targets is None or isinstance(targets, str):
        return "SGLang takes target_modules only as a list or 'all-linear'"
    needed = {"gate_up_proj", "down_proj"} if stored.location.projection.num_experts else {_fused_layer(stored.module)}
    # SGLang does not know that DeltaNet's inputs are parts of a fused layer.
    if not needed <= {_fused_layer(target) for target in targets if target not in DELTA_NET_INPUTS}:
        return f"SGLang ignores this unless target_modules names {' and '.join(sorted(needed))}"
    return None


def _fused_layer(name: str) -> str:
    leaf = name.rpartition(".")[2]
    return _FUSED_LAYERS.get(leaf, leaf)


def _rank_or_scale_problem(stored: StoredFactor, config: Mapping[str, Any]) -> str | None:
    """Says how the config's plain `r` and `lora_alpha`, which are all that SGLang reads, misdescribe this factor."""
    if "r" not in config or "lora_alpha" not in config:
        return "SGLang needs r and lora_alpha in the config"
    trained = plan_named(config, pattern_name(config, stored.module))
    if trained.rank != config["r"]:
        return f"SGLang knows one rank, {config['r']}, but this has {trained.rank}"
    scale = config["lora_alpha"] / config["r"]
    if not math.isclose(trained.scale, scale, rel_tol=1e-6):
        return f"SGLang would scale this by {scale:g}, not by {trained.scale:g}"
    return None
