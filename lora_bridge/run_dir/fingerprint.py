"""A fingerprint of the base model's files that takes a moment at any size, and stays the same when they move."""

import hashlib
import json
from pathlib import Path

from lora_bridge.recipe.schema import ModelSection

_BLOCK_BYTES = 4096
_BLOCKS_PER_FILE = 256
# Saving a config again changes these, and not the model.
_INCIDENTAL_KEYS = ("transformers_version", "_name_or_path")


def base_fingerprint(model: ModelSection) -> str | None:
    """Hashes the config and evenly spread blocks of each weights file. Returns None unless all are on this machine."""
    try:
        folder = _local_folder(model)
        config = json.loads((folder / "config.json").read_bytes())
        settings = {key: value for key, value in config.items() if key not in _INCIDENTAL_KEYS}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for path in _weights_files(folder):
            digest.update(_sampled_blocks(path))
    except (OSError, ValueError, KeyError, AttributeError):  # Loading the model reports what is wrong with it.
        return None
    return digest.hexdigest()


def _local_folder(model: ModelSection) -> Path:
    if Path(model.path).is_dir():
        return Path(model.path)
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model.path, "config.json", revision=model.revision)
    if not isinstance(config, str):
        raise FileNotFoundError(model.path)
    return Path(config).parent


def _weights_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError(folder)


def _sampled_blocks(path: Path) -> bytes:
    size = path.stat().st_size
    blocks = [size.to_bytes(8)]
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_PER_FILE)):
            file.seek(offset)
            blocks.append(file.read(_BLOCK_BYTES))
    return b"".join(blocks)
