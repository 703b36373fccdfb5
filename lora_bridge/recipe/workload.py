"""What a task asks of the engine in its largest step, which is all that the memory estimate needs to know of it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Each row of a step gives `group_size` samples, which share a prompt and each have an answer that is supervised.

    The lengths are the longest that the recipe allows. The defaults are those of a program that runs no steps.
    """

    prompt_tokens: int = 0
    answer_tokens: int = 0
    group_size: int = 1
    # Whether a group stays in one micro-batch, however small that is set.
    keeps_groups_whole: bool = False
    # Where the steps sample, or None if they do not.
    rollout_backend: str | None = None
    # The copies of the adapter that the task keeps beside the one in training.
    num_frozen_adapters: int = 0
    # A model or an adapter that every rank also loads, such as a teacher.
    other_model: str | None = None
