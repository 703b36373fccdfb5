"""The short model card that goes with an export."""

import json
import os
from collections.abc import Mapping
from typing import Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.formats.serving import SERVER_NAMES
from lora_bridge.spec import layer_pattern

_VLLM_RANK_CHOICES = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def model_card(weights: AdapterWeights, format: str, adapter_config: Mapping[str, Any]) -> str:
    base = adapter_config["base_model_name_or_path"]
    header = ["tags: [lora]", "pipeline_tag: text-generation"]
    if format == "peft":
        header.append("library_name: peft")
    if base and base.count("/") == 1 and not os.path.exists(base):  # the Hub refuses a card whose base is a folder
        header += [f"base_model: {json.dumps(base)}", "base_model_relation: adapter"]
    rows = dict.fromkeys(
        f"| `{layer_pattern(name)}` | {factors.plan.rank} | {factors.plan.scale:g} |"
        for name, factors in weights.items()
    )
    lines = [
        *("---", *header, "---", ""),
        *(f"# LoRA adapter{f' for {base}' if base else ''}", ""),
        f"Laid out for {SERVER_NAMES.get(format, 'PEFT')}. Another consumer may load it and ignore part of it: convert",
        *("it with `lora-bridge export`, and check it with `lora-bridge verify`.", ""),
        *("```", usage(weights, format, adapter_config), "```", ""),
        *("| Projection | Trained rank | Trained scale |", "|---|---|---|", *rows),
    ]
    return "\n".join(lines) + "\n"


def usage(weights: AdapterWeights, format: str, adapter_config: Mapping[str, Any], folder: str = "FOLDER") -> str:
    base = adapter_config["base_model_name_or_path"] or "BASE_MODEL"
    revision = adapter_config.get("revision")
    if format == "peft":
        arguments = f"{base!r}, revision={revision!r}" if revision else repr(base)
        return f"peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({arguments}), {folder!r})"
    if revision:
        base += f" --revision {revision}"
    if format == "vllm":
        rank = next(choice for choice in _VLLM_RANK_CHOICES if choice >= adapter_config["r"])
        return f"vllm serve {base} --enable-lora --max-lora-rank {rank} --lora-modules adapter={folder}"
    has_experts = any(factors.projection.num_experts for factors in weights.values())
    return (
        f"python -m sglang.launch_server --model-path {base} --enable-lora --lora-paths adapter={folder} "
        f"--lora-strict-loading{' --lora-backend triton' if has_experts else ''}"
    )
