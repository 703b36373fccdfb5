"""Says in which form a model's experts will be held, and refuses a `model.quantize` that cannot apply."""

from typing import Any

import torch
from torch import nn
from transformers import FineGrainedFP8Config, Mxfp4Config, PretrainedConfig, PreTrainedModel

from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.mxfp4 import is_mxfp4
from lora_bridge.models.huggingface.stacks import stack_slots
from lora_bridge.ops.frozen import PackedStack
from lora_bridge.quant.fp8 import Fp8Stack, stored_block
from lora_bridge.quant.methods import METHODS
from lora_bridge.quant.mxfp4 import Mxfp4Stack

_META = torch.device("meta")


def stored_quantization(config: PretrainedConfig) -> dict[str, Any]:
    """Returns what the checkpoint's config says about its quantisation, which is nothing if it has none."""
    holders = (config, config.get_text_config())
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), {})


def is_streamed(config: PretrainedConfig, source: ModelSource) -> bool:
    """Whether we read the checkpoint ourselves. transformers would unpack its experts, or run them in its own way."""
    is_fp8 = stored_block(stored_quantization(config)) is not None
    return source.quantize is not None or is_fp8 or (is_mxfp4(config) and source.keep_packed)


def dequantizing_options(config: PretrainedConfig) -> dict[str, Any]:
    """Returns the options with which `from_pretrained` unpacks MXFP4 and FP8, whose own kernels skip the adapters."""
    method = stored_quantization(config).get("quant_method", "")
    config_class = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}.get(method)
    return {"quantization_config": config_class(dequantize=True)} if config_class else {}


def check_quantize(skeleton: PreTrainedModel, source: ModelSource) -> None:
    """Refuses to quantise a checkpoint that is quantised already, or a model with no stacks of experts."""
    if source.quantize is None:
        return
    setting = f"model.quantize={source.quantize}"
    if stored := stored_quantization(skeleton.config):
        raise UserError(
            f"{source.path} is already quantised ({stored.get('quant_method', 'its own way')}), and {setting} would "
            "round it twice. Set model.quantize=null, or name the unquantised checkpoint."
        )
    if not stack_slots(skeleton):
        raise UserError(
            f"{setting} quantises stacks of experts, and {source.path} has none that lora_bridge runs. "
            "Set model.quantize=null. To train a dense model in fewer bits, name a bitsandbytes checkpoint of it."
        )


def planned_stacks(skeleton: PreTrainedModel, source: ModelSource) -> dict[str, PackedStack]:
    """Returns the packed stacks that loading will give, on the meta device, by the parameters that they replace."""
    check_quantize(skeleton, source)
    fp8_block = stored_block(stored_quantization(skeleton.config))
    stacks: dict[str, PackedStack] = {}
    for name, slot in stack_slots(skeleton).items() if source.keep_packed else ():
        if source.quantize:
            stacks[name] = METHODS[source.quantize].empty(slot.shape, source.dtype, _META, slot.part_rows)
        elif fp8_block:
            stacks[name] = Fp8Stack.empty(slot.shape, source.dtype, _META, slot.part_rows, fp8_block)
        elif is_mxfp4(skeleton.config):
            stacks[name] = Mxfp4Stack.empty(slot.shape, source.dtype, _META)
    return stacks


def bitsandbytes_sizes(skeleton: PreTrainedModel) -> dict[str, int]:
    """Returns the bytes, without scales, of each weight that a bitsandbytes checkpoint keeps in 4 or 8 bits."""
    stored = stored_quantization(skeleton.config)
    if stored.get("quant_method") != "bitsandbytes":
        return {}
    values_per_byte = 2 if stored.get("load_in_4bit") else 1
    return {
        f"{name}.weight": module.weight.numel() // values_per_byte
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Linear) and module is not skeleton.get_output_embeddings()
    }
