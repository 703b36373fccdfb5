"""The adapter for one consumer, as a folder or in memory."""

import os
from pathlib import Path
from typing import Any, Literal, get_args

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.formats.card import model_card
from lora_bridge.formats.files import StoredAdapter, copied, write_files
from lora_bridge.formats.peft import peft_adapter
from lora_bridge.formats.serving import common_size, resized, serving_adapter
from lora_bridge.formats.staging import staged_folder
from lora_bridge.spec import LoraSpec

Format = Literal["peft", "vllm", "sglang"]

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def export_adapter(
    weights: AdapterWeights,
    folder: str | os.PathLike[str],
    format: Format = "peft",
    *,
    config: Any,
    base_model: str | None = None,
    revision: str | None = None,
) -> None:
    """Writes the adapter and a model card. `config` is the base model's transformers config."""
    adapter = _convert(weights, format, config, base_model)
    if revision is not None:
        adapter.config["revision"] = revision
    with staged_folder(Path(folder).expanduser()) as staging:
        write_files(adapter, staging)
        (staging / "README.md").write_text(model_card(weights, format, adapter.config), encoding="utf-8")


def consumer_tensors(
    weights: AdapterWeights,
    format: Format,
    config: Any,
    *,
    rank: int | None = None,
    alpha: float | None = None,
    shared_outer: bool = False,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What `export_adapter` would write: the tensors, each with memory of its own, and the adapter's config.

    Given `rank` and `alpha`, every projection has that rank and that alpha, and the same update as before.
    `shared_outer` is for an SGLang server that was started with --experts-shared-outer-loras.
    """
    adapter = _convert(weights, format, config, None, rank=rank, alpha=alpha, shared_outer=shared_outer)
    return copied(adapter.tensors), adapter.config  # vLLM scales what it is given in place


def _convert(
    weights: AdapterWeights,
    format: Format,
    config: Any,
    base_model: str | None,
    *,
    rank: int | None = None,
    alpha: float | None = None,
    shared_outer: bool = False,
) -> StoredAdapter:
    if format not in get_args(Format):
        raise UserError(f"format must be one of {', '.join(get_args(Format))}, not {format!r}.")
    if shared_outer and format != "sglang":
        raise UserError(f"shared_outer is a layout of SGLang's. For {format}, each expert gets a copy: leave it out.")
    if not weights:
        raise UserError("The adapter is empty.")
    LoraSpec(rank=1 if rank is None else rank, alpha=1 if alpha is None else alpha)  # refuses bad values
    for name, factors in weights.items():
        if not (factors.a.isfinite().all() and factors.b.isfinite().all()):
            raise UserError(f"The adapter holds values that are not finite, at {name}. Export an earlier checkpoint.")
    if format != "peft":
        return serving_adapter(weights, format, config, base_model, rank=rank, alpha=alpha, shared_outer=shared_outer)
    if rank is not None or alpha is not None:
        rank, alpha = common_size(weights, rank, alpha)
        weights = {name: resized(factors, rank, alpha / rank) for name, factors in weights.items()}
    return peft_adapter(weights, base_model, moe_model=any(getattr(config, key, 0) for key in _EXPERT_COUNT_KEYS))
