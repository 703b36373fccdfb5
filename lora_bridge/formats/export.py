"""Exports an adapter for one consumer, as a folder with a model card or as tensors in memory."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.formats.consumers import Format, consumer_for
from lora_bridge.formats.consumers.consumer import Consumer, ExportOptions
from lora_bridge.formats.files import StoredAdapter, copied, write_files
from lora_bridge.formats.staging import staged_folder
from lora_bridge.spec import LoraSpec, layer_pattern

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def export_adapter(
    weights: AdapterWeights,
    folder: str | os.PathLike[str],
    format: Format = "peft",
    *,
    config: PreTrainedConfig,
    base_model: str | None = None,
    revision: str | None = None,
) -> None:
    """Writes the adapter, as `format`'s consumer reads it, and a model card. `config` is the base model's."""
    consumer = consumer_for(format)
    adapter = _convert(weights, consumer, config, ExportOptions(base_model=base_model))
    if revision is not None:
        adapter.config["revision"] = revision
    with staged_folder(Path(folder).expanduser()) as staging:
        write_files(adapter, staging)
        (staging / "README.md").write_text(_model_card(weights, consumer, adapter.config), encoding="utf-8")


def consumer_tensors(
    weights: AdapterWeights,
    format: Format,
    config: PreTrainedConfig,
    *,
    rank: int | None = None,
    alpha: float | None = None,
    shared_outer: bool = False,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns what `export_adapter` would write: the tensors, each with memory of its own, and the adapter's config.

    Given `rank` and `alpha`, every projection has that rank and that alpha, and the same update as before.
    `shared_outer` is for an SGLang server that was started with --experts-shared-outer-loras.
    """
    options = ExportOptions(rank=rank, alpha=alpha, shared_outer=shared_outer)
    adapter = _convert(weights, consumer_for(format), config, options)
    return copied(adapter.tensors), adapter.config  # vLLM scales what it is given in place


def _convert(
    weights: AdapterWeights, consumer: Consumer, config: PreTrainedConfig, options: ExportOptions
) -> StoredAdapter:
    """Makes the checks that hold for every consumer, and then has this one convert the adapter."""
    if options.shared_outer and not consumer.takes_shared_outer:
        raise UserError(
            f"shared_outer is a mode of SGLang's. For {consumer.format}, each expert gets a copy: leave it out."
        )
    if not weights:
        raise UserError("The adapter is empty.")
    # LoraSpec refuses a bad rank or alpha.
    LoraSpec(rank=1 if options.rank is None else options.rank, alpha=1 if options.alpha is None else options.alpha)
    for name, factors in weights.items():
        if not (factors.a.isfinite().all() and factors.b.isfinite().all()):
            raise UserError(f"The adapter holds values that are not finite, at {name}. Export an earlier checkpoint.")
    return consumer.convert(weights, config, options)


def _model_card(weights: AdapterWeights, consumer: Consumer, adapter_config: Mapping[str, Any]) -> str:
    """Returns the README of an export: the Hub's header, how to load it, and each projection's rank and scale."""
    base = adapter_config["base_model_name_or_path"]
    header = ["tags: [lora]", "pipeline_tag: text-generation"]
    if consumer.format == "peft":
        header.append("library_name: peft")
    if base and base.count("/") == 1 and not os.path.exists(base):  # the Hub refuses a card whose base is a folder
        header += [f"base_model: {json.dumps(base)}", "base_model_relation: adapter"]
    rows = dict.fromkeys(
        f"| `{layer_pattern(name)}` | {factors.plan.rank} | {factors.plan.scale:g} |"
        for name, factors in weights.items()
    )
    paragraphs = [
        "\n".join(["---", *header, "---"]),
        f"# LoRA adapter for {base}" if base else "# LoRA adapter",
        f"Laid out for {consumer.name}. Another consumer may load it and ignore part of it: convert\n"
        "it with `lora-bridge export`, and check it with `lora-bridge verify`.",
        f"```\n{consumer.usage(weights, adapter_config, 'FOLDER')}\n```",
        "\n".join(["| Projection | Trained rank | Trained scale |", "|---|---|---|", *rows]),
    ]
    return "\n\n".join(paragraphs) + "\n"
