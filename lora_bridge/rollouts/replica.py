"""Talks to one of the servers that a run samples on: checks it, loads adapters into it and samples from them."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lora_bridge.console import log
from lora_bridge.errors import UserError
from lora_bridge.rollouts.cancellation import Cancellation
from lora_bridge.rollouts.connection import MODELS_ROUTE, Connection, KeyRefusedError, RefusedError, UnreachableError
from lora_bridge.rollouts.server_apis import ServerApi
from lora_bridge.sampling.protocol import Completion, Decoding


class Replica:
    """One vLLM or SGLang server. Any number of threads may call it.

    An adapter is given as its folder, whose name is also its name on the server. `serve_command` starts a server that
    suits the run, and is quoted when this one does not.
    """

    def __init__(self, api: ServerApi, connection: Connection, *, vocabulary_size: int, serve_command: str) -> None:
        self.url = connection.url
        self._api = api
        self._connection = connection
        self._vocabulary_size = vocabulary_size
        self._serve_advice = f"This command starts a server for this run:\n{serve_command}"
        self._num_reloads = 0
        self._reload_lock = threading.Lock()

    def check(self, longest_prompt: int, decoding: Decoding, cancellation: Cancellation) -> None:
        """Checks that the server answers, has room for every completion, and gives the right log-probabilities."""
        try:
            models = self._models(cancellation)
        except UnreachableError as error:
            raise UserError(f"{error}\n{self._serve_advice}") from None
        if self._api.admin_key_variable:
            self._check_admin_key(cancellation)
        base = models[0]  # Both servers list the base model before the adapters.
        needed = longest_prompt + decoding.most_tokens
        limit = "rollout.max_episode_tokens" if decoding.max_episode_tokens else "rollout.max_new_tokens"
        if isinstance(length := base.get("max_model_len"), int) and length < needed:
            raise UserError(
                f"The rollout server at {self.url} has a context of {length} tokens. The longest prompt, of "
                f"{longest_prompt}, and {limit}={decoding.most_tokens} need {needed}. Start it with "
                f"{self._api.context_option} {needed}, or lower {limit} or data.max_length."
            )
        if self._api.logprobs_option and decoding.temperature != 1 and self._has_raw_logprobs(base["id"], cancellation):
            log(
                f"warning: The rollout server at {self.url} leaves rollout.temperature={decoding.temperature:g} out of "
                f"its log-probabilities, which skews the importance weights. Start it with {self._api.logprobs_option}."
            )

    def load(self, adapter: Path, cancellation: Cancellation) -> None:
        body = {"lora_name": adapter.name, "lora_path": str(adapter)}
        try:
            # vLLM answers an adapter that it can never load, such as one of too high a rank, with 500.
            self._connection.request(self._api.load_route, body, cancellation, as_admin=True, final_statuses=(500,))
        except RefusedError as error:
            # A retry is refused if the first try got through and only its reply was lost.
            if not self._is_loaded(adapter, cancellation):
                raise UserError(
                    f"{error}\nThe server must take adapters of this rank while it runs, and be able to read "
                    f"{adapter.parent} (rollout.adapter_dir). {self._serve_advice}"
                ) from None

    def unload(self, adapter: Path, cancellation: Cancellation, *, best_effort: bool) -> None:
        """Unloads the adapter, or warns that it could not. Unless `best_effort`, a server that is gone is an error."""
        body = {"lora_name": adapter.name}
        try:
            self._connection.request(self._api.unload_route, body, cancellation, as_admin=True, best_effort=best_effort)
        except RefusedError as error:
            if self._may_be_loaded(adapter, cancellation):  # A restarted server no longer knows it, and refuses too.
                self._warn_of_unload(adapter, error)
        except UnreachableError as error:
            if not best_effort:
                raise
            self._warn_of_unload(adapter, error)

    def generate(
        self, adapter: Path, prompt: list[int], seed: int, decoding: Decoding, cancellation: Cancellation
    ) -> Completion:
        """Samples one completion. If the server has forgotten the adapter, as after a restart, loads it again, once."""
        body = self._api.request_body(adapter.name, prompt, seed, decoding)
        num_reloads = self._num_reloads
        try:
            return self._generate(body, decoding, cancellation)
        except RefusedError:
            if not self._reload_if_forgotten(adapter, num_reloads, cancellation):
                raise
        try:
            return self._generate(body, decoding, cancellation)
        except RefusedError as error:
            if self._may_be_loaded(adapter, cancellation):
                raise
            raise UserError(
                f"{error}\n{self._describe_forgotten(adapter)} Check that it does not restart or evict adapters, and "
                "that rollout.url lists the servers themselves and not a load balancer."
            ) from None

    def _check_admin_key(self, cancellation: Cancellation) -> None:
        """Unloads an adapter that the server does not have. It refuses a wrong key before it looks for the adapter."""
        try:
            self._connection.request(self._api.unload_route, {"lora_name": "lora-bridge"}, cancellation, as_admin=True)
        except KeyRefusedError:
            raise
        except RefusedError:
            pass

    def _reload_if_forgotten(self, adapter: Path, num_reloads: int, cancellation: Cancellation) -> bool:
        """Returns whether a refused request is worth sending again. `num_reloads` is the count from before it."""
        with self._reload_lock:
            if self._num_reloads > num_reloads:  # Another thread was refused too, and has loaded it.
                return True
            if self._may_be_loaded(adapter, cancellation):
                return False
            log(f"warning: {self._describe_forgotten(adapter)} Loading it again.")
            self.load(adapter, cancellation)
            self._num_reloads += 1
            return True

    def _describe_forgotten(self, adapter: Path) -> str:
        return f"The rollout server at {self.url} no longer has the adapter {adapter.name}."

    def _warn_of_unload(self, adapter: Path, error: UserError) -> None:
        log(
            f"warning: The adapter {adapter.name} could not be unloaded, and may still take up the server's memory. "
            f"Unload it through {self._api.unload_route}, or restart the server. {error}"
        )

    def _models(self, cancellation: Cancellation, *, best_effort: bool = False) -> list[dict[str, Any]]:
        """Returns the server's list of models, which has the base model and each loaded adapter."""
        reply = self._connection.request_json(MODELS_ROUTE, None, cancellation, best_effort=best_effort)
        with suppress(LookupError, TypeError):
            if reply["data"] and all(model["id"] for model in reply["data"]):
                return reply["data"]
        text = self._connection.excerpt(str(reply))
        raise UserError(f"{self.url}{MODELS_ROUTE} lists no model. Check rollout.url. It said: {text}")

    def _is_loaded(self, adapter: Path, cancellation: Cancellation, *, best_effort: bool = False) -> bool:
        return any(model["id"] == adapter.name for model in self._models(cancellation, best_effort=best_effort))

    def _may_be_loaded(self, adapter: Path, cancellation: Cancellation) -> bool:
        """Returns False only if the server answers, and does not list the adapter."""
        with suppress(UserError):
            return self._is_loaded(adapter, cancellation, best_effort=True)
        return True

    def _has_raw_logprobs(self, model: str, cancellation: Cancellation) -> bool:
        """Has vLLM sample with one token allowed. Its log-probability is 0, unless it ignores the sampling settings."""
        decoding = Decoding(max_new_tokens=1, stop_token_ids=frozenset())
        body = self._api.request_body(model, [0], 0, decoding) | {"allowed_token_ids": [0]}
        return bool(self._request_completion(body, decoding, cancellation).logprobs[0] < 0)

    def _generate(self, body: dict[str, Any], decoding: Decoding, cancellation: Cancellation) -> Completion:
        """Returns a completion that ended for one of our two reasons: a stop token, or the limit that we set."""
        completion = self._request_completion(body, decoding, cancellation)
        length = len(completion.token_ids)
        if completion.truncated and length < decoding.max_new_tokens:
            raise UserError(
                f"The rollout server at {self.url} cut a completion off after {length} tokens, short of "
                f"rollout.max_new_tokens={decoding.max_new_tokens}. Start it with a larger {self._api.context_option} "
                "and no limit of its own on new tokens, or lower rollout.max_new_tokens."
            )
        if not completion.truncated and (last := int(completion.token_ids[-1])) not in decoding.stop_token_ids:
            raise UserError(
                f"The rollout server at {self.url} stopped a completion at token {last}, which is not a "
                f"stop token ({sorted(decoding.stop_token_ids)}). It must return the stop token, or the model cannot "
                "learn to stop. Check that it serves this model, with no stop strings or stop tokens of its own."
            )
        return completion

    def _request_completion(self, body: dict[str, Any], decoding: Decoding, cancellation: Cancellation) -> Completion:
        reply = self._connection.request_json(self._api.generate_route, body, cancellation)
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            tokens, logprobs, reason = self._api.parse_reply(reply)
            completion = Completion(np.array(tokens, np.int64), np.array(logprobs, np.float32), reason == "length")
            if reason in ("stop", "length") and self._is_valid(completion, decoding):
                return completion
        raise UserError(
            f"The rollout server at {self.url} did not return a finished completion with this model's token ids "
            f"and their log-probabilities. Check its log, and that it is a recent {self._api.name}. "
            f"It said: {self._connection.excerpt(str(reply))}"
        )

    def _is_valid(self, completion: Completion, decoding: Decoding) -> bool:
        """Tells whether a reply's length is possible, its tokens in the vocabulary and its log-probabilities finite."""
        tokens = completion.token_ids
        logprobs = completion.logprobs
        return bool(
            tokens.shape == logprobs.shape == (len(tokens),)
            and 0 < len(tokens) <= decoding.max_new_tokens
            and 0 <= tokens.min() <= tokens.max() < self._vocabulary_size
            and np.isfinite(logprobs).all()
        )
