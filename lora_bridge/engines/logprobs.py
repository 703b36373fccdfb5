"""Computes log-probabilities of chosen tokens, a chunk of rows at a time, over a whole or a sharded vocabulary.

Without an adapter on the head, the derivative of a token's log-probability with respect to its hidden state is one
H-wide row that forward can compute while it has the logits. Backward only scales those rows: logits are neither kept
nor recomputed. The gradient of a head adapter's B is a sum over tokens that are weighted by the loss, so with such an
adapter backward computes the logits again.

Shapes: S supervised tokens; C those of a chunk; H hidden; V this rank's part of the vocabulary; R the adapter's rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.engines.protocol import Scoring
from lora_bridge.ops.linear import linear

# 256 MB of fp32 logits.
CHUNK_ELEMENTS = 2**26
# A logit of probability zero that, unlike -inf, can be multiplied by that zero.
_NEVER = -1e30


@dataclass(frozen=True)
class OutputHead:
    """The output layer, or this rank's part of it, which holds the tokens from `first_token` on.

    logits = softcap(multiplier * (hidden @ weight.T + bias + adapter(hidden)))
    """

    weight_VH: Tensor
    bias_V: Tensor | None = None
    multiplier: float = 1.0
    softcap: float | None = None
    first_token: int = 0
    group: ProcessGroup | None = None  # the ranks that hold the other, equally large, parts of the vocabulary
    num_padding_tokens: int = 0  # rows at the end of this part that only make the parts equal
    layer: nn.Module | None = None  # the module whose child `adapter`, if it has one, adapts the head

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that is on the head now. Named adapters take turns there."""
        adapter = getattr(self.layer, "adapter", None)
        return adapter if isinstance(adapter, Adapter) and adapter.enabled else None

    def logits(self, hidden_CH: Tensor) -> Tensor:
        """Returns fp32 logits, for sampling and checks."""
        if (adapter := self.adapter) is None:
            return self.logits_with(hidden_CH)
        return self.logits_with(hidden_CH, (adapter.low_rank(hidden_CH, torch.float32), adapter.lora_b.float()))

    def logits_with(self, hidden_CH: Tensor, update: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Returns fp32 logits. `update` is the adapter's [C, R] activation and its B, which has no padding rows."""
        logits_CV = linear(hidden_CH.to(self.weight_VH.dtype), self.weight_VH, self.bias_V).float()
        if update is not None:
            low_rank_CR, b_VR = update
            logits_CV[:, : len(b_VR)].addmm_(low_rank_CR, b_VR.T)
        if self.multiplier != 1:
            logits_CV *= self.multiplier
        return logits_CV if self.softcap is None else logits_CV.div_(self.softcap).tanh_().mul_(self.softcap)

    def all_reduce(self, value: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduces `value` in place over the ranks that share the vocabulary, and returns it."""
        if self.group is not None and self.group.size() > 1:
            dist.all_reduce(value, op, group=self.group)
        return value


def token_logprobs(hidden_SH: Tensor, targets_S: Tensor, head: OutputHead, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Returns the targets' fp32 log-probabilities, which are differentiable, and entropies, which are not."""
    if (adapter := head.adapter) is not None:
        low_rank_SR = adapter.low_rank(hidden_SH, torch.float32)
        return _AdaptedLogprobs.apply(hidden_SH, low_rank_SR, adapter.lora_b.float(), targets_S, head, scoring)
    return _TokenLogprobs.apply(
        hidden_SH, targets_S, head, scoring, torch.is_grad_enabled() and hidden_SH.requires_grad
    )


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_SH: Tensor, targets_S: Tensor, head: OutputHead, scoring: Scoring, needs_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        logprobs_S, entropy_S = (hidden_SH.new_zeros(len(hidden_SH), dtype=torch.float32) for _ in range(2))
        gradients_SH = torch.empty_like(hidden_SH) if needs_gradient else None
        for chunk in _chunks(len(hidden_SH), head):
            logits_CV = head.logits_with(hidden_SH[chunk])
            scores = _score_chunk(logits_CV, targets_S[chunk], head, scoring, needs_gradient)
            logprobs_S[chunk], entropy_S[chunk], error_CV = scores
            if gradients_SH is not None:
                gradients_SH[chunk] = _through_weight(error_CV, head) * (head.multiplier / scoring.temperature)
            del logits_CV, scores, error_CV  # Only one chunk's logits exist at a time.
        ctx.save_for_backward(gradients_SH)
        ctx.mark_non_differentiable(entropy_S)
        return logprobs_S, entropy_S

    @staticmethod
    def backward(ctx: Any, grad_S: Tensor, _: Tensor) -> tuple[Tensor, None, None, None, None]:
        (gradients_SH,) = ctx.saved_tensors
        return (gradients_SH * grad_S.unsqueeze(1)).to(gradients_SH.dtype), None, None, None, None


class _AdaptedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_SH: Tensor,
        low_rank_SR: Tensor,
        b_VR: Tensor,
        targets_S: Tensor,
        head: OutputHead,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor]:
        logprobs_S, entropy_S = (hidden_SH.new_zeros(len(hidden_SH), dtype=torch.float32) for _ in range(2))
        for chunk in _chunks(len(hidden_SH), head):
            logits_CV = head.logits_with(hidden_SH[chunk], (low_rank_SR[chunk], b_VR))
            logprobs_S[chunk], entropy_S[chunk] = _score_chunk(logits_CV, targets_S[chunk], head, scoring, False)[:2]
            del logits_CV
        ctx.save_for_backward(hidden_SH, low_rank_SR, b_VR, targets_S)
        ctx.head = head
        ctx.scoring = Scoring(scoring.temperature)
        ctx.mark_non_differentiable(entropy_S)
        return logprobs_S, entropy_S

    @staticmethod
    def backward(ctx: Any, grad_S: Tensor, _: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None, None, None]:
        hidden_SH, low_rank_SR, b_VR, targets_S = ctx.saved_tensors
        head = ctx.head
        grad_hidden_SH = torch.empty_like(hidden_SH) if ctx.needs_input_grad[0] else None
        grad_low_rank_SR = torch.empty_like(low_rank_SR)
        grad_b_VR = torch.zeros_like(b_VR)
        weights_S1 = (grad_S * (head.multiplier / ctx.scoring.temperature)).unsqueeze(1)
        for chunk in _chunks(len(hidden_SH), head):
            logits_CV = head.logits_with(hidden_SH[chunk], (low_rank_SR[chunk], b_VR))
            error_CV = _score_chunk(logits_CV, targets_S[chunk], head, ctx.scoring, True)[2]
            if grad_hidden_SH is not None:
                grad_hidden_SH[chunk] = _through_weight(error_CV, head) * weights_S1[chunk]
            # The adapter's own exchange sums this over the ranks that share the vocabulary.
            grad_low_rank_SR[chunk] = error_CV[:, : len(b_VR)] @ b_VR * weights_S1[chunk]
            grad_b_VR.addmm_(error_CV[:, : len(b_VR)].T, low_rank_SR[chunk] * weights_S1[chunk])
            del logits_CV, error_CV
        return grad_hidden_SH, grad_low_rank_SR, grad_b_VR, None, None, None


def _chunks(num_tokens: int, head: OutputHead) -> Iterator[slice]:
    rows = max(1, CHUNK_ELEMENTS // len(head.weight_VH))
    return (slice(start, start + rows) for start in range(0, num_tokens, rows))


def _through_weight(error_CV: Tensor, head: OutputHead) -> Tensor:
    """Takes a gradient of the logits back through the frozen weight, to [C, H]."""
    return head.all_reduce((error_CV.to(head.weight_VH.dtype) @ head.weight_VH).float())


def _score_chunk(
    logits_CV: Tensor, targets_C: Tensor, head: OutputHead, scoring: Scoring, needs_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the log-probabilities, the entropies and, if `needs_gradient`, the former's gradient in the logits.

    That gradient lacks the head's multiplier and the temperature. `logits_CV` is overwritten.
    """
    softcap_derivative_CV = None if head.softcap is None else 1 - (logits_CV / head.softcap).square()
    if scoring.temperature != 1:
        logits_CV /= scoring.temperature
    if head.num_padding_tokens:
        logits_CV[:, -head.num_padding_tokens :] = _NEVER
    logits_CV -= head.all_reduce(logits_CV.amax(1, keepdim=True), dist.ReduceOp.MAX)

    local_C1 = (targets_C - head.first_token).unsqueeze(1)
    is_local_C1 = (local_C1 >= 0) & (local_C1 < logits_CV.shape[1])
    local_C1 = local_C1 * is_local_C1
    target_C = (logits_CV.gather(1, local_C1) * is_local_C1).squeeze(1)
    if scoring.entropy:
        exp_CV = logits_CV.exp()
        weighted_C = logits_CV.mul_(exp_CV).sum(1)
    else:
        exp_CV = logits_CV.exp_()
        weighted_C = torch.zeros_like(target_C)
    total_C, target_C, weighted_C = head.all_reduce(torch.stack([exp_CV.sum(1), target_C, weighted_C]))
    entropy_C = total_C.log() - weighted_C / total_C if scoring.entropy else weighted_C

    if needs_gradient:
        # one-hot minus softmax, taken before the cast so that a near-certain token keeps its small gradient
        exp_CV.div_(-total_C.unsqueeze(1)).scatter_add_(1, local_C1, is_local_C1.float())
        if softcap_derivative_CV is not None:
            exp_CV *= softcap_derivative_CV
    return target_C - total_C.log(), entropy_C, exp_CV
