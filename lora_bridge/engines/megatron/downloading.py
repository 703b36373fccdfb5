"""Downloads the files of a model that the Megatron engine reads, and no others.

Megatron-Bridge would take every safetensors file, and gpt-oss's repositories hold a second copy of the model.
"""

from pathlib import Path

from lora_bridge.engines.protocol import ModelSource
from lora_bridge.formats.base_checkpoint import INDEX_FILE, SINGLE_FILE
from lora_bridge.formats.files import download, read_json


def download_config(source: ModelSource) -> Path:
    """Returns the model's folder, with its config and the index of its weights. A local folder is used as it is."""
    if Path(source.path).is_dir():
        return Path(source.path)
    code = ["*.py"] if source.trust_remote_code else []
    return download(source.path, ["config.json", "generation_config.json", INDEX_FILE, *code], source.revision)


def download_weights(source: ModelSource, folder: Path) -> None:
    """Adds the weights that the index names to `folder`, which `download_config` returned."""
    if Path(source.path).is_dir():
        return
    weight_map = read_json(folder / INDEX_FILE).get("weight_map") if (folder / INDEX_FILE).exists() else None
    download(source.path, sorted(set(weight_map.values())) if weight_map else [SINGLE_FILE], source.revision)
