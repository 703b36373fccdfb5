"""Reads a base model's checkpoint one tensor at a time. MXFP4 experts are presented as the bf16 that they encode.

Shapes: E experts, O output features, I = G * 32 input features in G groups.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.formats.files import read_json
from lora_bridge.quant.mxfp4 import Mxfp4Stack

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
        method = (self.config.get("quantization_config") or {"quant_method": None}).get("quant_method", "its own way")
        if method not in (None, "mxfp4"):
            raise UserError(
                f"{folder} is quantised ({method}), and rounding to that would erase the update. "
                "Name the unquantised model with --base-model."
            )
        self.is_mxfp4 = method == "mxfp4"
        # Where transformers finds both, it loads the single file.
        self.has_index = (folder / INDEX_FILE).exists() and not (folder / SINGLE_FILE).exists()
        self._stored = self._headers()
        self.tensors = dict(self._stored)
        for key, stored in self._stored.items():
            if self.is_mxfp4 and key.endswith("_blocks"):
                name = key.removesuffix("_blocks")
                scales = self._stored.get(f"{name}_scales")
                if scales is None or len(scales.shape) != 3 or stored.shape != (*scales.shape, 16):
                    raise UserError(f"{folder} is not a whole MXFP4 checkpoint: {key} has no scales that fit it.")
                experts, outputs, groups = scales.shape
                del self.tensors[key], self.tensors[f"{name}_scales"]
                self.tensors[name] = StoredTensor(stored.file, (experts, groups * 32, outputs), "BF16")

    def add_copy(self, key: str, original: str) -> None:
        """Lists one more tensor, which has the value of `original` and goes in the same file."""
        self.tensors[key] = self.tensors[original]
        self._originals[key] = original

    def read(self, key: str) -> Tensor:
        """Returns one of `tensors`, as a copy that the caller may change."""
        key = self._originals.get(key, key)
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self.close_files()
        if key in self._stored:
            return self._read_stored(key).clone()
        return _dequantised(self._read_stored(f"{key}_blocks"), self._read_stored(f"{key}_scales"))

    def close_files(self) -> None:
        """Closes the files that `read` has opened, which releases the memory that they map."""
        self._open_files.clear()
        self._closing.close()
        self._mapped_bytes = 0

    def output_shards(self, *, as_float32: bool) -> dict[str, list[str]]:
        """Returns the keys that go in each file of a merged copy.

        The shards stay as they are, unless the tensors grow (from MXFP4, or to fp32). They are then spread over new
        shards that are no larger than the largest old one, which keeps the memory of a merge the same.
        """
        files: dict[str, list[str]] = {}
        for key, stored in self.tensors.items():
            files.setdefault(stored.file, []).append(key)
        if not (self.is_mxfp4 or as_float32):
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

    def _read_stored(self, key: str) -> Tensor:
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
                    f"Cannot read {self.folder / name}: {error}. Merging needs whole safetensors."
                ) from None
        if absent := listed.keys() - stored.keys():
            raise UserError(f"{self.folder / INDEX_FILE} lists {min(absent)}, which its file does not hold.")
        return stored


def _dequantised(blocks: Tensor, scales_EOG: Tensor) -> Tensor:
    """Decodes MXFP4 experts to bf16 [E, I, O], which is exact. Going one expert at a time keeps temporaries small."""
    stack = Mxfp4Stack(blocks, scales_EOG, torch.bfloat16)
    experts, outputs, inputs = stack.shape
    weight_EIO = torch.empty(experts, inputs, outputs, dtype=torch.bfloat16)
    for expert, weight_IO in enumerate(weight_EIO):
        weight_IO.copy_(stack.unpack(slice(expert, expert + 1), torch.bfloat16)[0].T)
    return weight_EIO
