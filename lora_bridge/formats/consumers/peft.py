"""Hugging Face PEFT. Its format is also our own, so `formats/peft.py` does the writing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.families import family_of
from lora_bridge.formats.consumers.consumer import Consumer, ExportOptions, InspectedFile
from lora_bridge.formats.files import TEMPLATE_FILE, StoredAdapter
from lora_bridge.formats.fused import FusedPacking
from lora_bridge.formats.keys import StoredFactor
from lora_bridge.formats.peft import KEY_PREFIX, peft_adapter
from lora_bridge.formats.peft_config import is_targeted, targets_module
from lora_bridge.formats.reshaping import common_rank_and_alpha, resized

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MULTIMODAL_PART = "language_model."


class Peft(Consumer):
    format = "peft"
    name = "PEFT"

    def convert(self, weights: AdapterWeights, config: PreTrainedConfig, options: ExportOptions) -> StoredAdapter:
        if options.rank is not None or options.alpha is not None:
            rank, alpha = common_rank_and_alpha(weights, options.rank, options.alpha)
            weights = {name: resized(factors, rank, alpha / rank) for name, factors in weights.items()}
        return peft_adapter(weights, options.base_model, moe_model=family_of(config).num_experts(config) > 0)

    def usage(
        self,
        weights: AdapterWeights,
        config: PreTrainedConfig,
        adapter_config: Mapping[str, Any],
        folder: str,
        *,
        has_template: bool,
    ) -> str:
        arguments = repr(adapter_config["base_model_name_or_path"] or "BASE_MODEL")
        if revision := adapter_config.get("revision"):
            arguments += f", revision={revision!r}"
        is_multimodal = any(_MULTIMODAL_PART in name for name in weights)
        auto_class = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
        code = f"peft.PeftModel.from_pretrained({auto_class}.from_pretrained({arguments}), {folder!r})"
        if has_template:
            code += f"\ntokenizer.chat_template = Path({os.path.join(folder, TEMPLATE_FILE)!r}).read_text('utf-8')"
        return code

    def loading_problem(self, stored: StoredFactor, file: InspectedFile) -> str | None:
        config = file.adapter.config
        projection = stored.location.projection
        if not stored.key.startswith(KEY_PREFIX):
            return f"PEFT ignores keys that do not start with {KEY_PREFIX!r}"
        if (_MULTIMODAL_PART in stored.module) != (_MULTIMODAL_PART in projection.name):
            return "this name is from another class of the model, with or without its towers, and PEFT ignores it"
        if stored.storage == "stacked":
            return "PEFT ignores experts that are stacked along a third axis"
        if stored.storage == "fused" and file.packing != FusedPacking.of_peft(file.family):
            return "these experts are packed in another way than PEFT reads from 0.19.1 on"
        if stored.storage == "fused" or stored.module == projection.name:
            is_renamed_router = projection.leaf == "gate" and targets_module(config, stored.module)
            return None if is_targeted(config, projection) or is_renamed_router else "the config does not target this"
        # What is left has the names of transformers 4.
        if not file.family.peft_converts_old_names or stored.module.endswith(".gate_up_proj"):
            return "PEFT has no layer of this name in this model, and ignores it"
        return None if targets_module(config, stored.module) else "the config does not target this"

    def warnings(self, file: InspectedFile) -> Iterator[str]:
        if any(stored.storage == "per_expert" for stored in file.factors):
            yield "PEFT has to convert these per-expert keys, which its releases do differently."
