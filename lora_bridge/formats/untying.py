"""Separates tied embeddings and head in a merged checkpoint, since an adapter gives each its own update."""

from collections.abc import Sequence
from pathlib import Path

from lora_bridge.formats.base_checkpoint import BaseCheckpoint
from lora_bridge.formats.files import read_json, write_json
from lora_bridge.formats.merger import Merger
from lora_bridge.spec import Projection


def untie_tensors(checkpoint: BaseCheckpoint, merger: Merger, projections: Sequence[Projection]) -> None:
    """Makes a checkpoint that stores the shared weight once list it under both names."""
    pair = [projection for projection in projections if projection.spans_vocabulary]
    keys = {projection: merger.keys_of(projection.role, checkpoint.tensors) for projection in pair}
    stored = [key for found in keys.values() for key in found]
    for projection in pair:
        if stored and not keys[projection]:
            checkpoint.add_copy(f"{projection.name}.weight", stored[0])


def untie_config(folder: Path) -> None:
    """Tells readers of the model in `folder` to load the head's own weight. Many families tie by default."""
    config = read_json(folder / "config.json")
    for section in (config, config.get("text_config") or {}):
        section["tie_word_embeddings"] = False
    write_json(config, folder / "config.json")
