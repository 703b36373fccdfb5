"""The progress line of a long rollout."""

import math

from lora_bridge.progress import WorkProgress
from lora_bridge.sampling.sequence import Sequence


class RolloutProgress:
    """Reports a rollout's progress. The time left supposes that answers keep ending at the rate seen so far."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._sequences = sequences
        self._lines = WorkProgress("Sampling", len(sequences), "answers")
        self._streams = [(on_tokens, each) for each in sequences if (on_tokens := each.request.on_tokens)]

    def update(self) -> None:
        if between_steps := self._sequences[0].decoding.between_steps:
            between_steps()
        for on_tokens, sequence in self._streams:
            on_tokens(sequence.token_ids)
        if self._streams or not self._lines.is_due:  # A line of progress would break into the streamed text.
            return
        num_finished = sum(sequence.is_finished for sequence in self._sequences)
        tokens = sum(len(sequence.token_ids) for sequence in self._sequences)
        usual = tokens / num_finished if num_finished else math.inf
        left = sum(min(sequence.num_left, usual) for sequence in self._sequences if not sequence.is_finished)
        self._lines.update(num_finished, tokens, tokens / (tokens + left))
