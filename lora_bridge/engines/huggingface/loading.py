"""Loads a transformers model and readies it for training."""

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.engines.huggingface.quantization import (
    bitsandbytes_sizes,
    check_quantize,
    dequantizing_options,
    is_streamed,
    planned_stacks,
)
from lora_bridge.engines.huggingface.streaming import stream_weights
from lora_bridge.engines.logprobs import OutputHead
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.base_checkpoint import BaseCheckpoint, checkpoint_folder
from lora_bridge.models.huggingface.experts import (
    expert_weights,
    experts_unsupported_reason,
    has_experts_interface,
    use_grouped_experts,
)
from lora_bridge.models.huggingface.language_model import auto_class
from lora_bridge.models.huggingface.norms import use_fused_norms
from lora_bridge.models.huggingface.scaled_inputs import group_scaled_experts


def load_config(source: ModelSource) -> PretrainedConfig:
    try:
        stored, _ = PretrainedConfig.get_config_dict(source.path, revision=source.revision)
        if (values := family_of(stored).without_remote_code(stored)) is not None:
            return AutoConfig.for_model(**values | {"name_or_path": source.path})
        return AutoConfig.from_pretrained(source.path, **source.hub_options)
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"Cannot read the config of model.path={source.path}: {error}") from None


def load_skeleton(source: ModelSource) -> PreTrainedModel:
    """Returns the model on the meta device: its shapes, with no weights downloaded or allocated."""
    return build_skeleton(load_config(source), source)


def build_skeleton(config: PretrainedConfig, source: ModelSource) -> PreTrainedModel:
    """Returns a model of this config on the meta device."""
    with torch.device("meta"):
        return _from_config(config, source)


def _from_config(config: PretrainedConfig, source: ModelSource, **options: torch.dtype) -> PreTrainedModel:
    try:
        return auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code, **options)
    except ValueError:
        raise UserError(f"model.path={source.path} is a {config.model_type}, not a causal language model.") from None
    except ImportError as error:
        raise UserError(f"The code of model.path={source.path} does not run with these packages: {error}") from None


def loaded_bytes(skeleton: PreTrainedModel, source: ModelSource) -> float:
    """Returns the size of the weights as `load_model` holds them, which counts packed experts as packed."""
    sizes = {name: parameter.numel() * source.dtype.itemsize for name, parameter in skeleton.named_parameters()}
    sizes |= {name: stack.nbytes for name, stack in planned_stacks(skeleton, source).items()}
    return sum((sizes | bitsandbytes_sizes(skeleton)).values())


def load_model(source: ModelSource, device: torch.device) -> PreTrainedModel:
    """Loads the whole model onto `device`. Quantised experts stay packed if the source says so."""
    config = load_config(source)
    try:
        if is_streamed(config, source):
            return _load_streamed(config, source, device)
        options = dequantizing_options(config)
        options |= {"config": config, "dtype": source.dtype, "device_map": device, **source.hub_options}
        options["use_kernels"] = False  # on by default in transformers 5.27, and they would skip the adapters
        model, report = auto_class(config).from_pretrained(source.path, output_loading_info=True, **options)
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load model.path={source.path}: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source.path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model


def _load_streamed(config: PretrainedConfig, source: ModelSource, device: torch.device) -> PreTrainedModel:
    with init_empty_weights(include_buffers=False):
        model = _from_config(config, source, dtype=source.dtype)
    check_quantize(model, source)
    stream_weights(model, BaseCheckpoint(checkpoint_folder(source.path, source.revision)), source, device)
    return model.eval()


def prepare_model(model: PreTrainedModel) -> None:
    """Switches to our experts and norms, and to the dtype that this device multiplies well."""
    group_scaled_experts(model)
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
        linear.weight,
        linear.bias,
        family.logit_multiplier(model.config),
        family.logit_softcap(model.config),
        layer=linear,
    )
