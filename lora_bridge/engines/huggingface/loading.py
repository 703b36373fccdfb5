"""Loads a transformers model and readies it for training."""

from pathlib import Path

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, Mxfp4Config, PretrainedConfig, PreTrainedModel

from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.engines.logprobs import OutputHead
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.models.huggingface.experts import (
    expert_weights,
    experts_unsupported_reason,
    has_experts_interface,
    use_grouped_experts,
)
from lora_bridge.models.huggingface.language_model import auto_class
from lora_bridge.models.huggingface.mxfp4 import is_mxfp4, load_packed_weights
from lora_bridge.models.huggingface.norms import use_fused_norms

_MXFP4_BYTES = 17 / 32  # for one value: its 4 bits, and its share of its block's scale


def load_config(source: ModelSource) -> PretrainedConfig:
    try:
        return AutoConfig.from_pretrained(source.path, **source.hub_options)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the config of model.path={source.path}: {error}") from None


def load_skeleton(source: ModelSource) -> PreTrainedModel:
    """Returns the model on the meta device: its shapes, with no weights downloaded or allocated."""
    return build_skeleton(load_config(source), source)


def build_skeleton(config: PretrainedConfig, source: ModelSource) -> PreTrainedModel:
    """Returns a model of this config on the meta device."""
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)
    except ValueError:
        raise UserError(f"model.path={source.path} is a {config.model_type}, not a causal language model.") from None


def parameter_counts(skeleton: PreTrainedModel) -> tuple[int, int]:
    """Returns the number of parameters outside the expert stacks, and the number in them."""
    experts = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.dim() == 3)
    return sum(parameter.numel() for parameter in skeleton.parameters()) - experts, experts


def loaded_bytes(skeleton: PreTrainedModel, source: ModelSource) -> float:
    """Returns the size of the weights as `load_model` holds them, which counts packed experts as packed."""
    dense, experts = parameter_counts(skeleton)
    is_packed = is_mxfp4(skeleton.config) and source.keep_packed
    return dense * source.dtype.itemsize + experts * (_MXFP4_BYTES if is_packed else source.dtype.itemsize)


def load_model(source: ModelSource, device: torch.device) -> PreTrainedModel:
    """Loads the whole model onto `device`. MXFP4 experts stay packed if the source says so."""
    config = load_config(source)
    try:
        if is_mxfp4(config) and source.keep_packed:
            return _load_packed(config, source, device)
        options = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4(config) else {}
        options |= {"dtype": source.dtype, "device_map": device, **source.hub_options}
        options["use_kernels"] = False  # on by default in transformers 5.27, and they would skip the adapters
        model, report = auto_class(config).from_pretrained(source.path, output_loading_info=True, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load model.path={source.path}: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source.path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model


def _load_packed(config: PretrainedConfig, source: ModelSource, device: torch.device) -> PreTrainedModel:
    folder = Path(source.path)
    if not folder.is_dir():
        folder = Path(snapshot_download(source.path, revision=source.revision, allow_patterns="model*.safetensors"))
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(config, dtype=source.dtype)
    load_packed_weights(model, sorted(folder.glob("model*.safetensors")), device, source.dtype)
    return model.eval()


def prepare_model(model: PreTrainedModel) -> None:
    """Switches to our experts and norms, and to the dtype that this device multiplies well."""
    stacks: set[object] = set()
    for module in list(model.modules()):
        if has_experts_interface(module) and experts_unsupported_reason(module) is None:
            use_grouped_experts(module)
            stacks.update(getattr(module, key) for key in expert_weights(module))
    # Expert stacks are most of the model, and stay as they are: their grouped GEMM widens one expert at a time.
    for parameter in model.parameters():
        if parameter not in stacks and parameter.is_floating_point():
            parameter.data = parameter.data.to(matmul_dtype(parameter.device, parameter.dtype))
    use_fused_norms(model)


def output_head(model: PreTrainedModel) -> OutputHead:
    """Returns the model's output layer, with the scaling and soft cap that its family applies to logits."""
    linear: nn.Linear = model.get_output_embeddings()
    family = family_of(model.config)
    return OutputHead(
        linear.weight, linear.bias, family.logit_multiplier(model.config), family.logit_softcap(model.config)
    )
