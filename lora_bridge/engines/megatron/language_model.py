"""Has Megatron-Bridge describe and build a checkpoint's language model, without a vision tower and without weights.

Bridge describes a model by a provider or, in the newest families, only by a model config. Both take the same settings
as attributes, so both are called a provider here.
"""

import dataclasses
import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from lora_bridge.errors import UserError

if TYPE_CHECKING:
    from megatron.bridge import AutoBridge


def language_provider(bridge: "AutoBridge") -> Any:
    """Returns the provider of the checkpoint's language model, with no layers for multi-token prediction.

    Those layers would add a loss of their own, and transformers neither loads nor saves them.
    """
    language_bridge = _language_bridge(bridge)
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
        chunks = bridge.get_model(provider, load_weights=False, wrap_with_ddp=False)
    else:
        chunks = provider.provide_distributed_model(wrap_with_ddp=False)
    # Without the half-precision wrapper, which would turn the last stage's hidden states into fp32.
    return [getattr(chunk, "module", chunk) for chunk in chunks]


def as_bridge_names_them(bridge: "AutoBridge", chunks: list[nn.Module]) -> list[nn.Module]:
    """Returns `chunks` with the parameter names that `bridge` maps to the checkpoint's keys, for loading weights."""
    return [_InMultimodalModel(chunk) for chunk in chunks] if _is_multimodal(bridge.hf_pretrained.config) else chunks


class _InMultimodalModel(nn.Module):
    """Holds a chunk where Bridge's multimodal models hold their language model."""

    def __init__(self, chunk: Any) -> None:
        super().__init__()
        self.language_model = chunk
        self.config = chunk.config


def _check_delta_net_kernels(provider: Any) -> None:
    """Refuses Gated DeltaNet without a kernel that starts afresh at each sample of a packed micro-batch."""
    from megatron.core.ssm.gated_delta_net.common import HAVE_FLA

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


def _language_bridge(bridge: "AutoBridge") -> "AutoBridge":
    """Returns `bridge`, or for a multimodal checkpoint a bridge that knows only the language model's config."""
    config = bridge.hf_pretrained.config
    if not _is_multimodal(config):
        return bridge
    text_config = deepcopy(config.get_text_config())
    text_config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(text_config)].__name__]
    text_config.tie_word_embeddings = config.tie_word_embeddings
    return type(bridge).from_hf_config(text_config)


def _is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def _is_model_config(provider: Any) -> bool:
    return not hasattr(provider, "provide_distributed_model")
