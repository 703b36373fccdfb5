"""Samples groups of episodes, and grades each as soon as it ends, while the others are still being sampled."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from lora_bridge.data.prompts import Prompt
from lora_bridge.distributed import World
from lora_bridge.rewards import Answer, Reward, Score
from lora_bridge.rewards.answer import BatchEntry
from lora_bridge.rewards.reward import combine
from lora_bridge.rollouts.episodes import Player, Rules, Transcript
from lora_bridge.sampling.protocol import Completion, NextTurn, Request, SampleFunction
from lora_bridge.workers.background import in_background

# The name of the environment's part of a reward, whose weight is 1.
ENVIRONMENT = "environment"


@dataclass(frozen=True)
class Graded:
    """An episode, the text that the reward saw, and its score. `reward` is None if grading failed."""

    transcript: Transcript
    answer: Answer
    score: Score

    @property
    def reward(self) -> float | None:
        return None if self.score.error else self.score.total


@dataclass(frozen=True)
class Grader:
    """Plays episodes by the `rules`, and scores them. TRL's functions are told of `steps_done` and `num_steps`."""

    rules: Rules
    reward: Reward
    steps_done: int = 0
    num_steps: int = 0

    @property
    def weights(self) -> Mapping[str, float]:
        """The weight of each part of the reward, the environment's first."""
        return ({ENVIRONMENT: 1.0} if self.rules.environment else {}) | self.reward.weights

    def roll_out(
        self, prompts: Sequence[Prompt], seeds: Sequence[Sequence[int]], sample: SampleFunction, world: World
    ) -> list[list[Graded]]:
        """Returns one episode for each of a prompt's seeds.

        The rank that samples a group also plays and grades it, so all ranks agree even if the reward is random.
        """
        groups = [_Group(self, prompt, len(own)) for prompt, own in zip(prompts, seeds, strict=True)]
        requests = [
            Request(prompt.token_ids, own, on_turn=group.on_turn)
            for prompt, own, group in zip(prompts, seeds, groups, strict=True)
        ]
        try:
            sample(requests, self.rules.decoding)
            # One rank's grading may take far longer than another's, or fail.
            mine = world.on_each(lambda: {index: group.result() for index, group in enumerate(groups) if group.is_here})
        finally:
            in_background(self._clean_up(groups)).result()
        graded = {index: group for theirs in world.gather(mine) for index, group in theirs.items()}
        return [graded[index] for index in range(len(groups))]

    async def _clean_up(self, groups: list["_Group"]) -> None:
        for group in groups:
            group.cancel()
        if self.rules.environment is not None:
            await self.rules.environment.end_rollout()


class _Group:
    """The episodes of one prompt. The sampler calls `on_turn`, and the rest runs on the background loop."""

    def __init__(self, grader: Grader, prompt: Prompt, size: int) -> None:
        self._grader = grader
        self._prompt = prompt
        self._players = [Player(grader.rules, prompt) for _ in range(size)]
        self._turns: list[Future[NextTurn | None]] = []
        self._answers: list[asyncio.Future[Answer]] = []
        self._grading: asyncio.Task[list[Graded]] | None = None

    @property
    def is_here(self) -> bool:
        """Whether this process has sampled the group."""
        return bool(self._turns)

    def on_turn(self, index: int, turn: Completion) -> Future[NextTurn | None] | None:
        reply = in_background(self._take_turn(index, turn))
        self._turns.append(reply)
        return reply if self._grader.rules.max_turns > 1 else None

    def result(self) -> list[Graded]:
        async def graded() -> list[Graded]:
            assert self._grading is not None
            return await self._grading

        for turn in self._turns:
            turn.result()
        return in_background(graded()).result()

    def cancel(self) -> None:
        for unfinished in filter(None, (*self._turns, self._grading)):
            unfinished.cancel()

    async def _take_turn(self, index: int, turn: Completion) -> NextTurn | None:
        if self._grading is None:
            self._answers = [asyncio.get_running_loop().create_future() for _ in self._players]
            self._grading = asyncio.create_task(self._grade())
        player = self._players[index]
        next_turn = await player.take_turn(turn)
        if next_turn is None and not self._answers[index].cancelled():
            takes_batches = any(needs["batches"] for needs in self._grader.reward.needs.values())
            entry = self._batch_entry(player.transcript) if takes_batches else None
            self._answers[index].set_result(replace(player.answer, batch_entry=entry))
        return next_turn

    async def _grade(self) -> list[Graded]:
        async def ask_environment(player: Player, answer: asyncio.Future[Answer]) -> None:
            await answer
            await player.ask_reward()

        asking = asyncio.gather(*map(ask_environment, self._players, self._answers))
        outcomes, _ = await asyncio.gather(self._grader.reward.outcomes(self._answers), asking)
        graded = []
        for player, parts in zip(self._players, outcomes, strict=True):
            outcome = player.transcript.outcome
            score = combine(parts if outcome is None else {ENVIRONMENT: outcome} | parts, self._grader.weights)
            graded.append(Graded(player.transcript, player.answer, score))
        return graded

    def _batch_entry(self, transcript: Transcript) -> BatchEntry:
        prompt = self._prompt
        is_text = prompt.is_text and self._grader.rules.max_turns == 1
        return BatchEntry(
            prompt=prompt.messages[-1]["content"] if is_text else prompt.messages,
            completion=transcript.messages[0]["content"] if is_text else transcript.messages,
            token_ids=transcript.sample.token_ids[len(prompt.token_ids) :].tolist(),
            columns=prompt.columns,
            step=self._grader.steps_done,
            num_steps=self._grader.num_steps,
        )
