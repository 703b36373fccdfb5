"""Reads a base model's checkpoint one tensor at a time. MXFP4 and FP8 are presented as the values that they encode."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.formats.files import download, read_json
from lora_bridge.formats.packed_tensors import (
    PackedTensor,
    decode_fp8,
    decode_mxfp4,
    find_fp8,
    find_mxfp4,
    is_activation_scale,
)
from lora_bridge.quant.fp8 import even_scales, stored_block

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
FLOAT_BYTES = {"F64": 8, "F32": 4, "BF16": 2, "F16": 2}
# What has been read from an open file stays mapped, and counts as this process's memory.
_MAX_MAPPED_BYTES = 1 << 28


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as the header of its safetensors file describes it."""

    file: str
    shape: tuple[int, ...]
    dtype: str  # in safetensors' spelling


class BaseCheckpoint:
    """A folder of safetensors files and their config. Making one reads only the headers, into `tensors`.

    Opening a file parses its whole header, so `read` leaves it open for the next tensors. End with `close_files`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open_files: dict[str, safe_open] = {}
        self._closing = ExitStack()
        self._mapped_bytes = 0
        self._originals: dict[str, str] = {}
        self.config = read_json(folder / "config.json")
        holders = (self.config, self.config.get("text_config") or {})
        quantization = next(filter(None, (holder.get("quantization_config") for holder in holders)), None)
        method = quantization.get("quant_method", "its own way") if quantization else None
        self._fp8_block = stored_block(quantization)
        if method not in (None, "mxfp4") and self._fp8_block is None:
            raise UserError(
                f"{folder} is quantised ({method}), and rounding to that would erase the update. "
                "Name the unquantised model with --base-model."
            )
        self.is_quantized = method is not None
        self.is_mxfp4 = method == "mxfp4"
        # Where transformers finds both, it loads the single file.
        self.has_index = (folder / INDEX_FILE).exists() and not (folder / SINGLE_FILE).exists()
        self._stored = self._headers()
        self._packed = self._find_packed()
        self.tensors = self._decoded_headers()

    def add_copy(self, key: str, original: str) -> None:
        """Lists one more tensor, which has the value of `original` and goes in the same file."""
        self.tensors[key] = self.tensors[original]
        self._originals[key] = original

    def read(self, key: str, decoded_dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Returns one of `tensors`, as a copy that the caller may change. A packed one comes in `decoded_dtype`."""
        key = self._originals.get(key, key)
        if not self.is_packed(key):
            return self._read_stored(key).clone()
        decode = decode_mxfp4 if self.is_mxfp4 else decode_fp8
        return decode(self.read_codes(key), self.read_scales(key), decoded_dtype)

    def is_packed(self, key: str) -> bool:
        return key in self._packed

    def read_codes(self, key: str) -> Tensor:
        """Returns a copy of a packed tensor's bytes."""
        return self._read_stored(self._packed[key].codes).view(torch.uint8).clone()

    def read_scales(self, key: str) -> Tensor:
        """Returns a copy of a packed tensor's scales. Those of FP8 are in fp32, for blocks that divide it evenly."""
        packed = self._packed[key]
        scales = self._read_stored(packed.scales).clone()
        return scales if self._fp8_block is None else even_scales(scales, packed.shape, self._fp8_block)

    def close_files(self) -> None:
        """Closes the files that `read` has opened, which releases the memory that they map."""
        self._open_files.clear()
        self._closing.close()
        self._mapped_bytes = 0

    def output_shards(self, *, as_float32: bool) -> dict[str, list[str]]:
        """Returns the keys that go in each file of a merged copy.

        The shards stay as they are, unless the tensors grow (unpacked, or in fp32). They are then spread over new
        shards that are no larger than the largest old one, which keeps the memory of a merge the same.
        """
        files: dict[str, list[str]] = {}
        for key, stored in self.tensors.items():
            files.setdefault(stored.file, []).append(key)
        if not (self.is_quantized or as_float32):
            return files
        limit = max((self.folder / file).stat().st_size for file in files)
        groups: list[list[str]] = []
        filled = math.inf
        for key, stored in self.tensors.items():
            size = math.prod(stored.shape) * (4 if as_float32 else FLOAT_BYTES.get(stored.dtype, 1))
            if filled + size > limit:
                groups.append([])
                filled = 0
            groups[-1].append(key)
            filled += size
        if len(groups) == 1:
            return {SINGLE_FILE: groups[0]}
        return {f"model-{index:05d}-of-{len(groups):05d}.safetensors": keys for index, keys in enumerate(groups, 1)}

    def _find_packed(self) -> dict[str, PackedTensor]:
        if self._fp8_block is not None:
            return find_fp8(self._stored, self._fp8_block, self.folder)
        return find_mxfp4(self._stored, self.folder) if self.is_mxfp4 else {}

    def _decoded_headers(self) -> dict[str, StoredTensor]:
        """Returns the headers as an unquantised checkpoint would have them."""
        headers = {k: v for k, v in self._stored.items() if not (self.is_quantized and is_activation_scale(k))}
        for name, packed in self._packed.items():
            file = headers.pop(packed.codes).file
            del headers[packed.scales]
            headers[name] = StoredTensor(file, packed.shape, "BF16")
        return headers

    def _read_stored(self, key: str) -> Tensor:
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self.close_files()
        name = self._stored[key].file
        if name not in self._open_files:
            self._open_files[name] = self._closing.enter_context(safe_open(self.folder / name, "pt"))
        tensor: Tensor = self._open_files[name].get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _headers(self) -> dict[str, StoredTensor]:
        listed = read_json(self.folder / INDEX_FILE).get("weight_map") if self.has_index else {}
        if not isinstance(listed, dict) or not all(isinstance(f, str) and Path(f).name == f for f in listed.values()):
            raise UserError(f"{self.folder / INDEX_FILE} needs a weight_map whose values are files beside it.")
        stored = {}
        for name in sorted(set(listed.values())) or [SINGLE_FILE]:
            try:
                with safe_open(self.folder / name, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a mapping)
                        view = file.get_slice(key)
                        if listed.get(key, name) == name:
                            stored[key] = StoredTensor(name, tuple(view.get_shape()), view.get_dtype())
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"Cannot read {self.folder / name}: {error}. The weights must be whole safetensors files."
                ) from None
        if absent := listed.keys() - stored.keys():
            raise UserError(f"{self.folder / INDEX_FILE} lists {min(absent)}, which its file does not hold.")
        return stored


def checkpoint_folder(path: str, revision: str | None, other_files: Sequence[str] = ()) -> Path:
    """Returns the folder of a model's checkpoint, after downloading it and `other_files` if it is on the Hub.

    Only the weights that transformers would load are fetched, since repositories often hold other copies too.
    """
    if os.path.isdir(path):
        return Path(path)
    folder = download(path, ["config.json", *other_files, INDEX_FILE, SINGLE_FILE], revision)
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return folder
    shards = set(read_json(folder / INDEX_FILE).get("weight_map", {}).values())
    return download(path, [INDEX_FILE, *shards], revision)
