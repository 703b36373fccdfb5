"""Inspects the linear layers of Transformer Engine, megatron-core and MindSpeed by the attributes that they have.

`isinstance` cannot be used, because MindSpeed makes TE's linear classes aliases of `nn.Module`. Sizes come from the
weight's shape, which is always per rank: size attributes are per rank in some layers and global in others.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

_SIZE_ATTRIBUTES = ("in_features", "input_size", "num_gemms")


def linear_weight(layer: Any) -> Tensor | None:
    """Returns the layer's weight, or its first expert's, or None if it is not a linear layer."""
    weight = getattr(layer, "weight0", None)
    weight = getattr(layer, "weight", None) if weight is None else weight
    is_linear = isinstance(weight, Tensor) and weight.dim() >= 2 and any(hasattr(layer, a) for a in _SIZE_ATTRIBUTES)
    return weight if is_linear else None


def is_grouped(layer: nn.Module) -> bool:
    """Says whether the layer is a grouped GEMM over several experts."""
    return hasattr(layer, "num_gemms")


def local_features(layer: Any) -> tuple[int, int]:
    """Returns this rank's input and output features, for one expert if the layer is grouped."""
    weight = linear_weight(layer)
    assert weight is not None
    if is_grouped(layer) and not hasattr(layer, "weight0"):  # one weight for all experts
        return weight.shape[-1], weight.shape[:-1].numel() // layer.num_gemms
    return weight.shape[1], weight.shape[0]


def declared_split(layer: Any) -> Literal["none", "out", "in"]:
    """Returns the dimension that the layer says is split. Expert layers say none, since their caller communicates."""
    mode = getattr(layer, "parallel_mode", None)
    if mode is not None:
        return "out" if mode == "column" else "in" if mode == "row" else "none"
    # MindSpeed's duplicated linear has the first of these too, but nothing to gather.
    if hasattr(layer, "output_size_per_partition") and hasattr(layer, "gather_output"):
        return "out"
    return "in" if hasattr(layer, "input_size_per_partition") else "none"


def has_bias(layer: Any) -> bool:
    if hasattr(layer, "use_bias"):
        return bool(layer.use_bias)
    bias = getattr(layer, "bias", getattr(layer, "bias0", None))
    return bias.numel() > 0 if isinstance(bias, Tensor) else bool(bias)


def has_norm(layer: Any) -> bool:
    """Says whether a layer norm is fused in front of the linear layer."""
    return hasattr(layer, "layer_norm_weight")


def is_absorbed_attention(attention: nn.Module) -> bool:
    """Says whether latent attention folds its key and value up projection into the queries and the output."""
    return hasattr(attention, "_get_kv_up_weights")


def is_delta_net(attention: nn.Module) -> bool:
    """Says whether the module is Gated DeltaNet, by the inputs that it says its first layer computes."""
    return getattr(attention, "in_proj_split_names", None) == ["query", "key", "value", "z", "beta", "alpha"]


def recompute_norm(layer: Any, x: Tensor) -> Tensor:
    """Computes the normalised input of a fused layer-norm linear, for TE builds that do not return it."""
    config = layer.config
    if own := getattr(layer, "_rmsnorm" if config.normalization == "RMSNorm" else "_layernorm", None):
        return own(x)
    weight = layer.layer_norm_weight.float() + config.layernorm_zero_centered_gamma
    if config.normalization == "RMSNorm":
        return F.rms_norm(x.float(), weight.shape, weight, config.layernorm_epsilon).to(x.dtype)
    bias = layer.layer_norm_bias.float()
    return F.layer_norm(x.float(), weight.shape, weight, bias, config.layernorm_epsilon).to(x.dtype)


def tensor_parallel_group(layer: Any, owners: Sequence[nn.Module], *, is_expert: bool) -> ProcessGroup | None:
    """Returns a layer's tensor-parallel group. `owners` are its ancestors, nearest first."""
    for name in ("tp_group", "_tp_group", "parallel_group"):
        if (group := getattr(layer, name, None)) is not None:
            return group
    if is_expert:
        return _model_group([layer, *owners], "expt_tp", "get_expert_tensor_parallel_group")
    return _model_group([layer, *owners], "tp", "get_tensor_model_parallel_group")


def expert_parallel_group(layer: Any, owners: Sequence[nn.Module]) -> ProcessGroup | None:
    """Returns an expert layer's expert-parallel group. `owners` are its ancestors, nearest first."""
    for module in (layer, *owners):
        if (group := getattr(module, "ep_group", None)) is not None:
            return group
    return _model_group([layer, *owners], "ep", "get_expert_model_parallel_group")


def _model_group(modules: Sequence[nn.Module], key: str, getter: str) -> ProcessGroup | None:
    """Looks a group up in the nearest process-group collection, or else in megatron-core's global state."""
    for module in modules:
        for name in ("pg_collection", "_pg_collection"):
            if (group := getattr(getattr(module, name, None), key, None)) is not None:
                return group
    state = sys.modules.get("megatron.core.parallel_state")
    return getattr(state, getter)(check_initialized=False) if state and dist.is_initialized() else None
