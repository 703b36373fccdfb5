"""Finds, reads and writes an adapter's config, weights and chat template, without interpreting their keys."""

import hashlib
import json
import os
import pickle
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lora_bridge.errors import UserError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
TEMPLATE_FILE = "chat_template.jinja"
CARD_FILE = "README.md"
# The base's parameters that a user unfroze and trained. PEFT's format has no place for them.
UNFROZEN_FILE = "unfrozen.safetensors"
_TORCH_FILE = "adapter_model.bin"
# What PEFT's config cannot express is stored in the weights file's metadata, under this key.
_METADATA_KEY = "lora_bridge"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class StoredAdapter:
    """The contents of an adapter folder. `metadata` is None unless we wrote it; docs/formats.md lists its fields.

    `chat_template` is the text of the template that it was trained with, or None for the base model's.
    """

    tensors: dict[str, Tensor]
    config: dict[str, Any]
    metadata: dict[str, Any] | None = None
    chat_template: str | None = None

    @property
    def training(self) -> dict[str, Any]:
        """How it was trained, as recipe values by dotted key. It is empty if the writer kept no record."""
        record = (self.metadata or {}).get("training")
        return record if isinstance(record, dict) else {}

    @property
    def quantize(self) -> Literal["nf4", "fp8"] | None:
        """The format to which its base's experts were rounded in training, if they were."""
        method = self.training.get("model.quantize")
        if method not in (None, "nf4", "fp8"):
            raise UserError(f"The adapter was trained on experts in {method!r}, which is unknown. Upgrade lora_bridge.")
        return method

    def with_training(self, record: dict[str, Any] | None) -> "StoredAdapter":
        return replace(self, metadata={**(self.metadata or {}), "training": record}) if record else self


def write_files(adapter: StoredAdapter, folder: Path, card: str | None = None) -> None:
    """Writes the adapter and its model `card` into an empty `folder`. The weights record the others' checksums."""
    write_json(adapter.config, folder / CONFIG_FILE)
    for name, text in ((TEMPLATE_FILE, adapter.chat_template), (CARD_FILE, card)):
        if text is not None:
            (folder / name).write_text(text, encoding="utf-8")
    checksums = {path.name: checksum(path.read_bytes()) for path in sorted(folder.iterdir())}
    metadata = {"version": _FORMAT_VERSION, **(adapter.metadata or {}), "files": checksums}
    header = {"format": "pt", _METADATA_KEY: json.dumps(metadata)}
    # safetensors refuses tensors that share memory or are not contiguous. Only those are copied.
    users = Counter(x.untyped_storage().data_ptr() for x in adapter.tensors.values())
    shared = {key: x for key, x in adapter.tensors.items() if users[x.untyped_storage().data_ptr()] > 1}
    tensors = adapter.tensors | copied(shared)
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / WEIGHTS_FILE, header)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def recorded_checksums(folder: Path) -> dict[str, str]:
    """Returns the checksums of the text files that were written with the weights in `folder`, if those record any."""
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            return dict(json.loads(file.metadata()[_METADATA_KEY])["files"])
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):
        return {}


def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous copies of `tensors`, each with memory of its own."""
    return {key: x.clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}


def read_files(source: str | os.PathLike[str]) -> StoredAdapter:
    """Reads the adapter in the folder `source`. A string that names no folder is taken for a Hub repository."""
    folder = adapter_folder(source)
    config = read_json(folder / CONFIG_FILE)
    path = next((folder / name for name in (WEIGHTS_FILE, _TORCH_FILE) if (folder / name).exists()), None)
    if path is None:
        raise UserError(f"{source} holds neither {WEIGHTS_FILE} nor {_TORCH_FILE}.")
    if path.name == _TORCH_FILE:
        return StoredAdapter(_read_torch(path), config, chat_template=read_template(folder))
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
            metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "null"))
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Is it a whole copy, and not a Git LFS pointer?") from None
    if metadata is not None and (not isinstance(metadata, dict) or metadata.get("version") != _FORMAT_VERSION):
        raise UserError(f"The adapter in {source} was written by a newer lora_bridge. Upgrade to read it.")
    return StoredAdapter(tensors, config, metadata, read_template(folder))


def read_template(folder: Path) -> str | None:
    """Returns the chat template that lies in `folder`, if there is one."""
    try:
        return (folder / TEMPLATE_FILE).read_text(encoding="utf-8-sig") or None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {folder / TEMPLATE_FILE}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, and refuses one that gives a key two different values."""
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def write_json(value: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def download(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """Downloads the files of a Hub repository that match `patterns`, and returns their folder.

    If the Hub cannot be reached, the cached copy is used, provided that it has the first of `patterns`.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # its HTTP client, and so its errors, change between releases
        with suppress(ValueError):  # not a valid name
            if isinstance(cached := try_to_load_from_cache(repository, patterns[0], revision=revision), str):
                return Path(cached).parent
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{repository} is not a folder here, and cannot be fetched from the Hub: {reason}") from None


def adapter_folder(source: str | os.PathLike[str]) -> Path:
    """Returns the folder that `source` names, after downloading it if it is on the Hub."""
    folder = Path(os.path.expanduser(source))
    if os.path.isfile(folder):
        raise UserError(f"{folder} is a file. Name the adapter's folder, such as {folder.parent}.")
    if not os.path.isdir(folder):
        if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise UserError(f"There is no adapter folder {folder}.")
        folder = download(source, [CONFIG_FILE, WEIGHTS_FILE, TEMPLATE_FILE, UNFROZEN_FILE])
        if not (folder / WEIGHTS_FILE).exists():
            folder = download(source, [CONFIG_FILE, _TORCH_FILE])
    if not os.path.exists(folder / CONFIG_FILE):
        inner = [str(folder / name) for name in ("best", "adapter") if os.path.exists(folder / name / CONFIG_FILE)]
        hint = f" Did you mean {' or '.join(inner)}?" if inner else ""
        if os.path.exists(folder / "config.json"):
            hint = " It is a whole model. If Trainer saved it after inject, use `lora-bridge export --lora-alpha`."
        raise UserError(f"{source} is not an adapter: it has no {CONFIG_FILE}.{hint}")
    return folder


def _read_torch(path: Path) -> dict[str, Tensor]:
    """Reads an `adapter_model.bin` with a weights-only load, so that no code in it can run."""
    not_plain = UserError(f"{path} is not a plain mapping from names to tensors, and nothing else is loaded from it.")
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise not_plain from None
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(f"Cannot read {path}: {error or type(error).__name__}") from None
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        for key, value in tensors.items()
    ):
        raise not_plain
    return {key: value.detach() for key, value in tensors.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if value.setdefault(key, item) != item:
            raise ValueError(f"it gives {key!r} two values. Keep one.")
    return value
