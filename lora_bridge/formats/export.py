"""Exports an adapter for one consumer, as a folder with a model card or as tensors in memory."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.console import log
from lora_bridge.errors import UserError
from lora_bridge.formats.consumers import Format, consumer_for
from lora_bridge.formats.consumers.consumer import Consumer, ExportOptions
from lora_bridge.formats.files import CARD_FILE, TEMPLATE_FILE, StoredAdapter, copied, write_files
from lora_bridge.formats.gguf import gguf_usage, write_gguf
from lora_bridge.formats.model_cards import adapter_card, gguf_card
from lora_bridge.formats.replacing import staged_adapter
from lora_bridge.spec import LoraSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def export_adapter(
    weights: AdapterWeights,
    folder: str | os.PathLike[str],
    format: Format | Literal["gguf"] = "peft",
    *,
    config: PreTrainedConfig,
    base_model: str | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    overwrite: bool = True,
    training: dict[str, Any] | None = None,
) -> None:
    """Writes the adapter, as `format`'s consumer reads it, and a model card. `config` is the base model's.

    `chat_template` is the text of the template that it was trained with, if that is not the base model's.
    Without `overwrite`, the folder must be new or empty. `training` is the record of how it was trained.
    """
    if format == "gguf":
        _check_values(weights)
        with staged_adapter(Path(folder).expanduser(), vacant=not overwrite) as staging:
            _write_for_llama_cpp(weights, staging, config, base_model, chat_template, training or {})
        return
    consumer = consumer_for(format)
    adapter = _convert(weights, consumer, config, ExportOptions(base_model=base_model))
    adapter = replace(adapter, chat_template=chat_template).with_training(training)
    if revision is not None:
        adapter.config["revision"] = revision
    with staged_adapter(Path(folder).expanduser(), vacant=not overwrite) as staging:
        write_files(adapter, staging, adapter_card(weights, config, consumer, adapter))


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
    _check_values(weights)
    # LoraSpec refuses a bad rank or alpha.
    LoraSpec(rank=1 if options.rank is None else options.rank, alpha=1 if options.alpha is None else options.alpha)
    return consumer.convert(weights, config, options)


def _write_for_llama_cpp(
    weights: AdapterWeights,
    folder: Path,
    config: PreTrainedConfig,
    base_model: str | None,
    chat_template: str | None,
    training: dict[str, Any],
) -> None:
    write_gguf(weights, config, folder, training)
    usage = gguf_usage("FOLDER", config, base_model, training, has_template=chat_template is not None)
    (folder / CARD_FILE).write_text(gguf_card(weights, base_model, training, usage), encoding="utf-8")
    if chat_template is not None:
        (folder / TEMPLATE_FILE).write_text(chat_template, encoding="utf-8")


def _check_values(weights: AdapterWeights) -> None:
    if not weights:
        raise UserError("The adapter is empty.")
    for name, factors in weights.items():
        if not (factors.a.isfinite().all() and factors.b.isfinite().all()):
            raise UserError(f"The adapter holds values that are not finite, at {name}. Export an earlier checkpoint.")
        if factors.saved_base is not None:
            log(
                f"warning: The export leaves out the adapter's copy of the base's {name}. "
                "`lora-bridge verify` on the original checks that the base has the same."
            )
