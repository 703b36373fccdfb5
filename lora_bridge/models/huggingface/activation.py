"""What lies between an expert's two GEMMs: the bias, the activation and the routing weight.

Shapes: T routed tokens; E experts; F expert width; O the up projection's outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.registry import FastPath

_Activation = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
# Elements that a CPU activates at a time, so that the temporaries stay in its cache.
_BLOCK_ELEMENTS = 2**19

GATED_ACTIVATION = FastPath("experts' gated activation")


def activate(experts: Any, wide_TO: Tensor, gates_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor) -> Tensor:
    activation: _Activation = partial(_plain, experts)
    if len(wide_TO) and _is_frozen(experts, bias_EO):
        if wide_TO.dtype.itemsize <= 4 and (fused := _fused(experts, wide_TO.device)):
            activation = fused
        elif wide_TO.is_cpu:
            activation = partial(_InBlocks.apply, activation)
    return activation(wide_TO, gates_T, bias_EO, expert_T)


def _is_frozen(experts: Any, bias_EO: Tensor | None) -> bool:
    function = getattr(experts, "act_fn", None)
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    return not any(x is not None and x.requires_grad for x in (bias_EO, *parameters))


def _plain(experts: Any, wide_TO: Tensor, gates_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor) -> Tensor:
    if bias_EO is not None:
        wide_TO = wide_TO + bias_EO.index_select(0, expert_T)
    active_TF = experts._apply_gate(wide_TO) if experts.has_gate else experts.act_fn(wide_TO)
    return active_TF * gates_T.unsqueeze(1)


def _fused(experts: Any, device: torch.device) -> _Activation | None:
    """Returns our kernel, if it matches this layer's own activation. It knows gpt-oss's, and SiLU gating."""
    chosen = vars(experts).setdefault("_fused_activations", {})
    if device not in chosen:
        chosen[device] = _try_kernel(experts, device)
    return chosen[device]


def _try_kernel(experts: Any, device: torch.device) -> _Activation | None:
    def fused(*inputs: Any) -> Tensor:
        from lora_bridge.ops.kernels.gating import Gating, gated

        if getattr(experts, "is_concatenated", True):
            return gated(Gating(False, 1.0, torch.inf, 0.0), *inputs)
        return gated(Gating(True, getattr(experts, "alpha", 1.0), getattr(experts, "limit", torch.inf), 1.0), *inputs)

    def run(activation: _Activation, draw: Callable[..., Tensor]) -> Tensor:
        # Each row is three times the last, so that a cap at any usual height is met.
        wide_TO = draw(8, 48) * 3.0 ** torch.arange(8, device=device).unsqueeze(1)
        active_TF = activation(wide_TO, draw(8), draw(2, 48).detach(), torch.arange(8, device=device) % 2)
        return active_TF / 9.0 ** torch.arange(8, device=device).unsqueeze(1)

    def check() -> None:
        compare_with_reference(partial(run, fused), partial(run, partial(_plain, experts)), device, torch.float32)

    return fused if experts.has_gate and GATED_ACTIVATION.accepts(device, check) else None


class _InBlocks(torch.autograd.Function):
    """Applies the experts' activation a block of rows at a time. It saves only its inputs, and backward recomputes."""

    @staticmethod
    def forward(
        ctx: Any, activation: _Activation, wide_TO: Tensor, gates_T: Tensor, bias_EO: Tensor | None, expert_T: Tensor
    ) -> Tensor:
        ctx.save_for_backward(wide_TO, gates_T, bias_EO, expert_T)
        ctx.activation, active_TF = activation, None
        for rows in _blocks(wide_TO):
            block = activation(wide_TO[rows], gates_T[rows], bias_EO, expert_T[rows])
            if active_TF is None:
                active_TF = block.new_empty(len(wide_TO), block.shape[1])
            active_TF[rows] = block
        assert active_TF is not None
        return active_TF

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_TF: Tensor) -> tuple[None, Tensor, Tensor, None, None]:
        wide_TO, gates_T, bias_EO, expert_T = ctx.saved_tensors
        grad_TO, grad_T = torch.empty_like(wide_TO), torch.empty_like(gates_T)
        for rows in _blocks(wide_TO):
            inputs = [x[rows].detach().requires_grad_() for x in (wide_TO, gates_T)]
            with torch.enable_grad():
                block = ctx.activation(*inputs, bias_EO, expert_T[rows])
            grad_TO[rows], grad_T[rows] = torch.autograd.grad(block, inputs, grad_TF[rows])
        return None, grad_TO, grad_T, None, None


def _blocks(wide_TO: Tensor) -> list[slice]:
    size = max(1, _BLOCK_ELEMENTS // wide_TO.shape[1])
    return [slice(start, start + size) for start in range(0, len(wide_TO), size)]
