"""gpt-oss with its experts kept in MXFP4, as the checkpoint ships them.

A block is 32 values in 16 bytes, low nibble first, with one power-of-two scale. Shapes: E experts; O output features;
I input features; G = I / 32 blocks a row.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lora_bridge.adapters.frozen import PackedStack
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.experts import use_grouped_experts

# E2M1: the three low bits index these, and the high bit is the sign.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_BIAS = 127


class Mxfp4Stack(PackedStack):
    blocks_EOG16: Tensor
    scales_EOG: Tensor

    def __init__(self, blocks_EOG16: Tensor, scales_EOG: Tensor, dtype: torch.dtype) -> None:
        super().__init__(torch.Size((*scales_EOG.shape[:2], scales_EOG.shape[2] * 32)), dtype)
        self.register_buffer("blocks_EOG16", blocks_EOG16)
        self.register_buffer("scales_EOG", scales_EOG)

    def unpack(self, experts: slice, dtype: torch.dtype) -> Tensor:
        blocks = self.blocks_EOG16[experts]
        values = _pairs(blocks.device, dtype).index_select(0, blocks.flatten().int()).view(dtype)
        scales = torch.exp2(self.scales_EOG[experts].float() - _SCALE_BIAS).to(dtype)
        return values.view(*scales.shape, 32).mul_(scales.unsqueeze(3)).flatten(2)


@cache
def _pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each byte's two values, viewed as one integer so that a single look-up fetches both."""
    nibbles = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], dtype=dtype, device=device)
    pairs = torch.stack([nibbles.repeat(16), nibbles.repeat_interleave(16)], dim=1)
    return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten()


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
