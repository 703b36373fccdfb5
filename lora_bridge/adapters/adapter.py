"""The adapter of one base layer, dense or grouped by expert.

Shapes: T tokens; E local experts; R rank; I local input features; O local output features.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_bridge.adapters.dropout import dropout
from lora_bridge.adapters.grouped import GroupedGemm, TokenGroups, multiply_add
from lora_bridge.adapters.layout import Factor, FactorLayout
from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.sharding import Sharding

# With up to this many rows a matrix, as in decoding, a CPU's cost per call is up to three times lower in fp32.
_FEW_ROWS = 32


class Adapter(nn.Module):
    """Adds `scale * B(A(x))` to a base layer's output, without ever forming B·A.

    The factors are kept in at least fp32 and cast for each matmul, so that whichever optimizer steps them holds
    master values, and gradients add up over micro-batches at full precision.
    """

    row_owners: Tensor | None

    def __init__(
        self,
        layout: FactorLayout,
        sharding: Sharding,
        select_gemm: Callable[[torch.device, torch.dtype], GroupedGemm],
        device: torch.device,
        base_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.sharding = sharding
        self.select_gemm = select_gemm
        self.enabled = True
        self.scales = [plan.scale for plan in layout.plans.values()]
        self.dropout = max(plan.dropout for plan in layout.plans.values())
        dtype = torch.float64 if base_dtype == torch.float64 else torch.float32
        self.lora_a = nn.Parameter(torch.zeros(layout.local_shape("a"), device=device, dtype=dtype))
        self.lora_b = nn.Parameter(torch.zeros(layout.local_shape("b"), device=device, dtype=dtype))
        is_fused = len(layout.layer.projections) > 1
        self._is_whole_and_dense = not (is_fused or layout.layer.experts) and sharding.group is None
        self.register_buffer("row_owners", layout.row_owners().to(device) if is_fused else None, persistent=False)

    def factor(self, factor: Factor) -> nn.Parameter:
        return self.lora_a if factor == "a" else self.lora_b

    def forward(self, x: Tensor, output: Tensor, groups: TokenGroups | None = None) -> Tensor:
        """Returns `output`, the base layer's result for `x`, plus the update. `groups` gives each expert's rows."""
        if not self.enabled:
            return output
        if self._is_whole_and_dense and not (self.training or torch.is_grad_enabled()) and x.dim() > 1:
            return self._infer(x, output)
        dtype = self._dtype_for(output)
        output_TO = output.reshape(-1, output.shape[-1]).to(dtype)
        hidden_TR = self.low_rank(x, dtype, groups)
        return self._multiply("b", hidden_TR, groups, output_TO).to(output.dtype).view(output.shape)

    def low_rank(self, x: Tensor, dtype: torch.dtype, groups: TokenGroups | None = None) -> Tensor:
        """Returns [T, R]: the scaled A(x), after dropout and the exchange between ranks, ready to meet B."""
        x_TI = x.reshape(-1, x.shape[-1]).to(dtype)
        if self.training and self.dropout:
            x_TI = dropout(x_TI, self.dropout, self.sharding.same_input_group)
        return self.sharding.exchange_activation(self._scaled(self._multiply("a", x_TI, groups, None)))

    def fused_operands(self, x_TI: Tensor, groups: TokenGroups) -> tuple[Tensor, Tensor, float]:
        """Returns A(x), B and the scale of an expert layer, for a base GEMM that applies B itself.

        This is for inference on an unsharded model: there is no dropout and no exchange between ranks.
        """
        return self._multiply("a", x_TI, groups, None), self.lora_b, self.scales[0]

    def extra_repr(self) -> str:
        plans = self.layout.plans.items()
        return ", ".join(f"{name.rpartition('.')[2]}(rank={plan.rank}, scale={plan.scale:g})" for name, plan in plans)

    def _infer(self, x: Tensor, output: Tensor) -> Tensor:
        """Does what `forward` does in the fewest operators, since per-operator overhead dominates in decoding."""
        dtype = self._dtype_for(output)
        tensors = (x.flatten(0, -2), output.flatten(0, -2), self.lora_a, self.lora_b)
        x_TI, output_TO, a_RI, b_OR = (each if each.dtype == dtype else each.to(dtype) for each in tensors)
        return (
            torch.addmm(output_TO, F.linear(x_TI, a_RI), b_OR.T, alpha=self.scales[0]).view_as(output).type_as(output)
        )

    def _dtype_for(self, output: Tensor) -> torch.dtype:
        """Returns the dtype in which to run the two matmuls."""
        is_few = output.shape[:-1].numel() <= _FEW_ROWS * max(1, len(self.layout.layer.experts))
        if output.is_cpu and not self.training and is_few:
            return torch.promote_types(output.dtype, torch.float32)
        return matmul_dtype(output.device, output.dtype)

    def _multiply(self, factor: Factor, x: Tensor, groups: TokenGroups | None, add: Tensor | None) -> Tensor:
        """Multiplies `x` by one factor, with a grouped GEMM if each expert has its own, and adds `add`."""
        shared = self.layout.is_shared(factor)
        weight = self.sharding.with_summed_gradient(self.factor(factor), factor, shared)
        if self.layout.layer.experts and not shared:
            assert groups is not None, "an expert layer passes its token groups"
            return multiply_add(self.select_gemm(x.device, x.dtype), x, weight, groups, add)
        weight = (weight.squeeze(0) if shared else weight).to(x.dtype)
        if factor == "b" and self.row_owners is not None:
            # Block B, so that each output feature reads only its own projection's part of the activation.
            weight = (weight.unsqueeze(1) * self.row_owners).flatten(1)
        return F.linear(x, weight) if add is None else torch.addmm(add, x, weight.T)

    def _scaled(self, hidden_TR: Tensor) -> Tensor:
        """Applies the scale, which can differ between the projections of a fused layer."""
        if len(set(self.scales)) == 1:
            return hidden_TR if self.scales[0] == 1 else hidden_TR * self.scales[0]
        parts = hidden_TR.split(self.layout.rank, dim=1)
        return torch.cat([part * scale for part, scale in zip(parts, self.scales, strict=True)], dim=1)


class EmbeddingAdapter(Adapter):
    """The adapter of an embedding table. Its input is token ids, so A(x) is a look-up, and there is no dropout."""

    def low_rank(self, x: Tensor, dtype: torch.dtype, groups: TokenGroups | None = None) -> Tensor:
        tokens = self.layout.layer.columns
        local_T = x.flatten() - tokens.start
        # Under tensor parallelism the other ranks' tokens get zero here, and their values in the exchange.
        is_local_T = (local_T >= 0) & (local_T < len(tokens))
        # A rank may hold nothing but the vocabulary's padding.
        table_IR = self.lora_a.T if tokens else F.pad(self.lora_a, (0, 1)).T
        hidden_TR = F.embedding(local_T * is_local_T, table_IR) * is_local_T.unsqueeze(1)
        return self.sharding.exchange_activation(self._scaled(hidden_TR.to(dtype)))

    def _infer(self, x: Tensor, output: Tensor) -> Tensor:
        dtype = self._dtype_for(output)
        return output + F.linear(self.low_rank(x, dtype), self.lora_b.to(dtype)).view_as(output).type_as(output)


def find_adapters(modules: Iterable[nn.Module]) -> list[Adapter]:
    return [child for module in modules for child in module.modules() if isinstance(child, Adapter)]


@contextmanager
def disabled(adapters: list[Adapter]) -> Iterator[None]:
    """Turns `adapters` off for the block, and then restores each one's earlier state, so that uses can be nested."""
    before = [adapter.enabled for adapter in adapters]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter, enabled in zip(adapters, before, strict=True):
            adapter.enabled = enabled
