"""What vLLM and SGLang both need of an adapter: one scale, and factors for every part of a layer that they fuse."""

from __future__ import annotations

import os
import shlex
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.families import Family, family_of
from lora_bridge.families.family import ServerSupport
from lora_bridge.formats.consumers.consumer import Consumer, ExportOptions
from lora_bridge.formats.delta_net import JOINED_INPUT
from lora_bridge.formats.files import TEMPLATE_FILE, StoredAdapter
from lora_bridge.formats.names import parent_of
from lora_bridge.formats.peft import base_config
from lora_bridge.formats.reshaping import alpha_for, common_rank_and_alpha, resized
from lora_bridge.spec import FactorPlan, Projection, layer_pattern

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")
LATENT_INPUTS = ("q_a_proj", "kv_a_proj_with_mqa")
DELTA_NET_INPUTS = (JOINED_INPUT, "in_proj_z")


class Server(Consumer):
    """An inference server. A subclass gives its limits, and its names and order for the tensors."""

    max_rank: int | None = None
    # Whether experts may have a lower rank than the other layers. They are most of the file, so padding them is costly.
    takes_lower_expert_rank: bool
    # The words of its command line that come before the model's name.
    command: tuple[str, ...]
    # Whether a file that adapts one of q, k and v, or one of a dense gate and up, must have factors for the others.
    needs_whole_dense_layers: bool

    @abstractmethod
    def support(self, family: Family) -> ServerSupport:
        """Returns this server's part of a family's record."""

    @abstractmethod
    def tensors(self, weights: AdapterWeights, config: PreTrainedConfig, options: ExportOptions) -> dict[str, Tensor]:
        """Returns the factors under this server's keys. They already have their final ranks and scale."""

    def support_for(self, config: PreTrainedConfig) -> ServerSupport:
        """Returns what this server adapts in the checkpoint that `config` comes from."""
        family = family_of(config)
        support = self.support(family)
        return support if family.is_multimodal(config) else support.without_towers or support

    def unsupported_reason(self, projection: Projection, config: PreTrainedConfig) -> str | None:
        if projection.spans_vocabulary:
            return "its adapters of the embeddings and the head are unchecked"
        if projection.role == "towers":
            return "its adapters of vision and audio towers are unchecked"
        family = family_of(config)
        support = self.support_for(config)
        for pattern, reason in support.refused.items():
            if fnmatchcase(projection.name, pattern):
                return reason
        # Each server names the parts of an MoE block model by model, and may ignore keys with other names.
        if projection.in_moe_block and not support.moe_blocks:
            return f"its names for a {family.model_type} MoE block are unchecked"
        return support.mlp_unsupported_reason(projection.leaf, config) if projection.role == "mlp" else None

    @abstractmethod
    def lora_arguments(self, weights: AdapterWeights, adapter_config: Mapping[str, Any], folder: str) -> list[str]:
        """Returns the arguments with which the server loads the export in `folder`."""

    def usage(
        self,
        weights: AdapterWeights,
        config: PreTrainedConfig,
        adapter_config: Mapping[str, Any],
        folder: str,
        *,
        has_template: bool,
    ) -> str:
        arguments = self.lora_arguments(weights, adapter_config, folder)
        if has_template:  # Neither server looks for one in an adapter's folder.
            arguments += ["--chat-template", os.path.join(folder, TEMPLATE_FILE)]
        base = adapter_config["base_model_name_or_path"] or "BASE_MODEL"
        has_experts = any(factors.projection.num_experts for factors in weights.values())
        return self.command_line(base, adapter_config.get("revision"), config, arguments, adapts_experts=has_experts)

    def command_line(
        self, base: str, revision: str | None, config: PreTrainedConfig, arguments: list[str], *, adapts_experts: bool
    ) -> str:
        """Returns the shell command that serves `base`, whose config is `config`, with these further arguments."""
        return shlex.join([*self.command, base, *(["--revision", revision] if revision else []), *arguments])

    def target_name(self, leaf: str) -> str:
        """Returns the entry of `target_modules` that makes the server adapt the projections with this last name."""
        return leaf

    def rank_limit(self, rank: int) -> int:
        """Returns the value of --max-lora-rank with which the server takes adapters of `rank`."""
        return rank

    def convert(self, weights: AdapterWeights, config: PreTrainedConfig, options: ExportOptions) -> StoredAdapter:
        self._refuse_unsupported(weights, config)
        rank, alpha = common_rank_and_alpha(weights, options.rank, options.alpha)
        if self.max_rank is not None and rank > self.max_rank:
            raise UserError(f"{self.name} serves ranks up to {self.max_rank}, not {rank}. Use `lora-bridge merge`.")
        expert_rank = rank
        if self.takes_lower_expert_rank and options.rank is None:
            expert_rank = max((f.plan.rank for f in weights.values() if f.projection.num_experts), default=rank)
        fillers = self._zero_fillers(weights, config)
        served = {
            name: resized(factors, expert_rank if factors.projection.num_experts else rank, alpha / rank)
            for name, factors in (weights | fillers).items()
        }

        adapter_config = base_config(rank, alpha, options.base_model)
        adapter_config["target_modules"] = sorted({self.target_name(f.projection.leaf) for f in served.values()})
        if expert_rank != rank:
            # Alpha over rank stays the same, so a release that does not read the patterns still gets the right scale.
            adapter_config["rank_pattern"] = {r"experts\..*": expert_rank}
            adapter_config["alpha_pattern"] = {r"experts\..*": alpha_for(alpha / rank, expert_rank)}
        plans = {name: asdict(served[name].plan) for name in weights}
        metadata = {"format": self.format, "plans": plans, "fillers": list(fillers)}
        return StoredAdapter(self.tensors(served, config, options), adapter_config, metadata)

    def _refuse_unsupported(self, weights: AdapterWeights, config: PreTrainedConfig) -> None:
        for name, factors in weights.items():
            if reason := self.unsupported_reason(factors.projection, config):
                raise UserError(
                    f"Cannot export {layer_pattern(name)} for {self.name}: {reason}. "
                    "Serve the result of `lora-bridge merge`, or train without this target."
                )

    def _zero_fillers(self, weights: AdapterWeights, config: PreTrainedConfig) -> AdapterWeights:
        """Returns zero factors for each unadapted projection that the server fuses with an adapted one."""
        fillers = {}
        for factors in weights.values():
            if factors.projection.num_experts or self.needs_whole_dense_layers:
                for projection in _fused_with(factors.projection, config):
                    if projection.name not in weights:
                        fillers[projection.name] = _zero_factors(projection, like=factors.a)
        return fillers


def delta_net_key_features(config: PreTrainedConfig) -> int:
    """Returns the width of Gated DeltaNet's keys over all heads, which is also that of its queries."""
    config = config.get_text_config()
    return config.linear_num_key_heads * config.linear_key_head_dim


def _zero_factors(projection: Projection, like: Tensor) -> Factors:
    experts = (1,) if projection.num_experts else ()
    a = like.new_zeros(*experts, 1, projection.in_features)
    b = like.new_zeros(*experts, projection.out_features, 1)
    return Factors(projection, FactorPlan(1, 1.0, shared_a=bool(experts), shared_b=bool(experts)), a, b)


def _fused_with(projection: Projection, config: PreTrainedConfig) -> list[Projection]:
    """Returns the projections that a server keeps in one layer with `projection`, with their sizes worked out."""
    inputs, outputs = projection.in_features, projection.out_features
    family, config = family_of(config), config.get_text_config()
    if projection.num_experts:
        up, parts = ("gate_up_proj", 2) if family.has_gated_mlps else ("up_proj", 1)
        is_down = projection.leaf == "down_proj"
        sizes = {up: (outputs, parts * inputs)} if is_down else {"down_proj": (outputs // parts, inputs)}
    elif projection.leaf in LATENT_INPUTS:
        widths = (config.q_lora_rank, config.kv_lora_rank + config.qk_rope_head_dim)
        sizes = {leaf: (inputs, width) for leaf, width in zip(LATENT_INPUTS, widths, strict=True) if width}
    elif projection.leaf in DELTA_NET_INPUTS:
        values = config.linear_num_value_heads * config.linear_value_head_dim
        widths = (2 * delta_net_key_features(config) + values, values)
        sizes = {leaf: (inputs, width) for leaf, width in zip(DELTA_NET_INPUTS, widths, strict=True)}
    elif projection.leaf in QKV:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        heads = (config.num_attention_heads * (2 if family.has_attention_gate else 1), kv_heads, kv_heads)
        sizes = {leaf: (inputs, count * head_size) for leaf, count in zip(QKV, heads, strict=True)}
    else:
        sizes = (
            dict.fromkeys(GATE_UP, (inputs, outputs)) if projection.leaf in GATE_UP and family.has_gated_mlps else {}
        )
    parent = parent_of(projection.name)
    return [
        replace(projection, name=f"{parent}.{leaf}", in_features=in_features, out_features=out_features)
        for leaf, (in_features, out_features) in sizes.items()
    ]
