"""Has a vLLM or SGLang server score given tokens with its base model, as the teacher of a distillation."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lora_bridge.console import log
from lora_bridge.data.sample import Sample
from lora_bridge.errors import UserError
from lora_bridge.progress import WorkProgress
from lora_bridge.recipe.schema import RolloutSection
from lora_bridge.rollouts.cancellation import Cancellation
from lora_bridge.rollouts.connection import MODELS_ROUTE, Connection, KeyRefusedError, RefusedError
from lora_bridge.rollouts.server_apis import ServerApi
from lora_bridge.rollouts.waiting import as_finished

_DETOKENIZE_ROUTE = "/detokenize"
# Beyond the tokens to score: vLLM samples one more, and SGLang keeps a few of its context free.
_SPARE_TOKENS = 8
# Rounding can lift the log-probability of a certain token just above 0.
_LARGEST_LOGPROB = 1e-3


class ScoringServer:
    """One server, which gets at most `rollout.batch_size` requests at once. Call `check` before `score`."""

    _model: str

    def __init__(self, api: ServerApi, url: str, rollout: RolloutSection) -> None:
        self._api = api
        self._concurrency = rollout.batch_size
        self._connection = Connection(
            url,
            api.key_variable,
            timeout=rollout.timeout,
            retries=rollout.retries,
            role="teacher",
            url_key="distill.teacher",
        )
        self._name = f"The teacher server at {self._connection.url}"

    def check(self, tokenizer: PreTrainedTokenizerBase, longest: int, cancellation: Cancellation) -> None:
        """Checks that the server has room for `longest` tokens, reads ids as `tokenizer` does, and gives scores."""
        reply = self._connection.request_json(MODELS_ROUTE, None, cancellation)
        try:
            base = reply["data"][0]  # Both servers list the base model before any adapters.
            self._model = base["id"]
        except (LookupError, TypeError):
            raise self._bad_reply("a list of models", reply) from None
        needed = longest + _SPARE_TOKENS
        if isinstance(length := base.get("max_model_len"), int) and length < needed:
            raise UserError(
                f"{self._name} has a context of {length} tokens, and the longest prompt with its answer needs "
                f"{needed}. Start it with {self._api.context_option} {needed}, or lower rollout.max_new_tokens or "
                "data.max_length."
            )
        self._check_tokens(tokenizer, cancellation)
        self._score_one(Sample(np.arange(2), np.array([False, True])), cancellation)
        log(f"The teacher is {self._model}, at {self._connection.url}")

    def score(self, samples: Sequence[Sample], cancellation: Cancellation) -> list[NDArray[np.float32]]:
        """Returns the log-probabilities of each sample's supervised tokens."""

        def numbered(index: int) -> tuple[int, NDArray[np.float32]]:
            return index, self._score_one(samples[index], cancellation)

        progress = WorkProgress("Teacher", len(samples), "answers")
        scores = {}
        num_tokens = 0
        calls = [partial(numbered, index) for index in range(len(samples))]
        for index, logprobs in as_finished([calls], self._concurrency):
            scores[index] = logprobs
            num_tokens += len(samples[index])
            progress.update(len(scores), num_tokens)
        return [scores[index] for index in range(len(samples))]

    def _check_tokens(self, tokenizer: PreTrainedTokenizerBase, cancellation: Cancellation) -> None:
        """Has the server decode the student's whole vocabulary. White space is left out, as decoders tidy it."""
        token_ids = sorted(tokenizer.get_vocab().values())
        body = {"model": self._model, "tokens": token_ids, "skip_special_tokens": False}
        try:
            reply = self._connection.request_json(_DETOKENIZE_ROUTE, body, cancellation)
        except KeyRefusedError:
            raise
        except RefusedError as error:  # A server may run without its tokenizer, or behind a proxy that hides the route.
            log(f"warning: The teacher's tokenizer cannot be checked, and must be the student's. {error}")
            return
        theirs = reply.get(self._api.detokenized_field) if isinstance(reply, dict) else None
        if not isinstance(theirs, str):
            raise self._bad_reply("the text of the student's tokens", reply)
        if "".join(theirs.split()) != "".join(str(tokenizer.decode(token_ids)).split()):
            raise UserError(
                f"{self._name} runs {self._model}, which has another tokenizer: it reads the student's token ids as "
                "other text. The teacher scores the student's own tokens, so choose one with the same tokenizer."
            )

    def _score_one(self, sample: Sample, cancellation: Cancellation) -> NDArray[np.float32]:
        token_ids = sample.token_ids.tolist()
        start = int(sample.supervised.argmax())
        body = self._api.scoring_body(self._model, token_ids, start)
        reply = self._connection.request_json(self._api.generate_route, body, cancellation)
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            logprobs = np.array(self._api.parse_scores(reply, token_ids, start), np.float32)
            is_whole = logprobs.shape == (len(token_ids) - start,)
            if is_whole and np.isfinite(logprobs).all() and logprobs.max() <= _LARGEST_LOGPROB:
                return logprobs[sample.supervised[start:]]
        raise self._bad_reply("a log-probability for each token that it was given", reply)

    def _bad_reply(self, expected: str, reply: Any) -> UserError:
        return UserError(
            f"{self._name} did not return {expected}. Check its log, and that it is a recent {self._api.name} "
            f"(distill.teacher_backend). It said: {self._connection.excerpt(str(reply))}"
        )
