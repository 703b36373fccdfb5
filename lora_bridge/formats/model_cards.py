"""The README of an adapter, an export and a merged model, each with the header that the Hub reads."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.formats.files import TEMPLATE_FILE, StoredAdapter
from lora_bridge.recipe.secrets import redact
from lora_bridge.spec import layer_pattern

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from lora_bridge.formats.consumers.consumer import Consumer

BASE_CARD_FILE = "README.base.md"


def trained_card(weights: AdapterWeights, adapter: StoredAdapter) -> str:
    """Returns the README of the adapter that a run saves."""
    base = adapter.config["base_model_name_or_path"]
    paragraphs = [
        _header("peft", base, "adapter"),
        _adapter_title(base),
        "Trained with lora_bridge. PEFT loads this folder as it is. To talk to it, or to convert it for a server:",
        "```\nlora-bridge chat FOLDER\nlora-bridge export FOLDER --format vllm --out NEW_FOLDER\n```",
    ]
    if adapter.chat_template is not None:
        paragraphs.append(f"Use it with the chat template that it was trained with, `{TEMPLATE_FILE}`.")
    return _card(paragraphs, weights, adapter.training)


def adapter_card(weights: AdapterWeights, config: PreTrainedConfig, consumer: Consumer, adapter: StoredAdapter) -> str:
    """Returns the README of an export: how to load it, and each projection's rank and scale."""
    base = adapter.config["base_model_name_or_path"]
    usage = consumer.usage(weights, config, adapter.config, "FOLDER", has_template=adapter.chat_template is not None)
    paragraphs = [
        _header("peft" if consumer.format == "peft" else None, base, "adapter"),
        _adapter_title(base),
        f"Laid out for {consumer.name}. Another consumer may load it and ignore part of it: convert\n"
        "it with `lora-bridge export`, and check it with `lora-bridge verify`.",
        f"```\n{usage}\n```",
    ]
    return _card(paragraphs, weights, adapter.training)


def gguf_card(weights: AdapterWeights, base: str | None, training: Mapping[str, Any], usage: str) -> str:
    """Returns the README of a GGUF export."""
    paragraphs = [
        _header("gguf", base, "adapter"),
        _adapter_title(base),
        "Laid out for llama.cpp and Ollama. It is not a whole model: they apply it to a GGUF of the base.",
        f"```\n{redact(usage)}\n```",
    ]
    return _card(paragraphs, weights, training)


def merged_card(
    weights: AdapterWeights, base: str | None, training: Mapping[str, Any], *, has_base_card: bool, has_template: bool
) -> str:
    """Returns the README of a merged model, which says that it is no longer the base."""
    paragraphs = [
        _header("transformers", base, "finetune"),
        f"# {base or 'A model'} with a LoRA adapter merged in",
        "`lora-bridge merge` wrote these weights. They are not the base model's, and results that were measured on\n"
        "the base do not describe them. See the base model's licence for the terms of use.",
    ]
    if has_base_card:
        paragraphs.append(f"The base model's own card is [{BASE_CARD_FILE}]({BASE_CARD_FILE}).")
    if has_template:
        paragraphs.append(f"`{TEMPLATE_FILE}` is the chat template that came with the adapter.")
    return _card(paragraphs, weights, training)


def _adapter_title(base: str | None) -> str:
    return f"# LoRA adapter for {base}" if base else "# LoRA adapter"


def _header(library: str | None, base: str | None, relation: str) -> str:
    lines = ["tags: [lora]", "pipeline_tag: text-generation"]
    if library:
        lines.append(f"library_name: {library}")
    if base and base.count("/") == 1 and not os.path.exists(base):  # the Hub refuses a card whose base is a folder
        lines += [f"base_model: {json.dumps(base)}", f"base_model_relation: {relation}"]
    return "\n".join(["---", *lines, "---"])


def _card(paragraphs: Sequence[str], weights: AdapterWeights, training: Mapping[str, Any]) -> str:
    """Joins the paragraphs, and ends them with a table of the adapted projections and the training settings."""
    rows = dict.fromkeys(
        f"| `{layer_pattern(name)}` | {factors.plan.rank} | {factors.plan.scale:g} |"
        for name, factors in weights.items()
    )
    table = "\n".join(["| Projection | Trained rank | Trained scale |", "|---|---|---|", *rows])
    return "\n\n".join([*paragraphs, table, *_training_section(training)]) + "\n"


def _training_section(training: Mapping[str, Any]) -> list[str]:
    if not training:
        return []
    settings = "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in training.items())
    introduction = "These are the recipe's settings. If they have a system prompt, use the same one."
    return ["## How it was trained", introduction, f"```yaml\n{redact(settings)}\n```"]
