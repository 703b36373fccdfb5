"""Writes the files of a merged model other than its weights: the config, the tokenizer, the template and the card."""

import shutil
from pathlib import Path
from typing import Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.formats.base_checkpoint import BaseCheckpoint
from lora_bridge.formats.files import CARD_FILE, CONFIG_FILE, TEMPLATE_FILE, read_json, read_template, write_json
from lora_bridge.formats.model_cards import BASE_CARD_FILE, merged_card

# Weights in any format would be stale beside the merged ones.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json")
# The other places in which transformers looks for a chat template.
_TEMPLATES_FOLDER = "additional_chat_templates"
_OLD_TEMPLATE_FILE = "chat_template.json"
_CONFIGS_WITH_TEMPLATE = ("tokenizer_config.json", "processor_config.json")


def copy_base_files(checkpoint: BaseCheckpoint, folder: Path, *, as_float32: bool) -> None:
    """Copies the config, the tokenizer and the like, and records the new dtype if the merge has changed it."""
    for path in checkpoint.folder.iterdir():
        # With an adapter's config beside them, transformers would add that adapter to the merged weights.
        is_skipped = path.name.endswith(_WEIGHT_SUFFIXES) or path.name.startswith(".") or path.name == CONFIG_FILE
        if path.is_file() and not is_skipped:
            shutil.copyfile(path, folder / path.name)
        elif path.name == _TEMPLATES_FOLDER:
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
    if checkpoint.is_quantized or as_float32:
        config = _without_quantization(checkpoint.config)
        dtype = "float32" if as_float32 else "bfloat16"
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
        write_json(config, folder / "config.json")


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `config` with no `quantization_config`, which a multimodal model may keep under `text_config`."""
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    return {key: _without_quantization(value) if isinstance(value, dict) else value for key, value in kept.items()}


def replace_template(folder: Path, template: str) -> None:
    """Makes `template` the model's only chat template, since a reader may prefer any other that it finds."""
    if read_template(folder) == template:  # The adapter came with a copy of the base's tokenizer.
        return
    (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")
    (folder / _OLD_TEMPLATE_FILE).unlink(missing_ok=True)
    if (folder / _TEMPLATES_FOLDER).exists():
        shutil.rmtree(folder / _TEMPLATES_FOLDER)
    for path in filter(Path.exists, (folder / name for name in _CONFIGS_WITH_TEMPLATE)):
        config = read_json(path)
        if "chat_template" in config:
            write_json(config | {"chat_template": template}, path)


def replace_card(
    folder: Path, weights: AdapterWeights, base_model: str | None, training: dict[str, Any], *, has_template: bool
) -> None:
    """Writes the merged model's card. The base's is kept under another name, since it may hold the licence."""
    for path in list(folder.iterdir()):
        if path.name.lower() == CARD_FILE.lower():
            path.replace(folder / BASE_CARD_FILE)
    has_base_card = (folder / BASE_CARD_FILE).exists()
    card = merged_card(weights, base_model, training, has_base_card=has_base_card, has_template=has_template)
    (folder / CARD_FILE).write_text(card, encoding="utf-8")
