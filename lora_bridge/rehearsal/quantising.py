"""Stores a miniature in its real model's quantised format, so that a rehearsal loads it as the real run will.

Shapes: E experts; O output features; I input features.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from lora_bridge.engines.protocol import ModelSource
from lora_bridge.formats.base_checkpoint import SINGLE_FILE
from lora_bridge.models.huggingface.language_model import auto_class

_MXFP4_BLOCK = 32
# Real checkpoints have blocks of 128 by 128, of which a miniature's matrix would fill only a corner.
_FP8_BLOCK = 8


def with_small_quantisation(values: Mapping[str, Any]) -> dict[str, Any]:
    """Adapts a shrunk config's `values` to its quantisation. A format that cannot be written here is dropped."""
    plain = {key: value for key, value in values.items() if key != "quantization_config"}
    quantisation = values.get("quantization_config") or {}
    if quantisation.get("quant_method") == "mxfp4" and "text_config" not in values:
        widths = {key: math.lcm(values[key], _MXFP4_BLOCK) for key in ("hidden_size", "intermediate_size")}
        return plain | widths | {"quantization_config": quantisation}
    if quantisation.get("quant_method") == "fp8" and quantisation.get("weight_block_size"):
        return plain | {"quantization_config": quantisation | {"weight_block_size": [_FP8_BLOCK, _FP8_BLOCK]}}
    return plain


def quantise_checkpoint(folder: Path, quantisation: Mapping[str, Any]) -> None:
    """Rewrites the random weights in `folder` as a config's `quantization_config` says."""
    encode = _ENCODERS[quantisation["quant_method"]]
    plain_modules = quantisation.get("modules_to_not_convert") or ()
    generator = torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {}
    for key, tensor in load_file(folder / SINGLE_FILE).items():
        copy = tensor.clone()  # It outlives the file.
        tensors |= {key: copy} if any(name in key for name in plain_modules) else encode(key, copy, generator)
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})


def load_dequantised(source: ModelSource, **options: Any) -> PreTrainedModel:
    """Loads a model in fp32 with transformers' own dequantisation, which shares no code with the engines'."""
    config = AutoConfig.from_pretrained(source.path, **source.hub_options)
    if quantisation := getattr(config, "quantization_config", None):
        config.quantization_config = quantisation | {"dequantize": True}
    options |= {"config": config, "dtype": torch.float32, "use_kernels": False, **source.hub_options}
    model = auto_class(config).from_pretrained(source.path, **options)
    for parameter in model.parameters():  # MXFP4 comes out as bf16, whatever dtype is asked for.
        parameter.data = parameter.data.float()
    return model


def _as_mxfp4(key: str, weight_EIO: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """Replaces a stack of experts by random blocks, whose values are of about the same size."""
    if weight_EIO.dim() != 3:
        return {key: weight_EIO}
    experts, inputs, outputs = weight_EIO.shape
    shape = (experts, outputs, inputs // _MXFP4_BLOCK)
    exponent = 127 + round(math.log2(weight_EIO.std() / 3))  # Random 4-bit values have a spread of about 3.
    return {
        f"{key}_blocks": torch.randint(256, (*shape, _MXFP4_BLOCK // 2), dtype=torch.uint8, generator=generator),
        f"{key}_scales": torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8, generator=generator),
    }


def _as_fp8(key: str, weight_OI: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """Rounds a projection to FP8, with another scale in each block. Routers, embeddings and the head stay plain."""
    is_projection = weight_OI.dim() == 2 and ("proj" in key or ".experts." in key)
    if not is_projection or any(size % _FP8_BLOCK for size in weight_OI.shape):
        return {key: weight_OI}
    # With powers of two, the dequantised values are the same in bf16 and in fp32.
    scales = 2.0 ** torch.randint(-8, -4, [size // _FP8_BLOCK for size in weight_OI.shape], generator=generator)
    scales_OI = scales.repeat_interleave(_FP8_BLOCK, dim=0).repeat_interleave(_FP8_BLOCK, dim=1)
    return {key: (weight_OI / scales_OI).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


_ENCODERS: dict[str, Callable[[str, Tensor, torch.Generator], dict[str, Tensor]]] = {"mxfp4": _as_mxfp4, "fp8": _as_fp8}
