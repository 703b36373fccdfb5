"""Samples on a running vLLM or SGLang server, which reads each new adapter from a folder. Only rank 0 talks to it."""

import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

import numpy as np

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.console import log
from lora_bridge.distributed import World
from lora_bridge.errors import UserError
from lora_bridge.progress import WorkProgress
from lora_bridge.rollouts.connection import Connection, RefusedError
from lora_bridge.rollouts.server_apis import ServerApi
from lora_bridge.sampling.protocol import Completion, Decoding, Request

_Result = TypeVar("_Result")
_HEARTBEAT_SECONDS = 30
_ADAPTER_NAME = re.compile("lora-bridge-[0-9a-f]{16}")


class ServerSampler:
    """Keeps the trainer's latest adapter loaded on a server, and samples from it there.

    `export` writes an adapter into `folder` in the server's format. The server must see that folder under the same
    path, and other runs may share it. `name_file` belongs to this run alone. It holds the name of the loaded adapter,
    so that a restart can remove what a killed process left.

    Every rank of `world`, by default the whole run, must make the same calls.
    """

    def __init__(
        self,
        api: ServerApi,
        connection: Connection,
        export: Callable[[AdapterWeights, Path], object],
        folder: Path,
        name_file: Path,
        *,
        vocabulary_size: int,
        concurrency: int,
        world: World | None = None,
    ) -> None:
        self._api = api
        self._connection = connection
        self._export = export
        self._folder = folder.absolute()
        self._name_file = name_file
        self._vocabulary_size = vocabulary_size
        self._concurrency = concurrency
        self._world = world or World.current()
        self._adapter: str | None = None

    def connect(self) -> None:
        """Checks that the server answers, and removes any adapter that a killed start of this run left on it."""
        _on_first_rank_with_heartbeat(self._world, self._connect)

    def update(self, weights: Callable[[], AdapterWeights]) -> None:
        """Replaces the server's adapter with `weights()`. Every rank must call this, since all help to gather them."""
        values = weights()
        _on_first_rank_with_heartbeat(self._world, lambda: self._replace_adapter(values))

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """Returns one completion for each seed of each request, on every rank."""
        rows = [(request, seed) for request in requests for seed in request.seeds]
        completions = _on_first_rank_with_heartbeat(self._world, lambda: self._generate_or_reload(rows, decoding))
        ordered = (completions[index] for index in range(len(rows)))
        return [[next(ordered) for _ in request.seeds] for request in requests]

    def close(self) -> None:
        """Unloads the adapter and deletes its files, as far as that is still possible."""
        with suppress(UserError):  # the server's death may be why the run is ending
            self._unload(best_effort=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _connect(self) -> None:
        self._connection.request_json("/v1/models")
        with suppress(OSError, UserError):
            if _ADAPTER_NAME.fullmatch(name := self._name_file.read_text(errors="replace")):
                self._adapter = name
                self._unload(best_effort=True)

    def _replace_adapter(self, weights: AdapterWeights) -> None:
        self._unload(best_effort=False)
        # A name and a path never used before, so nothing that the server has cached under either can be stale.
        self._adapter = name = f"lora-bridge-{secrets.token_hex(8)}"
        try:
            self._name_file.parent.mkdir(parents=True, exist_ok=True)
            self._name_file.write_text(name)
        except OSError as error:
            raise UserError(f"Cannot write {self._name_file}: {error}") from None
        self._export(weights, self._folder / name)
        self._load(name)

    def _load(self, name: str) -> None:
        try:
            self._connection.request(self._api.load_route, {"lora_name": name, "lora_path": str(self._folder / name)})
        except RefusedError as error:
            # A retry is refused if the first try got through and only its reply was lost.
            if not self._is_loaded(name):
                raise UserError(
                    f"{error}\nThe server needs {self._api.launch_options}, and must be able to read {self._folder} "
                    "(rollout.adapter_dir)."
                ) from None

    def _unload(self, *, best_effort: bool) -> None:
        name, self._adapter = self._adapter, None
        if name is None:
            return
        try:
            self._connection.request(self._api.unload_route, {"lora_name": name}, best_effort=best_effort)
        except RefusedError as error:
            if self._may_be_loaded(name):  # A restarted server no longer knows it, and refuses too.
                self._warn_of_unload(name, error)
        except UserError as error:
            self._warn_of_unload(name, error)
            raise
        finally:
            with suppress(OSError):
                for path in self._folder.glob(f"*{name}*"):  # with the hidden folder of an export that was cut short
                    shutil.rmtree(path, ignore_errors=True)
                self._name_file.unlink()

    def _warn_of_unload(self, name: str, error: UserError) -> None:
        log(
            f"warning: The adapter {name} could not be unloaded, and may still take up the server's memory. "
            f"Unload it through {self._api.unload_route}, or restart the server. {error}"
        )

    def _is_loaded(self, name: str, *, best_effort: bool = False) -> bool:
        return name.encode() in self._connection.request("/v1/models", best_effort=best_effort)

    def _may_be_loaded(self, name: str) -> bool:
        """Returns False only if the server answers, and does not list the adapter."""
        with suppress(UserError):
            return self._is_loaded(name, best_effort=True)
        return True

    def _generate_or_reload(self, rows: Sequence[tuple[Request, int]], decoding: Decoding) -> dict[int, Completion]:
        """Samples `rows`. If the server has forgotten the adapter, as after a restart, loads it again, once."""
        assert self._adapter is not None, "update comes before sample"
        forgotten = f"The rollout server at {self._connection.url} no longer has the adapter {self._adapter}."
        try:
            return self._generate_all(rows, decoding)
        except RefusedError:
            if self._may_be_loaded(self._adapter):
                raise
        log(f"warning: {forgotten} Loading it again.")
        self._load(self._adapter)
        try:
            return self._generate_all(rows, decoding)
        except RefusedError as error:
            if self._may_be_loaded(self._adapter):
                raise
            raise UserError(
                f"{error}\n{forgotten} Check that it does not restart or evict adapters, and that rollout.url is one "
                "server and not a load balancer."
            ) from None

    def _generate_all(self, rows: Sequence[tuple[Request, int]], decoding: Decoding) -> dict[int, Completion]:
        """Samples each (request, seed) in `rows` concurrently, and returns the completions by their index."""

        def generate(index: int) -> tuple[int, Completion]:
            return index, self._generate(*rows[index], decoding)

        progress = WorkProgress("Sampling", len(rows), "answers")
        completions = {}
        num_tokens = 0
        # Unlike an executor's, this pool's threads hold up neither the first error nor the process's exit.
        with ThreadPool(max(1, min(self._concurrency, len(rows)))) as pool:
            for index, completion in pool.imap_unordered(generate, range(len(rows))):
                completions[index] = completion
                num_tokens += len(completion.token_ids)
                progress.update(len(completions), num_tokens)
        return completions

    def _generate(self, request: Request, seed: int, decoding: Decoding) -> Completion:
        assert self._adapter is not None
        api = self._api
        connection = self._connection
        body = api.request_body(self._adapter, request.token_ids.tolist(), seed, decoding)
        reply = connection.request_json(api.generate_route, body)
        try:
            tokens, logprobs, reason = api.parse_reply(reply)
            completion = Completion(np.array(tokens, np.int64), np.array(logprobs, np.float32), reason == "length")
            is_valid = reason in ("stop", "length") and self._is_valid(completion, decoding)
        except (LookupError, TypeError, ValueError, OverflowError):
            is_valid = False
        if is_valid:
            self._check_stop_token(completion, decoding)
            return completion
        raise UserError(
            f"The rollout server at {connection.url} did not return a finished completion with this model's token ids "
            f"and their log-probabilities. Check its log, and that it is a recent {api.name}. "
            f"It said: {connection.excerpt(str(reply))}"
        )

    def _check_stop_token(self, completion: Completion, decoding: Decoding) -> None:
        """Raises if a completion stopped without a stop token. Its last token would pass for one, and be lost."""
        if not completion.truncated and (last := int(completion.token_ids[-1])) not in decoding.stop_token_ids:
            raise UserError(
                f"The rollout server at {self._connection.url} stopped a completion at token {last}, which is not a "
                f"stop token ({sorted(decoding.stop_token_ids)}). It must return the stop token, or the model cannot "
                "learn to stop. Check that it serves this model, with no stop strings or stop tokens of its own."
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


def _on_first_rank_with_heartbeat(world: World, action: Callable[[], _Result]) -> _Result:
    """Runs `action` on rank 0 and returns its result on every rank, however long it takes.

    It runs in a thread while the ranks exchange a message twice a minute, so no collective reaches its timeout.
    """
    if world.size == 1:
        return action()
    with ThreadPool(1) as pool:
        job = pool.apply_async(action) if world.is_first else None

        def poll() -> list[_Result]:
            assert job is not None
            job.wait(_HEARTBEAT_SECONDS)
            return [job.get()] if job.ready() else []

        while True:
            if results := world.on_first(poll):
                return results[0]
