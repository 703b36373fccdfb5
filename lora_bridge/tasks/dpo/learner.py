"""DPO's loss, one update on it, and its metrics, on any engine."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.data.pairs import Pair
from lora_bridge.engines.base import Engine
from lora_bridge.engines.protocol import TokenScores


class PairScore(NamedTuple):
    """One pair's metrics. An answer's reward is beta times the log of its probability over the reference's."""

    loss: float
    accuracy: float
    margin: float
    reward_chosen: float
    reward_rejected: float
    logprob_chosen: float
    logprob_rejected: float


def learn(engine: Engine, pairs: Sequence[Pair], reference: str | None, beta: float, lr: float) -> dict[str, float]:
    """Makes one update of the default adapter on the mean loss of `pairs`, and returns the metrics from before it."""
    references = engine.forward(pairs, adapter=reference)

    def loss(index: int, logprobs: list[Tensor]) -> Tensor:
        chosen, rejected = _rewards(logprobs, references[2 * index : 2 * index + 2], beta)
        return -F.logsigmoid(chosen - rejected) / len(pairs)

    scores = engine.forward_backward(pairs, loss).scores
    return mean_scores(pair_scores(scores, references, beta)) | {"grad_norm": engine.optim_step(lr)}


def pair_scores(scores: Sequence[TokenScores], references: Sequence[TokenScores], beta: float) -> list[PairScore]:
    """Measures each pair. Both lists have a chosen answer's scores, then the rejected one's, and so on."""
    results = []
    for start in range(0, len(scores), 2):
        logprobs = [score.logprobs.double() for score in scores[start : start + 2]]
        chosen, rejected = _rewards(logprobs, references[start : start + 2], beta)
        margin = chosen - rejected
        values = (-F.logsigmoid(margin), margin > 0, margin, chosen, rejected, *map(torch.sum, logprobs))
        results.append(PairScore(*map(float, values)))
    return results


def mean_scores(scores: Sequence[PairScore]) -> dict[str, float]:
    return dict(zip(PairScore._fields, map(fmean, zip(*scores, strict=True)), strict=True))


def _rewards(logprobs: Sequence[Tensor], references: Sequence[TokenScores], beta: float) -> list[Tensor]:
    # Subtracting before the sum keeps a small difference between two long answers from being rounded away.
    sides = zip(logprobs, references, strict=True)
    return [beta * (own - reference.logprobs.to(own.device)).sum() for own, reference in sides]
