"""The loss of on-policy distillation. docs/distillation.md says what its gradient estimates, and why in this way."""

from torch import Tensor

# The largest weight that corrects for a stale or inexact sampler, as in GRPO's default.
_IMPORTANCE_CAP = 2.0


def token_losses(logprobs: Tensor, teacher_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Returns each sampled token's estimate of KL(student || teacher), with an unbiased estimate of its gradient.

    That is a policy gradient in which a token's advantage is the teacher's log-probability less the student's.
    """
    fixed = logprobs.detach()
    log_ratio = fixed - teacher_logprobs.to(fixed.device)
    weight = (fixed - sampler_logprobs.to(fixed.device)).exp().clamp(max=_IMPORTANCE_CAP)
    # The last factor is 1, and has the gradient of the log-probability.
    return weight * log_ratio * (1 + (logprobs - fixed))
