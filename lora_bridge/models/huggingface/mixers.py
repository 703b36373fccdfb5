"""Our forward passes for Gated DeltaNet and Mamba-2 layers, in which a `RecurrencePattern` does the mixing of tokens.

transformers' own take a packed row for one sequence. Ours call the layer's own linears and norm, and so its adapters.

Shapes: T tokens; H hidden; C channels of the convolution; N value heads; M key heads; K key size; V value size.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.recurrence import RecurrencePattern, TreeRecurrence
from lora_bridge.ops.recurrent import ScanInputs

_Forward = Callable[[Any, Tensor, RecurrencePattern], Tensor]


def use_recurrence_patterns(decoder: nn.Module) -> None:
    """Makes each recurrent layer that we know follow a `recurrence_pattern`. A call without one runs as before."""
    for mixer, forward in _mixers(decoder):
        mixer.forward = partial(_choose, mixer, forward, mixer.forward)


@contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """Hides transformers' advice to install kernels for its own forward pass. It comes once, and we do not run that."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@torch.no_grad()
@_without_kernel_advice()
def check_mixers(decoder: nn.Module) -> None:
    """Raises unless each kind of recurrent layer gives its own results on a tree of packed segments.

    No router stands between input and output here, so even in bf16 this sees what a whole model's logits would hide.
    """
    for mixer, forward in {type(mixer): (mixer, forward) for mixer, forward in _mixers(decoder)}.values():
        weight = mixer.conv1d.weight
        tree = TreeRecurrence([6, 2, 5, 4, 7], [[0], [0, 1], [0, 1, 2], [0, 3], [4]], weight.device)
        generator = torch.Generator().manual_seed(0)
        hidden_TH = torch.randn(sum(tree.lengths), mixer.hidden_size, generator=generator, device="cpu").to(weight)
        inputs, outputs = (x.split(tree.lengths) for x in (hidden_TH, forward(mixer, hidden_TH, tree)))
        for path, ours in zip(tree.paths, outputs, strict=True):
            expected = mixer(torch.cat([inputs[segment] for segment in path])[None])[0, -len(ours) :].float()
            if (ours - expected).norm() > (1e-3 if weight.dtype.itemsize >= 4 else 5e-2) * expected.norm():
                raise UserError(f"{type(mixer).__name__} is an unknown kind of recurrent layer")


def _mixers(decoder: nn.Module) -> list[tuple[Any, _Forward]]:
    """Finds the layers with exactly the submodules that one of our forward passes runs. It would skip any other."""
    found = []
    for module in decoder.modules():
        parts = {name for name, _ in module.named_children()} - {"act"}
        for projections, forward in _FORWARDS:
            if parts == {"conv1d", "norm", "out_proj", *projections}:
                found.append((module, forward))
    return found


def _choose(
    mixer: Any, forward: _Forward, own_forward: Callable, /, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if (pattern := kwargs.get("recurrence_pattern")) is None:
        return own_forward(hidden_states, *args, **kwargs)
    return forward(mixer, hidden_states.squeeze(0), pattern)[None]


def _delta_net_with_four_inputs(mixer: Any, hidden_TH: Tensor, pattern: RecurrencePattern) -> Tensor:
    projections = (mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a)
    return _delta_net(mixer, pattern, *(projection(hidden_TH) for projection in projections))


def _delta_net_with_fused_inputs(mixer: Any, hidden_TH: Tensor, pattern: RecurrencePattern) -> Tensor:
    fused = (mixer.in_proj_qkvz(hidden_TH)[None], mixer.in_proj_ba(hidden_TH)[None])
    *qkv, gate, write, decay = (x.squeeze(0).flatten(1) for x in mixer.fix_query_key_value_ordering(*fused))
    return _delta_net(mixer, pattern, torch.cat(qkv, dim=1), gate, write, decay)


def _delta_net(
    mixer: Any, pattern: RecurrencePattern, qkv_TC: Tensor, gate: Tensor, write_TN: Tensor, decay_TN: Tensor
) -> Tensor:
    qkv_TC = F.silu(pattern.convolve(mixer.layer_idx, mixer.conv1d, qkv_TC))
    query, key, value = qkv_TC.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=1)
    inputs = ScanInputs(
        query_TMK=_with_length(query.unflatten(1, (-1, mixer.head_k_dim)), mixer.head_k_dim**-0.5),
        key_TMK=_with_length(key.unflatten(1, (-1, mixer.head_k_dim)), 1.0),
        value_TNV=value.unflatten(1, (-1, mixer.head_v_dim)),
        log_decay_TN=-mixer.A_log.float().exp() * F.softplus(decay_TN.float() + mixer.dt_bias),
        beta_TN=write_TN.sigmoid(),
    )
    output_TNV = pattern.scan(mixer.layer_idx, inputs)
    normed = mixer.norm(output_TNV.flatten(0, 1), gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(normed.view(len(qkv_TC), -1))


def _with_length(x_TMK: Tensor, length: float) -> Tensor:
    x_TMK = x_TMK.float()
    return x_TMK * (length * (x_TMK.square().sum(2, keepdim=True) + 1e-6).rsqrt())


def _mamba(mixer: Any, hidden_TH: Tensor, pattern: RecurrencePattern) -> Tensor:
    """Mamba's C, B and x times the time step are the recurrence's query, key and value."""
    gate, mixed_TC, step_TN = mixer.in_proj(hidden_TH).split(
        [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], dim=1
    )
    mixed_TC = F.silu(pattern.convolve(mixer.layer_idx, mixer.conv1d, mixed_TC))
    key_width = mixer.n_groups * mixer.ssm_state_size
    x, key, query = mixed_TC.split([mixer.intermediate_size, key_width, key_width], dim=1)
    x_TNV = x.unflatten(1, (mixer.num_heads, -1))
    step_TN = F.softplus(step_TN.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    inputs = ScanInputs(
        query_TMK=query.unflatten(1, (mixer.n_groups, -1)),
        key_TMK=key.unflatten(1, (mixer.n_groups, -1)),
        value_TNV=(x_TNV * step_TN[:, :, None]).to(x.dtype),
        log_decay_TN=-mixer.A_log.float().exp() * step_TN,
        beta_TN=None,
    )
    output_TNV = pattern.scan(mixer.layer_idx, inputs) + x_TNV * mixer.D.float()[:, None]
    return mixer.out_proj(mixer.norm(output_TNV.flatten(1), gate).to(hidden_TH.dtype))


# Each forward pass, after the input projections by which its layers are known.
_FORWARDS: tuple[tuple[tuple[str, ...], _Forward], ...] = (
    (("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), _delta_net_with_four_inputs),
    (("in_proj_qkvz", "in_proj_ba"), _delta_net_with_fused_inputs),
    (("in_proj",), _mamba),
)
