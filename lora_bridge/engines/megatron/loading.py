"""Builds a Megatron model with Megatron-Bridge, and loads its weights."""

import contextlib
import io
import warnings
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import nn

from lora_bridge.cpu_runtime import CPU_PROVIDER_SETTINGS, cpu_runtime_enabled
from lora_bridge.distributed import World, launch_rank
from lora_bridge.engines.megatron import language_model
from lora_bridge.engines.megatron.attention_check import check_attention
from lora_bridge.engines.megatron.downloading import download_config, download_weights
from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.vendors import install_rocm_fallback

# Defaults that `megatron.provider` may override.
_DEFAULTS = {
    # The base must not change, and the loss is the task's alone.
    "moe_router_load_balancing_type": "none",
    "moe_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": None,
    "moe_router_bias_update_rate": 0.0,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    # The only dispatcher in megatron-core itself that takes a different number of tokens on each rank.
    "moe_token_dispatcher_type": "alltoall",
    # No base weight has a gradient to fuse, and the fusion needs Apex.
    "gradient_accumulation_fusion": False,
}


def engine_config(dtype: torch.dtype, settings: EngineSettings, megatron: MegatronSettings, model: ModelShape) -> dict:
    """Returns the `TransformerConfig` fields that follow from a recipe's own keys."""
    fields: dict[str, Any] = {
        "tensor_model_parallel_size": megatron.tp,
        "pipeline_model_parallel_size": megatron.pp,
        "virtual_pipeline_model_parallel_size": megatron.vpp if megatron.vpp > 1 else None,
        "context_parallel_size": megatron.cp,
        "expert_model_parallel_size": megatron.ep,
        "expert_tensor_parallel_size": megatron.etp,
        "sequence_parallel": megatron.uses_sequence_parallel,
        "variable_seq_lengths": True,
        "calculate_per_token_loss": False,
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "autocast_dtype": dtype,
        "recompute_granularity": None,
    }
    if megatron.vpp > 1:
        # With two stages, batched sends and receives go to the same peer, and megatron-core 0.16 mixes them up.
        fields |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    if megatron.cp > 1 and model.has_sinks:
        fields["cp_comm_type"] = "a2a"  # the only kind in which TE has sinks
    if settings.recompute == "selective":
        fields |= {
            "recompute_granularity": "selective",
            "recompute_modules": ["core_attn", "moe" if model.experts else "mlp"],
        }
    elif settings.recompute:
        fields |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return fields


def start_parallel_state(megatron: MegatronSettings) -> None:
    """Creates Megatron's global process groups for this parallel layout, in place of any earlier ones."""
    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=megatron.tp,
        pipeline_model_parallel_size=megatron.pp,
        virtual_pipeline_model_parallel_size=megatron.vpp if megatron.vpp > 1 else None,
        context_parallel_size=megatron.cp,
        expert_model_parallel_size=megatron.ep,
        expert_tensor_parallel_size=megatron.etp,
        distributed_timeout_minutes=megatron.timeout / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def load_chunks(source: ModelSource, settings: EngineSettings, megatron: MegatronSettings) -> list[nn.Module]:
    """Returns this rank's chunks of the model, with their weights and without DDP."""
    from megatron.bridge import AutoBridge

    from lora_bridge.engines.megatron.weights import load_weights

    install_rocm_fallback()
    world = World.current()
    folder = world.on_each(lambda: download_config(source))
    try:
        bridge = AutoBridge.from_hf_pretrained(folder, trust_remote_code=source.trust_remote_code)
        provider = language_model.language_provider(bridge)
    except (OSError, ValueError) as error:
        raise UserError(f"Megatron-Bridge cannot load model.path={source.path}: {error}") from None
    shape = ModelShape.from_config(bridge.hf_pretrained.config)
    _configure(provider, engine_config(source.dtype, settings, megatron, shape), megatron)
    start_parallel_state(megatron)
    # Bridge prints parameter counts from several ranks.
    quiet = contextlib.redirect_stdout(io.StringIO()) if launch_rank() else contextlib.nullcontext()
    with quiet, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        chunks = language_model.build_chunks(bridge, provider)
    if not cpu_runtime_enabled():  # That has an attention of its own.
        check_attention(chunks, source.dtype)
    world.on_each(lambda: download_weights(source, folder))
    load_weights(*language_model.paired_for_loading(bridge, chunks))
    return chunks


def _configure(provider: Any, fixed: dict[str, Any], megatron: MegatronSettings) -> None:
    """Sets the provider's fields: our defaults, then `fixed`, then the user's, which may not contradict `fixed`."""
    known = language_model.setting_names(provider)
    overridable = {"recompute_method", "recompute_num_layers", "recompute_modules"}
    for key in megatron.provider:
        if key not in known:
            raise UserError(f"megatron.provider.{key} is not a setting of this model.{did_you_mean(key, known)}")
        if key in fixed.keys() - overridable:
            raise UserError(
                f"megatron.provider.{key} follows from the recipe's own keys (parallel, model.dtype, train.recompute)."
            )
    defaults: dict[str, Any] = {
        **_DEFAULTS,
        **_fusions(provider),
        "should_pad_vocab": provider.vocab_size % megatron.tp != 0,
    }
    if cpu_runtime_enabled():
        defaults |= CPU_PROVIDER_SETTINGS
    for key, value in {**defaults, **fixed}.items():
        setattr(provider, key, value)
    for key, value in megatron.provider.items():
        setattr(provider, key, _typed(key, getattr(provider, key), value))
    try:
        provider.finalize()
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"Megatron refuses these settings: {error}") from None


def _fusions(provider: Any) -> dict[str, bool]:
    """Returns the fused kernels that Bridge's own recipes turn on, as far as they are right for this model.

    Those recipes also fuse the cross-entropy, which the engine computes itself, and a few fuse the router, whose
    choices GRPO replays.
    """
    fusions = {}
    if provider.activation_func_clamp_value is not None:
        fusions["bias_activation_fusion"] = False  # the fused activation clamps before it adds the bias
    elif provider.gated_linear_unit and provider.activation_func is nn.functional.silu:
        fusions["bias_activation_fusion"] = True
    if provider.position_embedding_type == "rope" and not provider.multi_latent_attention:
        fusions["apply_rope_fusion"] = True
    if provider.num_moe_experts:
        fusions["moe_permute_fusion"] = True
    return fusions


def _typed(key: str, current: Any, value: Any) -> Any:
    """Converts `value` to an enum's member if the setting holds an enum. YAML can only give the member's name."""
    members = getattr(type(current), "__members__", None)
    if members is None:
        return value
    if value not in members:
        raise UserError(f"megatron.provider.{key} must be one of {', '.join(members)}, not {value!r}.")
    return members[value]
