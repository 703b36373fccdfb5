"""Has Megatron-Bridge describe and build a checkpoint's language model, without a vision tower and without weights.

Bridge describes a model by a provider or, in the newest families, only by a model config. Both take the same settings
as attributes, so both are called a provider here.
"""

import dataclasses
import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig

from lora_bridge.errors import UserError
from lora_bridge.families import family_of

if TYPE_CHECKING:
    from megatron.bridge import AutoBridge


def language_provider(bridge: "AutoBridge") -> Any:
    """Returns the provider of the checkpoint's language model, with no layers for multi-token prediction.

    Those layers would add a loss of their own, and transformers neither loads nor saves them.
    """
    language_bridge = _with_config(bridge, _language_config(bridge.hf_pretrained.config))
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # that providers are deprecated
            provider = language_bridge.to_megatron_provider(load_weights=False)
    except NotImplementedError:
        provider = language_bridge.get_model_config()
        provider.mtp_hybrid_override_pattern = None
    provider.mtp_num_layers = None
    provider.perform_initialization = False
    # Bridge ignores this key. Unnormalised weights are those of a softmax over all experts, before the top-k.
    if getattr(bridge.hf_pretrained.config, "norm_topk_prob", True) is False:
        provider.moe_router_pre_softmax = True
    return provider


def setting_names(provider: Any) -> set[str]:
    """Returns the names of a provider's settings. A model config keeps most of them in a nested config."""
    owners = [provider, provider.transformer] if _is_model_config(provider) else [provider]
    return {field.name for owner in owners for field in dataclasses.fields(owner)}


def build_chunks(bridge: "AutoBridge", provider: Any) -> list[nn.Module]:
    """Returns this rank's chunks of the model, under the global parallel state. Their weights are not initialised."""
    if provider.linear_attention_freq:
        _check_delta_net_kernels(provider)
    if _is_model_config(provider):
        try:
            chunks = bridge.get_model(provider, load_weights=False, wrap_with_ddp=False)
        except ValueError as error:  # A model config's pipeline stages are checked only now.
            raise UserError(f"Megatron refuses these settings: {error}") from None
    else:
        chunks = provider.provide_distributed_model(wrap_with_ddp=False)
    # Without the half-precision wrapper, which would turn the last stage's hidden states into fp32.
    return [getattr(chunk, "module", chunk) for chunk in chunks]


def paired_for_loading(bridge: "AutoBridge", chunks: list[nn.Module]) -> tuple["AutoBridge", list[nn.Module]]:
    """Returns a bridge that knows the checkpoint's keys, and `chunks` with the parameter names that it maps to them."""
    pretrained = bridge.hf_pretrained
    if not any(key.startswith("model.language_model.") for key in pretrained.state.source.key_to_filename_map):
        return _with_config(bridge, _language_config(pretrained.config)), chunks
    return _with_config(bridge, _multimodal_config(pretrained.config)), [_InMultimodalModel(chunk) for chunk in chunks]


class _InMultimodalModel(nn.Module):
    """Holds a chunk where Bridge's multimodal models hold their language model."""

    def __init__(self, chunk: Any) -> None:
        super().__init__()
        self.language_model = chunk
        self.config = chunk.config


def _check_delta_net_kernels(provider: Any) -> None:
    """Refuses Gated DeltaNet without a kernel that starts afresh at each sample of a packed micro-batch."""
    try:
        from megatron.core.ssm.gated_delta_net.common import HAVE_FLA
    except ModuleNotFoundError:
        raise UserError(
            "On the Megatron engine, this model's Gated DeltaNet needs a newer megatron-core. "
            "Run `lora-bridge install megatron`, or use engine=transformers."
        ) from None
    if not HAVE_FLA:
        raise UserError(
            "On Megatron, this model's Gated DeltaNet needs flash-linear-attention, in a release that megatron-core "
            "can import. Run `lora-bridge install megatron`."
        )
    if provider.deterministic_mode or provider.gdn_kernel_backend == "torch":
        raise UserError(
            "The Megatron engine packs its samples, which Gated DeltaNet cannot do with deterministic_mode or with "
            "gdn_kernel_backend=torch. Take those out of megatron.provider."
        )


def _with_config(bridge: "AutoBridge", config: PreTrainedConfig) -> "AutoBridge":
    """Returns a bridge to the same checkpoint that takes it for a model of `config`."""
    if config is bridge.hf_pretrained.config:
        return bridge
    pretrained = type(bridge.hf_pretrained).from_pretrained(bridge.hf_pretrained.model_name_or_path)
    pretrained.config = config
    return type(bridge)(pretrained)


def _language_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns `config`, or if it is multimodal the config of its language model alone."""
    if config.get_text_config() is config:
        return config
    text_config = deepcopy(config.get_text_config())
    text_config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)].__name__]
    text_config.tie_word_embeddings = config.tie_word_embeddings
    return text_config


def _multimodal_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns `config`, or if it is a language model's a multimodal config around it.

    transformers saves a language model that it took from a multimodal checkpoint under that checkpoint's keys.
    """
    if config.get_text_config() is not config:
        return config
    whole = AutoConfig.for_model(model_type=family_of(config).model_type, text_config=config.to_dict())
    if type(whole) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return config  # Loading then names the keys that it misses.
    whole.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole)].__name__]
    whole.quantization_config = getattr(config, "quantization_config", None)
    return whole


def _is_model_config(provider: Any) -> bool:
    return not hasattr(provider, "provide_distributed_model")
