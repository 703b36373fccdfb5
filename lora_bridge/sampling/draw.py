"""Drawing tokens from logits with given uniform numbers, in fixed shapes and with no random state on the device.

Shapes: B sequences; V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 128


def draw_tokens(logits_BV: Tensor, draws_B: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns the token at which the cumulative probability passes each draw, and its log-probability."""
    vocabulary = logits_BV.shape[1]
    logprobs_BV = (logits_BV if temperature in (0, 1) else logits_BV / temperature).log_softmax(1)
    if temperature == 0:
        tokens_B1 = logprobs_BV.argmax(1, keepdim=True)
    else:
        # First a block of tokens, then a token in it: a running sum over a whole vocabulary is slow.
        probabilities = logprobs_BV.exp()
        if vocabulary % _BLOCK:
            probabilities = F.pad(probabilities, (0, -vocabulary % _BLOCK))
        blocks = probabilities.unflatten(1, (-1, _BLOCK))
        block_B1, rest_B1 = _locate(blocks.sum(2), draws_B[:, None])
        within_B1, _ = _locate(blocks.gather(1, block_B1[:, :, None].expand(-1, 1, _BLOCK))[:, 0], rest_B1)
        tokens_B1 = within_B1.add(block_B1, alpha=_BLOCK).clamp(max=vocabulary - 1)
    return tokens_B1.squeeze(1), logprobs_BV.gather(1, tokens_B1).squeeze(1)


def _locate(weights: Tensor, fractions_B1: Tensor) -> tuple[Tensor, Tensor]:
    """Samples each row of `weights` by inverse CDF, at the given fraction of its total.

    Returns the index of the entry, and how far into that entry the point lies, from 0 to 1.
    """
    # fp64, since near 1 an fp32 sum no longer grows by the probability of a rare token.
    edges = F.pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    points_B1 = fractions_B1 * edges[:, -1:]
    entries_B1 = (torch.searchsorted(edges, points_B1, right=True) - 1).clamp(0, weights.shape[1] - 1)
    low_B1, high_B1 = edges.gather(1, entries_B1), edges.gather(1, entries_B1 + 1)
    return entries_B1, (points_B1 - low_B1) / (high_B1 - low_B1)
