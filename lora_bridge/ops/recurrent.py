"""The recurrence of Gated DeltaNet and of Mamba-2: over packed sequences, and one token at a time for decoding.

Each head has a K x V state. A token decays it, writes its value under its key, and reads with its query:

    state = exp(log_decay) * state
    value = beta * (value - key @ state)        # the delta rule; Mamba-2 has no beta, and skips this line
    state = state + outer(key, value)
    output = query @ state

Shapes: T tokens; B sequences; S slots of a cache; N value heads; M key heads, which divide N; K key size; V value size;
J chunks; C tokens of a chunk.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.ops.registry import FastPath, kernel_unsupported_reason

_CHUNK = 64


class ScanInputs(NamedTuple):
    """Holds what the recurrence takes for each token. The queries are already scaled."""

    query_TMK: Tensor
    key_TMK: Tensor
    value_TNV: Tensor
    log_decay_TN: Tensor
    beta_TN: Tensor | None

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_TNV.shape[1], self.key_TMK.shape[2], self.value_TNV.shape[2]

    @property
    def sizes(self) -> tuple[int, ...]:
        """Everything that a kernel is compiled for, as its self-check takes it."""
        return self.key_TMK.shape[1], *self.state_shape, self.beta_TN is not None

    def rows(self, rows: Tensor) -> "ScanInputs":
        return ScanInputs._make(None if x is None else x.index_select(0, rows) for x in self)


def scan(inputs: ScanInputs, lengths: Sequence[int], initial_BNKV: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs sequences that lie end to end, each from its own state or zero. Returns [T, N, V] and their last states."""
    value = inputs.value_TNV
    # In fp32 those kernels round their matmuls to TF32.
    is_fused = value.dtype.itemsize == 2 and FLA_SCAN.works(value.device, value.dtype, *inputs.sizes)
    return (fla_scan if is_fused else plain_scan)(inputs, lengths, initial_BNKV)


def fla_scan(inputs: ScanInputs, lengths: Sequence[int], initial_BNKV: Tensor | None) -> tuple[Tensor, Tensor]:
    """Computes `scan` with flash-linear-attention's kernels. Its "simple GLA" is Mamba-2's recurrence."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    value = inputs.value_TNV[None]
    query, key = (x.to(value.dtype)[None] for x in (inputs.query_TMK, inputs.key_TMK))
    starts = torch.tensor([0, *accumulate(lengths)], device="cpu")
    options = {"g": inputs.log_decay_TN[None], "scale": 1.0, "initial_state": initial_BNKV, "output_final_state": True}
    options |= {"cu_seqlens": starts.to(value.device, non_blocking=True), "cu_seqlens_cpu": starts}
    if inputs.beta_TN is None:
        query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
        output, final_BNKV = chunk_simple_gla(query, key, value, **options)
    else:
        output, final_BNKV = chunk_gated_delta_rule(query, key, value, beta=inputs.beta_TN[None], **options)
    return output[0], final_BNKV


def plain_scan(inputs: ScanInputs, lengths: Sequence[int], initial_BNKV: Tensor | None) -> tuple[Tensor, Tensor]:
    """Computes `scan` in fp32, a chunk at a time. Within a chunk it is attention, and only the state passes on."""
    value_TNV, num_heads = inputs.value_TNV, inputs.value_TNV.shape[1]
    chunks = _Chunks.of(lengths, value_TNV.device)
    query_JMCK, key_JMCK, value_JNCV = (chunks.gather(x) for x in inputs[:3])
    log_decay_JNC1 = chunks.gather(inputs.log_decay_TN[:, :, None])
    # The decay between two tokens is summed on its own. A difference of two long sums would lose a small one.
    decay_JNCC = log_decay_JNC1.expand(-1, -1, -1, chunks.size).tril(-1).cumsum(2).exp().tril()

    def by_value_head(x_JM: Tensor, factor_JN: Tensor) -> Tensor:
        """Multiplies, repeating each key head for the value heads that share it."""
        return (x_JM[:, :, None] * factor_JN.unflatten(1, (x_JM.shape[1], -1))).flatten(1, 2)

    since_start_JNC1 = log_decay_JNC1.cumsum(2).exp()
    parts = [
        value_JNCV,
        by_value_head(query_JMCK, since_start_JNC1),
        by_value_head(query_JMCK @ key_JMCK.mT, decay_JNCC),
        by_value_head(key_JMCK, decay_JNCC[:, :, -1:].mT),
        since_start_JNC1[:, :, -1:],
    ]
    if inputs.beta_TN is not None:
        # What a token writes depends on what those before it in the chunk wrote: a triangular system.
        beta_JNC1 = chunks.gather(inputs.beta_TN[:, :, None])
        overlap_JNCC = by_value_head(key_JMCK @ key_JMCK.mT, decay_JNCC) * beta_JNC1
        betas_JNCC = torch.diag_embed(beta_JNC1.squeeze(3))
        solved_JNCC = torch.linalg.solve_triangular(overlap_JNCC, betas_JNCC, upper=False, unitriangular=True)
        parts += [solved_JNCC, by_value_head(key_JMCK, since_start_JNC1)]

    if initial_BNKV is None:
        state = value_JNCV.new_zeros(len(lengths) * num_heads, *inputs.state_shape[1:])
    else:
        state = initial_BNKV[chunks.longest_first_B].flatten(0, 1)
    counts = [count * num_heads for count in chunks.counts]
    steps = zip(*(part.flatten(0, 1).split(counts) for part in parts), strict=True)
    outputs, finished = [], []
    for value, query, scores, key_at_end, chunk_decay, *delta_rule in steps:
        if len(value) < len(state):
            state, ended = state.split([len(value), len(state) - len(value)])
            finished.append(ended)
        if delta_rule:
            solved, key = delta_rule
            value = solved @ torch.baddbmm(value, key, state, alpha=-1)
        outputs.append(torch.baddbmm(scores @ value, query, state))
        state = torch.baddbmm(state * chunk_decay, key_at_end.mT, value)
    output_JNCV = torch.cat(outputs).unflatten(0, (-1, num_heads))
    final_BNKV = torch.cat([state, *reversed(finished)]).unflatten(0, (-1, num_heads))
    return chunks.scatter(output_JNCV).to(value_TNV.dtype), final_BNKV[chunks.longest_first_B.argsort()]


class _Chunks(NamedTuple):
    """Cuts sequences into chunks of `size` tokens, ordered by step: every first chunk, every second, and so on.

    `counts` says how many sequences each step has. The longest come first, so those that have ended are always last.
    """

    size: int
    counts: list[int]
    longest_first_B: Tensor
    places_T: Tensor  # where each token is among the chunks' tokens

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "_Chunks":
        size = min(_CHUNK, max(lengths))
        order = np.argsort(np.negative(lengths), kind="stable")
        counts = [int(np.greater(lengths, start).sum()) for start in range(0, max(lengths), size)]
        positions_T = np.concatenate([np.arange(length) for length in lengths])
        chunks_T = np.cumsum([0, *counts])[positions_T // size] + np.repeat(order.argsort(), lengths)
        indices = (order, chunks_T * size + positions_T % size)
        return cls(size, counts, *(torch.from_numpy(x).to(device, non_blocking=True) for x in indices))

    def gather(self, x_TND: Tensor) -> Tensor:
        """Returns [J, heads, C, size] in fp32. The padding is zeros, which leave a state as it is."""
        padded = x_TND.new_zeros(sum(self.counts) * self.size, *x_TND.shape[1:]).index_copy_(0, self.places_T, x_TND)
        return padded.unflatten(0, (-1, self.size)).transpose(1, 2).float().contiguous()

    def scatter(self, x_JNCV: Tensor) -> Tensor:
        return x_JNCV.transpose(1, 2).flatten(0, 1).index_select(0, self.places_T)


def step(inputs: ScanInputs, states_SNKV: Tensor, slots_B: Tensor) -> Tensor:
    """Adds one token to each of the states in `slots_B`, in place, and returns the [B, N, V] outputs."""
    if not RECURRENT_STEP.works(states_SNKV.device, inputs.value_TNV.dtype, *inputs.sizes):
        return plain_step(inputs, states_SNKV, slots_B)
    from lora_bridge.ops.kernels import recurrent

    return recurrent.step(inputs, states_SNKV, slots_B)


def plain_step(inputs: ScanInputs, states_SNKV: Tensor, slots_B: Tensor) -> Tensor:
    group = inputs.value_TNV.shape[1] // inputs.key_TMK.shape[1]
    query_BN1K, key_BN1K = (x.float().repeat_interleave(group, dim=1)[:, :, None] for x in inputs[:2])
    value_BN1V = inputs.value_TNV.float()[:, :, None]
    state_BNKV = states_SNKV.index_select(0, slots_B).mul_(inputs.log_decay_TN.exp()[:, :, None, None])
    if inputs.beta_TN is not None:
        value_BN1V = (value_BN1V - key_BN1K @ state_BNKV) * inputs.beta_TN[:, :, None, None]
    states_SNKV.index_copy_(0, slots_B, state_BNKV.addcmul_(key_BN1K.mT, value_BN1V))
    return (query_BN1K @ state_BNKV).squeeze(2).to(inputs.value_TNV.dtype)


def _example(draw: Callable[..., Tensor], dtype: torch.dtype, num_tokens: int, sizes: Sequence[int]) -> ScanInputs:
    """Returns the self-checks' inputs, whose decay is slow enough that a state outlives a chunk."""
    key_heads, heads, key_size, value_size, has_beta = sizes
    query, key = (F.normalize(draw(num_tokens, key_heads, key_size), dim=2) for _ in range(2))
    value, log_decay = draw(num_tokens, heads, value_size).to(dtype), -0.02 * draw(num_tokens, heads).sigmoid()
    return ScanInputs(query, key, value, log_decay, draw(num_tokens, heads).sigmoid().to(dtype) if has_beta else None)


_USUAL_SIZES = (2, 4, 128, 128, True)


def _check_scan(device: torch.device, dtype: torch.dtype, *sizes: int) -> None:
    lengths = [3, 70, 1, 20]

    def run(function: Callable[..., tuple[Tensor, Tensor]], draw: Callable[..., Tensor]) -> Tensor:
        inputs = _example(draw, dtype, sum(lengths), sizes or _USUAL_SIZES)
        results = (
            *function(inputs, lengths, draw(len(lengths), *inputs.state_shape)),
            *function(inputs, lengths, None),
        )
        return torch.cat([x.float().flatten() for x in results])

    # Whatever `dtype` is, these kernels' matmuls have no more than a 16-bit float's precision.
    compare_with_reference(partial(run, fla_scan), partial(run, plain_scan), device, torch.bfloat16)


def _check_step(device: torch.device, dtype: torch.dtype, *sizes: int) -> None:
    from lora_bridge.ops.kernels import recurrent

    def run(function: Callable[..., Tensor], draw: Callable[..., Tensor]) -> Tensor:
        inputs = _example(lambda *shape: draw(*shape).detach(), dtype, 2, sizes or _USUAL_SIZES)
        states, slots = draw(3, *inputs.state_shape).detach(), torch.tensor([2, 0], device=device)
        outputs = [function(inputs, states, slots) for _ in range(2)]
        return torch.stack(outputs)

    compare_with_reference(partial(run, recurrent.step), partial(run, plain_step), device, dtype)


def _fla_unsupported_reason(device: torch.device) -> str | None:
    missing = None if find_spec("fla") else "it is not installed: pip install fla-core"
    return kernel_unsupported_reason(device) or missing


FLA_SCAN = FastPath("flash-linear-attention", _check_scan, _fla_unsupported_reason)
RECURRENT_STEP = FastPath("recurrent decode step", _check_step)
