"""vLLM. It takes most families' experts as one pair of factors for each expert, and the others' as PEFT's fused pairs.

`make test-consumers` checks these rules against vLLM's own loader.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.families import Family, family_of
from lora_bridge.families.family import ServerSupport
from lora_bridge.formats.consumers.consumer import ExportOptions, InspectedFile
from lora_bridge.formats.consumers.server import Server
from lora_bridge.formats.fused import FusedPacking
from lora_bridge.formats.keys import StoredFactor
from lora_bridge.formats.names import parent_of, per_expert_name, with_language_prefix
from lora_bridge.formats.peft import factor_pair, peft_tensors
from lora_bridge.formats.reshaping import split_per_expert
from lora_bridge.spec import Projection

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The values that --max-lora-rank accepts.
_RANK_CHOICES = (1, 8, 16, 32, 64, 128, 256, 320, 512)


class Vllm(Server):
    format = "vllm"
    name = "vLLM"
    command = ("vllm", "serve")
    max_rank = _RANK_CHOICES[-1]
    takes_lower_expert_rank = True
    needs_whole_dense_layers = False

    def support(self, family: Family) -> ServerSupport:
        return family.vllm

    def tensors(self, weights: AdapterWeights, config: PreTrainedConfig, options: ExportOptions) -> dict[str, Tensor]:
        family = _served_family(config)
        renamed = (replace(f, projection=_spellings(f.projection, config)[0]) for f in weights.values())
        weights = {factors.projection.name: factors for factors in renamed}
        if family.per_expert_names is None:
            return peft_tensors(weights)
        tensors: dict[str, Tensor] = {}
        for factors in weights.values():
            if factors.projection.num_experts:
                for module, a, b in split_per_expert(factors, family):
                    tensors |= factor_pair(module, a, b)
            else:
                tensors |= factor_pair(per_expert_name(factors.projection, family), factors.a, factors.b)
        return tensors

    def rank_limit(self, rank: int) -> int:
        return next((choice for choice in _RANK_CHOICES if choice >= rank), self.max_rank)

    def lora_arguments(self, weights: AdapterWeights, adapter_config: Mapping[str, Any], folder: str) -> list[str]:
        rank = self.rank_limit(adapter_config["r"])
        # vLLM reads anything with a comma as JSON.
        module = json.dumps({"name": "adapter", "path": folder}) if "," in folder else f"adapter={folder}"
        return ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", module]

    def loading_problem(self, stored: StoredFactor, file: InspectedFile) -> str | None:
        config = file.adapter.config
        if not {"r", "lora_alpha", "target_modules"} <= config.keys() or config["r"] > self.max_rank:
            return f"vLLM needs lora_alpha, target_modules and an r of at most {self.max_rank} in the config"
        family = _served_family(file.config)
        spellings = [per_expert_name(each, family) for each in _spellings(stored.location.projection, file.config)]
        matching = [name for name in spellings if stored.module.startswith(name.partition("layers.")[0])]
        name = (matching or spellings)[0]
        if stored.storage == "dense":
            return None if stored.module == name else "vLLM has another name for this layer"
        block = parent_of(name)
        names = family.per_expert_names
        if names is None:
            if stored.storage != "fused":
                return "vLLM reads this model's experts only as PEFT's fused pairs"
            if file.packing != FusedPacking():
                return "these experts are packed in another way than vLLM reads"
            needed = {block, f"{block}.base_layer"}
            if stored.module not in needed:
                return "vLLM has another name for these experts"
        else:
            if stored.storage != "per_expert":
                return "by default vLLM reads this model's experts only as separate matrices"
            leaves = (names.gate, names.up, names.down) if family.has_gated_mlps else (names.up, names.down)
            needed = {f"{block}.{stored.location.expert}.{leaf}" for leaf in leaves}
            if stored.module not in needed:
                return f"vLLM's names for these experts end in {names.block}.experts.N.{'|'.join(leaves)}"
        return None if needed <= file.modules else "vLLM needs gate, up and down together"

    def warnings(self, file: InspectedFile) -> Iterator[str]:
        config = file.adapter.config
        if not file.adapter.metadata and (config.get("rank_pattern") or config.get("alpha_pattern")):
            yield "A vLLM that does not read rank_pattern and alpha_pattern would use the wrong scale. 0.35 reads them."
        warning = file.family.vllm.router_warning
        if warning and any(stored.location.projection.role == "router" for stored in file.factors):
            yield warning


def _served_family(config: PreTrainedConfig) -> Family:
    """Returns the family's record, with no names for single experts if vLLM's class for this model has none."""
    family = family_of(config)
    is_fused = family.vllm.fuses_multimodal_experts and family.is_multimodal(config)
    return replace(family, per_expert_names=None) if is_fused else family


def _spellings(projection: Projection, config: PreTrainedConfig) -> list[Projection]:
    """Returns `projection` under each name that vLLM knows it by in this checkpoint, its own first if it is one."""
    family = family_of(config)
    prefixes = family.vllm.multimodal_prefixes if family.is_multimodal(config) else family.vllm.prefixes
    names = [with_language_prefix(projection.name, prefix) for prefix in prefixes]
    return [replace(projection, name=name) for name in sorted(names, key=lambda name: name != projection.name)]
