"""One token of the recurrence in ops/recurrent.py, which reads and writes each state once, where it lies in the cache.

Shapes: B sequences; S slots of the cache; N value heads; M key heads; K key size; V value size.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from lora_bridge.ops.kernels import block_size, launching_on

if TYPE_CHECKING:
    from lora_bridge.ops.recurrent import ScanInputs

# A state's columns are independent, and a program takes this many.
_COLUMNS = 32


def step(inputs: "ScanInputs", states_SNKV: Tensor, slots_B: Tensor) -> Tensor:
    """Updates the states in `slots_B` in place, and returns the [B, N, V] outputs."""
    num_heads, key_size, value_size = inputs.state_shape
    output_BNV = inputs.value_TNV.new_empty(inputs.value_TNV.shape)
    with launching_on(output_BNV):
        step_kernel[(triton.cdiv(value_size, _COLUMNS), num_heads, len(slots_B))](
            *(None if x is None else x.contiguous() for x in inputs),
            states_SNKV,
            slots_B,
            output_BNV,
            HEADS=num_heads,
            GROUP=num_heads // inputs.key_TMK.shape[1],
            KEY=key_size,
            VALUE=value_size,
            BLOCK_K=block_size(key_size),
            BLOCK_V=_COLUMNS,
        )
    return output_BNV


@triton.jit
def step_kernel(
    query_BMK,
    key_BMK,
    value_BNV,
    log_decay_BN,
    beta_BN,
    states_SNKV,
    slots_B,
    output_BNV,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    head, row = tl.program_id(1), tl.program_id(2)
    features, columns = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    own = row * HEADS + head
    key_at, value_at = own // GROUP * KEY + features, own * VALUE + columns
    query = tl.load(query_BMK + key_at, mask=features < KEY, other=0.0).to(tl.float32)
    key = tl.load(key_BMK + key_at, mask=features < KEY, other=0.0).to(tl.float32)
    value = tl.load(value_BNV + value_at, mask=columns < VALUE, other=0.0).to(tl.float32)

    state_rows = (tl.load(slots_B + row).to(tl.int64) * HEADS + head) * KEY + features
    state_at = states_SNKV + state_rows[:, None] * VALUE + columns[None, :]
    inside = (features[:, None] < KEY) & (columns[None, :] < VALUE)
    state = tl.load(state_at, mask=inside, other=0.0) * tl.exp(tl.load(log_decay_BN + own))
    if beta_BN is not None:
        value = (value - tl.sum(key[:, None] * state, 0)) * tl.load(beta_BN + own).to(tl.float32)
    state += key[:, None] * value[None, :]
    tl.store(state_at, state, mask=inside)
    output = tl.sum(query[:, None] * state, 0)
    tl.store(output_BNV + value_at, output.to(output_BNV.dtype.element_ty), mask=columns < VALUE)
