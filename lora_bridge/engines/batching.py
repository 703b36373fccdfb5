"""Splitting a call's samples into micro-batches for data-parallel ranks, and gathering their results again."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lora_bridge.data.sample import Sample
from lora_bridge.distributed import World
from lora_bridge.engines.protocol import Loss, LossItem, LossResult, Metrics, TokenScores, call_loss, samples_of


def split_micro_batches(items: Sequence[LossItem], size: int, rank: int, num_ranks: int) -> list[list[int]]:
    """Returns this rank's micro-batches, as indices into `items`.

    A micro-batch has at most `size` samples, except that a group is never split. Neighbours stay together, and ranks
    get about equal numbers of tokens. Every rank gets the same number of micro-batches, since ranks meet in
    collectives during each; the last may be empty.
    """
    groups = [samples_of(item) for item in items]
    size = min(size, -(-sum(map(len, groups)) // num_ranks))
    batches: list[list[int]] = []
    room = 0
    for index, group in enumerate(groups):
        if len(group) > room:
            batches.append([])
            room = size
        batches[-1].append(index)
        room -= len(group)
    batches.sort(key=lambda batch: -sum(len(sample) for index in batch for sample in groups[index]))
    batches += [[] for _ in range(-len(batches) % num_ranks)]
    # Go back and forth over the ranks, so that no rank always takes the longest of a round.
    rounds = [batches[start : start + num_ranks] for start in range(0, len(batches), num_ranks)]
    return [batches[-1 - rank if turn % 2 else rank] for turn, batches in enumerate(rounds)]


class Batch:
    """The items of one engine call, with a buffer for the results that its micro-batches produce.

    `loss` is None for a forward pass alone. A micro-batch is a list of indices into `items`.
    """

    def __init__(self, items: Sequence[LossItem], loss: Loss | None, device: torch.device) -> None:
        self.items = items
        self.loss = loss
        self._counts = [[sample.num_supervised for sample in samples_of(item)] for item in items]
        ends = accumulate(map(sum, self._counts), initial=0)
        self._spans = [slice(start, end) for start, end in pairwise(ends)]
        self._scores = torch.zeros(2, self._spans[-1].stop, device=device)  # log-probabilities, entropies
        self._terms: dict[int, tuple[Tensor, Metrics]] = {}

    def samples(self, micro_batch: Sequence[int]) -> list[Sample]:
        return [sample for index in micro_batch for sample in samples_of(self.items[index])]

    def micro_batch_loss(
        self, micro_batch: Sequence[int], logprobs: Tensor, entropy: Tensor, *, record: bool = True
    ) -> Tensor:
        """Returns the sum of a micro-batch's loss terms and, with `record`, stores its results for `gather`.

        Of the ranks that compute a micro-batch, exactly one must record it. With no samples or no loss the sum is zero,
        but still has an autograd path through the model.
        """
        total = logprobs[:0].sum()
        if not micro_batch:
            return total
        sizes = [sum(self._counts[index]) for index in micro_batch]
        if record:
            scores = torch.stack([logprobs.detach(), entropy])
            for index, part in zip(micro_batch, scores.split(sizes, dim=1), strict=True):
                self._scores[:, self._spans[index]] = part
        if self.loss is None:
            return total
        for index, part in zip(micro_batch, logprobs.split(sizes), strict=True):
            term, metrics = call_loss(self.loss, index, self.items[index], part.split(self._counts[index]))
            total = total + term
            if record:
                detached = {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items()}
                self._terms[index] = (term.detach(), detached)
        return total

    def gather(self, world: World) -> LossResult:
        """Returns what all the ranks recorded. Sums run in the order of the items, whichever rank had which."""
        world.sum_(self._scores)
        counts = [count for item_counts in self._counts for count in item_counts]
        scores = [TokenScores(*part) for part in self._scores.cpu().split(counts, dim=1)]
        if self.loss is None:
            return LossResult(0.0, {}, scores)
        mine = [
            (index, float(term), {name: float(value) for name, value in metrics.items()})
            for index, (term, metrics) in self._terms.items()
        ]
        loss = 0.0
        totals: defaultdict[str, float] = defaultdict(float)
        for _, term, metrics in sorted(record for theirs in world.gather(mine) for record in theirs):
            loss += term
            for name, value in metrics.items():
                totals[name] += value
        return LossResult(loss, dict(totals), scores)
