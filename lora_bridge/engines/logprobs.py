"""Computes log-probabilities of chosen tokens, a chunk of rows at a time, over a whole or a sharded vocabulary.

The output head is frozen, so the derivative of a token's log-probability with respect to its hidden state is one
H-wide row that forward can compute while it has the logits. Backward only scales those rows: logits are neither kept
nor recomputed.

Shapes: S supervised tokens; C those of a chunk; H hidden; V this rank's part of the vocabulary.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from lora_bridge.engines.protocol import Scoring
from lora_bridge.ops.linear import linear

# 256 MB of fp32 logits.
CHUNK_ELEMENTS = 2**26
# A logit of probability zero that, unlike -inf, can be multiplied by that zero.
_NEVER = -1e30


@dataclass(frozen=True)
class OutputHead:
    """The frozen output layer, or this rank's part of it, which holds the tokens from `first_token` on.

    logits = softcap(multiplier * (hidden @ weight.T + bias))
    """

    weight_VH: Tensor
    bias_V: Tensor | None = None
    multiplier: float = 1.0
    softcap: float | None = None
    first_token: int = 0
    group: ProcessGroup | None = None  # the ranks that hold the other, equally large, parts of the vocabulary
    num_padding_tokens: int = 0  # rows at the end of this part that only make the parts equal

    def logits(self, hidden_CH: Tensor) -> Tensor:
        logits_CV = linear(hidden_CH.to(self.weight_VH.dtype), self.weight_VH, self.bias_V).float()
        if self.multiplier != 1:
            logits_CV *= self.multiplier
        return logits_CV if self.softcap is None else logits_CV.div_(self.softcap).tanh_().mul_(self.softcap)

    def all_reduce(self, value: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduces `value` in place over the ranks that share the vocabulary, and returns it."""
        if self.group is not None and self.group.size() > 1:
            dist.all_reduce(value, op, group=self.group)
        return value


def token_logprobs(hidden_SH: Tensor, targets_S: Tensor, head: OutputHead, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Returns the targets' fp32 log-probabilities, differentiable in `hidden_SH`, and entropies, which are not."""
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
        rows = max(1, CHUNK_ELEMENTS // len(head.weight_VH))
        for start in range(0, len(hidden_SH), rows):
            chunk = slice(start, start + rows)
            gradients_CH = None if gradients_SH is None else gradients_SH[chunk]
            logprobs_S[chunk] = _score_chunk(
                hidden_SH[chunk], targets_S[chunk], head, scoring, entropy_S[chunk], gradients_CH
            )
        ctx.save_for_backward(gradients_SH)
        ctx.mark_non_differentiable(entropy_S)
        return logprobs_S, entropy_S

    @staticmethod
    def backward(ctx: Any, grad_S: Tensor, _: Tensor) -> tuple[Tensor, None, None, None, None]:
        (gradients_SH,) = ctx.saved_tensors
        return (gradients_SH * grad_S.unsqueeze(1)).to(gradients_SH.dtype), None, None, None, None


def _score_chunk(
    hidden_CH: Tensor,
    targets_C: Tensor,
    head: OutputHead,
    scoring: Scoring,
    entropy_C: Tensor,
    gradients_CH: Tensor | None,
) -> Tensor:
    """Returns the log-probabilities, and fills `entropy_C` and `gradients_CH` where they are wanted."""
    logits_CV = head.logits(hidden_CH)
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
    if scoring.entropy:
        entropy_C.copy_(total_C.log() - weighted_C / total_C)

    if gradients_CH is not None:
        # one-hot minus softmax, taken before the cast so that a near-certain token keeps its small gradient
        error_CV = exp_CV.div_(-total_C.unsqueeze(1)).scatter_add_(1, local_C1, is_local_C1.float())
        if softcap_derivative_CV is not None:
            error_CV *= softcap_derivative_CV
        partial_CH = (error_CV.to(head.weight_VH.dtype) @ head.weight_VH).float()
        gradients_CH.copy_(head.all_reduce(partial_CH) * (head.multiplier / scoring.temperature))
    return target_C - total_C.log()
