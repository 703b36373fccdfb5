"""Dealing a step's samples to data-parallel ranks, and bringing their scores together again."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from lora_bridge.data.sample import Sample
from lora_bridge.distributed import collective_device
from lora_bridge.engines.protocol import SampleLoss, TokenScores


def split_micro_batches(samples: Sequence[Sample], size: int, rank: int, num_ranks: int) -> list[list[int]]:
    """This rank's micro-batches, as indices. Neighbours stay together, and ranks get about equal numbers of tokens.

    Every rank gets the same number, since ranks meet in collectives during each; the last may be empty.
    """
    size = min(size, -(-len(samples) // num_ranks))
    batches = [list(range(start, min(start + size, len(samples)))) for start in range(0, len(samples), size)]
    batches.sort(key=lambda batch: -sum(len(samples[index]) for index in batch))
    batches += [[] for _ in range(-len(batches) % num_ranks)]
    # Back and forth over the ranks, so that no rank always takes the longest of a round.
    rounds = [batches[start : start + num_ranks] for start in range(0, len(batches), num_ranks)]
    return [batches[-1 - rank if turn % 2 else rank] for turn, batches in enumerate(rounds)]


class ScoreBuffer:
    """The scores of a step's supervised tokens. Exactly one rank records each sample."""

    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        self.counts = [sample.num_supervised for sample in samples]
        self.starts = [0, *accumulate(self.counts)]
        self.values = torch.zeros(2, self.starts[-1], device=device)  # log-probabilities, entropies

    def record(self, batch: Sequence[int], logprobs: Tensor, entropy: Tensor) -> None:
        if not batch:
            return
        scores = torch.stack([logprobs.detach(), entropy])
        for index, part in zip(batch, scores.split(self._counts(batch), dim=1), strict=True):
            self.values[:, self.starts[index] : self.starts[index + 1]] = part

    def loss(self, batch: Sequence[int], logprobs: Tensor, sample_loss: SampleLoss) -> Tensor:
        """The micro-batch's loss. With no samples it is zero, but still leads back through the model."""
        parts = zip(batch, logprobs.split(self._counts(batch)), strict=True) if batch else ()
        return sum((sample_loss(index, part) for index, part in parts), start=logprobs[:0].sum())

    def finish(self, *, across_ranks: bool) -> list[TokenScores]:
        values = self.values
        if across_ranks:
            values = values.to(collective_device())
            dist.all_reduce(values)
        return [TokenScores(*part) for part in values.cpu().split(self.counts, dim=1)]

    def _counts(self, batch: Sequence[int]) -> list[int]:
        return [self.counts[index] for index in batch]
