"""Loading gpt-oss with its experts kept in MXFP4."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.experts import use_grouped_experts
from lora_bridge.quant.mxfp4 import Mxfp4Stack


def is_mxfp4(config: Any) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def pack_experts(experts: Any, leaf: str, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    """Replaces one projection's parameter by its packed form, which only our experts implementation can use."""
    delattr(experts, leaf)
    setattr(experts, leaf, Mxfp4Stack(blocks, scales, dtype))
    use_grouped_experts(experts)


def load_packed_weights(model: Any, files: list[Path], device: torch.device, dtype: torch.dtype) -> None:
    """Fills a model whose parameters are on the meta device. No expert is ever unpacked on the way."""
    tensors = dict(_read(files, device, dtype))
    for key in [key for key in tensors if key.endswith("_blocks")]:
        name = key.removesuffix("_blocks")
        path, _, leaf = name.rpartition(".")
        experts, blocks, scales = model.get_submodule(path), tensors.pop(key), tensors.pop(f"{name}_scales", None)
        expected = getattr(experts, leaf).mT.shape
        if scales is None or blocks.shape != (*expected[:2], expected[2] // 32, 16) or scales.shape != blocks.shape[:3]:
            raise UserError(f"The checkpoint's {key} and its scales are not MXFP4 blocks of {list(expected)}.")
        pack_experts(experts, leaf, blocks, scales, dtype)
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise UserError(f"The checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    model.to(device)


def _read(files: list[Path], device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a mapping)
                tensor = file.get_tensor(key)
                yield key, tensor.to(device, dtype if tensor.is_floating_point() else None)
