"""Fills one rank's part of a Megatron model from a Hugging Face checkpoint, one parameter at a time.

Megatron-Bridge says which stored tensors make each parameter, and how. Its own loop is not used, because that unpacks
every expert of every layer on the host, and keeps them all until the end.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.utils.common_utils import extract_expert_number_from_param
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lora_bridge.distributed import World
from lora_bridge.engines.huggingface.quantization import stored_quantization
from lora_bridge.errors import UserError
from lora_bridge.quant.fp8 import dequantise

# The ends of an FP8 weight's scale's name, in DeepSeek's format and in that of compressed-tensors. Both multiply.
_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")


def load_weights(bridge: Any, chunks: list[nn.Module]) -> None:
    """Loads the checkpoint of `bridge`, an AutoBridge on a local folder, into this rank's chunks. It is collective."""
    converter = bridge._model_bridge
    folder = bridge.hf_pretrained.model_name_or_path
    block = stored_quantization(bridge.hf_pretrained.config).get("weight_block_size")
    try:
        with World.current().waiting():  # Disks differ in speed, and pipeline stages in size.
            files = _whole_files(bridge.hf_pretrained.state.source)
            tasks = converter.build_conversion_tasks(bridge.hf_pretrained, chunks)
            # A task with no module is another pipeline stage's.
            own_tasks = [task for task in tasks if task is not None and task.megatron_module is not None]
            _require_every_parameter(chunks, own_tasks)
            for task in own_tasks:
                _load_parameter(converter, task, files, block)
    except (KeyError, OSError, ValueError) as error:
        raise UserError(f"Cannot load the weights in {folder}: {error}") from None
    if hasattr(converter, "finalize_hf_import"):
        converter.finalize_hf_import(chunks)
    else:  # Bridge 0.5, which verl installs.
        converter._broadcast_shared_embeddings(chunks)


def _whole_files(source: Any) -> dict[str, Path]:
    """Returns the file of each tensor. Opening all of them first finds a damaged one before minutes of loading."""
    files = {key: source.path / name for key, name in source.key_to_filename_map.items()}
    if not files:
        raise ValueError("it has no readable safetensors file, and the Megatron engine reads no other kind.")
    for path in set(files.values()):
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError as error:
            raise ValueError(f"{path.name} is damaged ({error}). Download or copy it again.") from None
    return files


def _require_every_parameter(chunks: list[nn.Module], tasks: list[Any]) -> None:
    """Refuses a model that would keep an uninitialised parameter. Bridge 0.5 only logs one that it cannot find."""
    covered = {id(task.param_weight) for task in tasks}
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            # The last stage's copy of tied embeddings comes from the first stage.
            is_copy = name.endswith("output_layer.weight") and getattr(parameter, "shared_embedding", False)
            if id(parameter) not in covered and not is_copy:
                raise ValueError(f"it has no tensor for Megatron's {name}.")


@torch.no_grad()
def _load_parameter(converter: Any, task: Any, files: Mapping[str, Path], block: Sequence[int] | None) -> None:
    mapping = task.mapping
    parameter = task.param_weight
    is_from_stack = getattr(mapping, "is_grouped_export", False)
    expert = extract_expert_number_from_param(mapping.megatron_param) if is_from_stack else None
    stored = _StoredTensors(files, parameter.device, expert)

    def prepared(name: str, tensor: Tensor) -> Tensor:
        if parameter.is_floating_point():
            tensor = _dequantised(name, tensor, stored, block)
        # The mapping picks its expert from a whole stack. This view has that one expert in every place.
        return tensor if expert is None else tensor.expand(expert + 1, *tensor.shape[1:])

    found = converter.maybe_modify_loaded_hf_weight(mapping.hf_param, stored)  # This unpacks MXFP4.
    if isinstance(found, Tensor):
        sources: Any = prepared(mapping.hf_param, found)
    else:
        sources = {role: prepared(mapping.hf_param[role], tensor) for role, tensor in found.items()}
    value = mapping.hf_to_megatron(sources, task.megatron_module)
    if value is None:
        return
    if value.shape != parameter.shape:
        raise ValueError(
            f"{mapping.hf_param} gives the shape {list(value.shape)}, and config.json needs {list(parameter.shape)}."
        )
    parameter.copy_(value)


def _dequantised(name: str, weight: Tensor, stored: Mapping[str, Tensor], block: Sequence[int] | None) -> Tensor:
    """Returns the values that an FP8 weight encodes, or a plain weight as it is. It refuses any other encoding."""
    if weight.is_floating_point() and weight.itemsize > 1:
        return weight
    scale_name = next((name + suffix for suffix in _FP8_SCALE_SUFFIXES if name + suffix in stored), None)
    if scale_name is None or weight.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        raise ValueError(
            f"{name} is {weight.dtype}, in a quantised format that the Megatron engine cannot read. "
            "Use an unquantised, MXFP4 or FP8 checkpoint."
        )
    try:
        return dequantise(weight, stored[scale_name], block)
    except ValueError as error:
        raise ValueError(f"{scale_name} {error}") from None


class _StoredTensors(Mapping[str, Tensor]):
    """A checkpoint's tensors, which are read onto `device` as they are stored, and never kept.

    With `expert`, a tensor is a stack of which only that expert is read, and its first axis has length 1.
    """

    def __init__(self, files: Mapping[str, Path], device: torch.device, expert: int | None) -> None:
        self._files = files
        self._device = device
        self._expert = expert

    def __getitem__(self, key: str) -> Tensor:
        # What is read from an open file stays mapped, and counts as this process's memory. So none stays open.
        with safe_open(self._files[key], "pt") as file:
            view = file.get_slice(key)
            if self._expert is None or not view.get_shape():
                return file.get_tensor(key).to(self._device)
            if self._expert >= view.get_shape()[0]:
                raise ValueError(f"{key} has {view.get_shape()[0]} experts, fewer than config.json says.")
            return view[self._expert : self._expert + 1].to(self._device)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
