"""Loading a transformers model and readying it for packed training."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config

from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.engines.logprobs import OutputHead
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import use_attention_patterns
from lora_bridge.models.huggingface.experts import (
    expert_weights,
    experts_unsupported_reason,
    has_experts_interface,
    use_grouped_experts,
)
from lora_bridge.models.huggingface.mxfp4 import is_mxfp4, load_packed_weights
from lora_bridge.models.huggingface.norms import use_fused_norms

_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "attention"}


def load_config(source: ModelSource) -> Any:
    try:
        return AutoConfig.from_pretrained(source.path, **source.hub_options)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config of model.path={source.path}: {error}") from None


def load_skeleton(source: ModelSource) -> Any:
    """The model on the meta device: its shapes, with no weights downloaded or allocated."""
    return build_skeleton(load_config(source), source)


def build_skeleton(config: Any, source: ModelSource) -> Any:
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=source.trust_remote_code)
    except ValueError:
        raise UserError(f"model.path={source.path} is a {config.model_type}, not a causal language model.") from None


def load_model(source: ModelSource, device: torch.device) -> Any:
    config = load_config(source)
    try:
        if is_mxfp4(config) and source.keep_packed:
            return _load_packed(config, source, device)
        options = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4(config) else {}
        options |= {"dtype": source.dtype, "device_map": device, **source.hub_options}
        options["use_kernels"] = False  # on by default in transformers 5.27, and they would skip the adapters
        model, report = AutoModelForCausalLM.from_pretrained(source.path, output_loading_info=True, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load model.path={source.path}: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source.path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model


def _load_packed(config: Any, source: ModelSource, device: torch.device) -> Any:
    folder = Path(source.path)
    if not folder.is_dir():
        folder = Path(snapshot_download(source.path, revision=source.revision, allow_patterns="model*.safetensors"))
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=source.dtype)
    load_packed_weights(model, sorted(folder.glob("model*.safetensors")), device, source.dtype)
    return model.eval()


def prepare_model(model: Any) -> None:
    """Switches to our attention, experts and norms, and to the dtype that this device multiplies well."""
    kinds = set(getattr(model.config, "layer_types", None) or ()) - _PACKABLE_LAYERS
    if kinds or not model._supports_attention_backend:
        reason = f"has {', '.join(sorted(kinds))} layers" if kinds else "does not use transformers' attention interface"
        raise UserError(f"{type(model).__name__} {reason}, so its samples cannot be packed. Use `inject` in a trainer.")
    use_attention_patterns(model)
    stacks: set[object] = set()
    for module in list(model.modules()):
        if has_experts_interface(module) and experts_unsupported_reason(module) is None:
            use_grouped_experts(module)
            stacks.update(getattr(module, key) for key in expert_weights(module))
    # Expert stacks are most of the model, and stay as they are: their product widens one expert at a time.
    for parameter in model.parameters():
        if parameter not in stacks and parameter.is_floating_point():
            parameter.data = parameter.data.to(matmul_dtype(parameter.device, parameter.dtype))
    use_fused_norms(model)


def output_head(model: Any) -> OutputHead:
    linear: nn.Linear = model.get_output_embeddings()
    config = model.config
    multiplier = (getattr(config, "logit_scale", None) or 1.0) / getattr(config, "logits_scaling", 1.0)
    return OutputHead(linear.weight, linear.bias, multiplier, getattr(config, "final_logit_softcapping", None))
