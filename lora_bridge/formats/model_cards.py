"""The README of an exported adapter and of a merged model, each with the header that the Hub reads."""

import json
import os
from collections.abc import Sequence

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.formats.consumers.consumer import Consumer
from lora_bridge.formats.files import TEMPLATE_FILE, StoredAdapter
from lora_bridge.spec import layer_pattern

BASE_CARD_FILE = "README.base.md"


def adapter_card(weights: AdapterWeights, consumer: Consumer, adapter: StoredAdapter) -> str:
    """Returns the README of an export: how to load it, and each projection's rank and scale."""
    base = adapter.config["base_model_name_or_path"]
    usage = consumer.usage(weights, adapter.config, "FOLDER", has_template=adapter.chat_template is not None)
    paragraphs = [
        _header("peft" if consumer.format == "peft" else None, base, "adapter"),
        f"# LoRA adapter for {base}" if base else "# LoRA adapter",
        f"Laid out for {consumer.name}. Another consumer may load it and ignore part of it: convert\n"
        "it with `lora-bridge export`, and check it with `lora-bridge verify`.",
        f"```\n{usage}\n```",
    ]
    return _card(paragraphs, weights)


def merged_card(weights: AdapterWeights, base: str | None, *, has_base_card: bool, has_template: bool) -> str:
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
    return _card(paragraphs, weights)


def _header(library: str | None, base: str | None, relation: str) -> str:
    lines = ["tags: [lora]", "pipeline_tag: text-generation"]
    if library:
        lines.append(f"library_name: {library}")
    if base and base.count("/") == 1 and not os.path.exists(base):  # the Hub refuses a card whose base is a folder
        lines += [f"base_model: {json.dumps(base)}", f"base_model_relation: {relation}"]
    return "\n".join(["---", *lines, "---"])


def _card(paragraphs: Sequence[str], weights: AdapterWeights) -> str:
    """Joins the paragraphs, and ends them with a table of the adapted projections."""
    rows = dict.fromkeys(
        f"| `{layer_pattern(name)}` | {factors.plan.rank} | {factors.plan.scale:g} |"
        for name, factors in weights.items()
    )
    table = "\n".join(["| Projection | Trained rank | Trained scale |", "|---|---|---|", *rows])
    return "\n\n".join([*paragraphs, table]) + "\n"
