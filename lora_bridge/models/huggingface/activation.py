"""What lies between an expert's two products: the bias, the activation and the routing weight.

Shapes: T routed tokens; E experts; F expert width; O the up projection's outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lora_bridge.vendors.kernels import triton_obstacle
from lora_bridge.vendors.self_check import stands_in

_Activation = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def activate(experts: Any, wide_TO: Tensor, gates_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor) -> Tensor:
    is_frozen = bias_EO is None or not bias_EO.requires_grad
    fused = _fused(experts, wide_TO.device) if is_frozen and len(wide_TO) and wide_TO.dtype.itemsize <= 4 else None
    return (fused or partial(_plain, experts))(wide_TO, gates_T, bias_EO, expert_T)


def _plain(experts: Any, wide_TO: Tensor, gates_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor) -> Tensor:
    if bias_EO is not None:
        wide_TO = wide_TO + bias_EO.index_select(0, expert_T)
    active_TF = experts._apply_gate(wide_TO) if experts.has_gate else experts.act_fn(wide_TO)
    return active_TF * gates_T.unsqueeze(1)


def _fused(experts: Any, device: torch.device) -> _Activation | None:
    """Our kernel, if this layer's own activation is found to equal it. It knows gpt-oss's, and SiLU gating."""
    chosen = vars(experts).setdefault("_fused_activations", {})
    if device not in chosen:
        chosen[device] = _try_kernel(experts, device)
    return chosen[device]


def _try_kernel(experts: Any, device: torch.device) -> _Activation | None:
    if not experts.has_gate or triton_obstacle(device):
        return None
    from lora_bridge.vendors.kernels.gating import Gating, gated

    if getattr(experts, "is_concatenated", True):
        fused = partial(gated, Gating(False, 1.0, torch.inf, 0.0))
    else:
        fused = partial(gated, Gating(True, getattr(experts, "alpha", 1.0), getattr(experts, "limit", torch.inf), 1.0))

    def run(activation: _Activation, draw: Callable[..., Tensor]) -> Tensor:
        # Each row is three times the last, so that a cap at any usual height is met.
        wide_TO = draw(8, 48) * 3.0 ** torch.arange(8, device=device).unsqueeze(1)
        active_TF = activation(wide_TO, draw(8), draw(2, 48).detach(), torch.arange(8, device=device) % 2)
        return active_TF / 9.0 ** torch.arange(8, device=device).unsqueeze(1)

    return fused if stands_in(partial(run, fused), partial(run, partial(_plain, experts)), device) else None
