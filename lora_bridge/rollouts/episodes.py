"""Plays episodes: after each of the model's turns it runs the tools or the environment, and says what to append."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lora_bridge.data.prompts import Prompt
from lora_bridge.data.sample import Sample
from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.reward import Outcome
from lora_bridge.rollouts.chat_format import ChatFormat
from lora_bridge.rollouts.environment import Environment
from lora_bridge.rollouts.tool_calls import ToolCall
from lora_bridge.rollouts.tools import Toolbox
from lora_bridge.sampling.protocol import Completion, Decoding, NextTurn
from lora_bridge.workers.process import WorkerError

# No token is this long, so a longer reply cannot fit, and is not tokenised.
_MAX_TOKEN_CHARACTERS = 256


@dataclass(frozen=True)
class Rules:
    """What all of a run's episodes have in common. `chat` is None if they have one turn."""

    tokenizer: PreTrainedTokenizerBase
    decoding: Decoding
    max_turns: int = 1
    chat: ChatFormat | None = None
    toolbox: Toolbox | None = None
    environment: Environment | None = None

    def text(self, token_ids: NDArray[np.integer], *, with_special: bool = True) -> str:
        return self.tokenizer.decode(
            token_ids.tolist(), skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )


@dataclass(eq=False)
class Transcript:
    """One episode. In `sample` exactly the sampled tokens are supervised, and `logprobs` has the sampler's for those.

    `messages` are those after the prompt. `truncated` says that a limit on tokens ended the episode, and
    `out_of_turns` that the limit on turns did. `outcome` is the environment's reward, or its error.
    """

    sample: Sample
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    messages: list[dict[str, Any]] = field(default_factory=list)
    truncated: bool = False
    out_of_turns: bool = False
    num_turns: int = 0
    num_tool_calls: int = 0
    num_tool_failures: int = 0
    outcome: Outcome | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.sample)

    @property
    def num_tokens(self) -> int:
        """The number of tokens after the prompt, sampled or not."""
        return len(self.sample) - self.prompt_length

    def append(self, token_ids: NDArray[np.integer], *, sampled: bool, routes: NDArray[np.int16] | None = None) -> None:
        supervised = np.concatenate([self.sample.supervised, np.full(len(token_ids), sampled)])
        self.sample = Sample(np.concatenate([self.sample.token_ids, token_ids]), supervised, routes)


class Player:
    """Plays one episode, on the background loop. Once it has ended, `answer` is what the rewards grade."""

    answer: Answer

    def __init__(self, rules: Rules, prompt: Prompt) -> None:
        self._rules = rules
        self._prompt = prompt
        self._instance = rules.environment.new_instance(prompt.fields) if rules.environment else None
        self.transcript = Transcript(Sample(prompt.token_ids, np.zeros(len(prompt.token_ids), np.bool_)))

    async def take_turn(self, turn: Completion) -> NextTurn | None:
        """Records the model's turn. Returns what comes before its next one, or None if the episode has ended."""
        transcript = self.transcript
        before = self._rules.text(transcript.sample.token_ids[len(self._prompt.token_ids) :])
        text = self._rules.text(turn.answer_ids)
        question = self._rules.text(self._prompt.token_ids)
        self.answer = Answer(question, before + text, self._prompt.label, self._prompt.fields, last_turn=len(before))
        transcript.append(turn.token_ids, sampled=True, routes=turn.routes)
        transcript.logprobs = np.concatenate([transcript.logprobs, turn.logprobs])
        transcript.truncated = turn.truncated
        transcript.num_turns += 1
        transcript.messages.append(
            {"role": "assistant", "content": self._rules.text(turn.token_ids, with_special=False)}
        )

        is_whole = not turn.truncated and bool(np.isfinite(turn.logprobs).all())
        calls = self._rules.chat.read_calls(text) if self._rules.chat and is_whole else []
        if calls:
            transcript.messages[-1]["tool_calls"] = [call.as_message_part() for call in calls]
            if self._has_turns_left():
                return await self._run_tools(calls)
        message = await self._step_environment()
        if message is None or not is_whole or not self._has_turns_left():
            return None
        transcript.messages.append({"role": "user", "content": message})
        assert self._rules.chat is not None
        fits = self._may_fit([message])
        return self._next_turn(self._rules.chat.user_tokens(message, self._prompt.variables) if fits else None)

    async def ask_reward(self) -> None:
        """Asks the environment, if there is one and it has not failed, for the ended episode's reward."""
        if self._instance is not None and self.transcript.outcome is None:
            try:
                self.transcript.outcome = await self._instance.reward()
            except WorkerError as error:
                self.transcript.outcome = str(error)

    async def _step_environment(self) -> str | None:
        if self._instance is None:
            return None
        try:
            return await self._instance.step(self.answer.response)
        except WorkerError as error:
            self.transcript.outcome = str(error)
            return None

    async def _run_tools(self, calls: list[ToolCall]) -> NextTurn | None:
        assert self._rules.toolbox is not None
        assert self._rules.chat is not None
        results = await asyncio.gather(*map(self._rules.toolbox.call, calls))
        names = [call.name for call in calls]
        texts = [result.text for result in results]
        self.transcript.num_tool_calls += len(calls)
        self.transcript.num_tool_failures += sum(result.has_failed for result in results)
        self.transcript.messages += [
            {"role": "tool", "name": name, "content": text} for name, text in zip(names, texts, strict=True)
        ]
        fits = self._may_fit(texts)
        return self._next_turn(self._rules.chat.tool_tokens(names, texts, self._prompt.variables) if fits else None)

    def _has_turns_left(self) -> bool:
        self.transcript.out_of_turns = self.transcript.num_turns >= self._rules.max_turns
        return not self.transcript.out_of_turns

    def _may_fit(self, texts: list[str]) -> bool:
        return sum(map(len, texts)) < _MAX_TOKEN_CHARACTERS * self._num_tokens_left()

    def _num_tokens_left(self) -> int:
        return self._rules.decoding.most_tokens - self.transcript.num_tokens

    def _next_turn(self, token_ids: NDArray[np.int64] | None) -> NextTurn | None:
        """Appends a reply's tokens, or ends the episode if they leave the model no room."""
        if token_ids is None or len(token_ids) >= self._num_tokens_left():
            self.transcript.truncated = True
            return None
        self.transcript.append(token_ids, sampled=False)
        return NextTurn(token_ids, min(self._rules.decoding.max_new_tokens, self._num_tokens_left()))
