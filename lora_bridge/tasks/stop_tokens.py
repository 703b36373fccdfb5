"""Warns of a stop token whose row in the output head was never trained, as a base model's chat tokens often are.

Such a row is nearly a copy of the other unused rows, so no hidden state can give it a higher logit than theirs, unless
the head is adapted. The rows are read from the checkpoint, which works for every engine and layout.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from lora_bridge.console import log
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.formats.base_checkpoint import INDEX_FILE, SINGLE_FILE
from lora_bridge.tasks.protocol import TaskContext

# In order of preference: a checkpoint whose head is tied to its embedding stores only the embedding.
_HEAD_NAMES = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight")
# Unused rows lie beside the special tokens or at the end. The first rows give the size of a trained one.
_ROWS_COMPARED = 512
# A row is a copy of another if their distance is below this share of a trained row's length.
_COPY_DISTANCE = 0.05


def warn_of_untrained_stops(
    context: TaskContext, engine: Engine, token_ids: Collection[int], *, any_will_do: bool = False
) -> None:
    """Warns if a stop token is untrained or, with `any_will_do`, if all are. The weights must be downloaded."""
    adapts_head = any(projection.role == "head" for projection in engine.adapted_projections())
    if adapts_head or not context.world.is_first:
        return
    untrained = untrained_tokens(context.source, token_ids)
    if untrained and not (any_will_do and len(untrained) < len(token_ids)):
        names = ", ".join(map(repr, context.tokenizer.convert_ids_to_tokens(untrained)))
        log(
            f"warning: The stop token {names} seems never to have been trained: its row in the model's head is nearly "
            "a copy of another, and the adapter leaves the head alone, so the model cannot learn to stop. Add 'head' "
            "and 'embeddings' to lora.targets, start from the instruction-tuned model, or set data.chat_template to "
            "one that ends a turn with a trained token."
        )


def untrained_tokens(source: ModelSource, token_ids: Collection[int]) -> list[int]:
    """Returns the tokens whose row in the head is nearly a copy of another. Only safetensors files are looked at."""
    if (head := _find_head(source)) is None:
        return []
    path, key = head
    untrained = []
    with safe_open(path, "pt") as file:
        weight_VH = file.get_slice(key)
        size = weight_VH.get_shape()[0]
        limit = _COPY_DISTANCE * weight_VH[: min(size, _ROWS_COMPARED)].float().norm(dim=1).median()
        for token in sorted(token for token in token_ids if token < size):
            near = slice(max(0, token - _ROWS_COMPARED), min(size, token + _ROWS_COMPARED))
            last = slice(max(near.stop, size - _ROWS_COMPARED), size)
            others_RH = torch.cat([weight_VH[rows] for rows in (near, last) if rows.start < size]).float()
            distances_R = (others_RH - others_RH[token - near.start]).norm(dim=1)
            if (distances_R < limit).sum() > 1:  # One is the row itself.
                untrained.append(token)
    return untrained


def _find_head(source: ModelSource) -> tuple[Path, str] | None:
    """Returns the file that holds the output head, and its key there."""
    files: dict[str, Path] = {}
    if single := _local_file(source, SINGLE_FILE):
        with safe_open(single, "pt") as file:
            files = dict.fromkeys(file.keys(), single)
    elif index := _local_file(source, INDEX_FILE):
        files = {key: index.with_name(name) for key, name in json.loads(index.read_bytes())["weight_map"].items()}
    return next(((files[key], key) for name in _HEAD_NAMES for key in files if key.endswith(name)), None)


def _local_file(source: ModelSource, name: str) -> Path | None:
    with suppress(OSError):
        if path := cached_file(source.path, name, revision=source.revision, local_files_only=True):
            return Path(path)
    return None
