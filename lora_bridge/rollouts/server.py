"""Samples on running vLLM or SGLang servers, which read each new adapter from a folder. Only rank 0 talks to them."""

import re
import secrets
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import World
from lora_bridge.errors import UserError
from lora_bridge.progress import WorkProgress
from lora_bridge.rollouts.cancellation import Cancellation
from lora_bridge.rollouts.replica import Replica
from lora_bridge.rollouts.waiting import FirstRankJob, as_finished
from lora_bridge.sampling.protocol import Completion, Decoding, Request, SampleFunction

_Result = TypeVar("_Result")
_ADAPTER_NAME = re.compile("lora-bridge-[0-9a-f]{16}")


class ServerSampler:
    """Keeps the trainer's latest adapter loaded on one or more servers, and samples from it there.

    `export` writes an adapter into `folder` in the servers' format. They must see that folder under the same path, and
    other runs may share it. `name_file` belongs to this run alone. It holds the name of the loaded adapter, so that a
    restart can remove what a killed process left. `concurrency` is the most requests that one server gets at once.

    Every rank of `world`, by default the whole run, must make the same calls. A call that is waiting for a server
    raises Interrupted on every rank once `stop_signal` returns a signal's number on any.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        export: Callable[[AdapterWeights, Path], object],
        folder: Path,
        name_file: Path,
        *,
        concurrency: int,
        world: World | None = None,
    ) -> None:
        self.stop_signal: Callable[[], int] = lambda: 0
        self._replicas = replicas
        self._export = export
        self._folder = folder.absolute()
        self._name_file = name_file
        self._concurrency = concurrency
        self._world = world or World.current()
        self._adapter: Path | None = None
        # An interrupted update may still be writing its files when `close` comes to delete them.
        self._adapter_lock = threading.Lock()

    def connect(self, longest_prompt: int, decoding: Decoding) -> None:
        """Checks each server, and removes any adapter that a killed start of this run left on it."""
        self._on_first_rank(partial(self._connect, longest_prompt, decoding))

    def update(self, weights: Callable[[], AdapterWeights]) -> None:
        """Replaces the servers' adapter with `weights()`. Every rank must call this, since all help to gather them."""
        self._on_first_rank(partial(self._replace_adapter, weights()))

    def start(self, work: Callable[[SampleFunction], _Result]) -> FirstRankJob[_Result]:
        """Starts `work` on rank 0, with a function that samples on the servers. Do not `update` before it has ended."""
        return FirstRankJob(
            self._world, self.stop_signal, lambda cancellation: work(partial(self._sample, cancellation))
        )

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """Returns one completion for each seed of each request, on every rank."""
        return self.start(lambda sample: sample(requests, decoding)).result()

    def close(self) -> None:
        """Unloads the adapter and deletes its files, as far as that is still possible."""
        with self._adapter_lock:
            self._remove_adapter(Cancellation(), best_effort=True)  # A server's death may be why the run is ending.
        with suppress(OSError):
            self._folder.rmdir()

    def _on_first_rank(self, action: Callable[[Cancellation], _Result]) -> _Result:
        return FirstRankJob(self._world, self.stop_signal, action).result()

    def _on_each_replica(self, action: Callable[[Replica], None]) -> None:
        list(as_finished([[partial(action, replica)] for replica in self._replicas], concurrency=1))

    def _connect(self, longest_prompt: int, decoding: Decoding, cancellation: Cancellation) -> None:
        self._on_each_replica(lambda replica: replica.check(longest_prompt, decoding, cancellation))
        with self._adapter_lock, suppress(OSError):
            if _ADAPTER_NAME.fullmatch(name := self._name_file.read_text(errors="replace")):
                self._adapter = self._folder / name
                self._remove_adapter(cancellation, best_effort=True)

    def _replace_adapter(self, weights: AdapterWeights, cancellation: Cancellation) -> None:
        with self._adapter_lock:
            self._remove_adapter(cancellation, best_effort=False)
            # A name and a path never used before, so nothing that a server has cached under either can be stale.
            self._adapter = adapter = self._folder / f"lora-bridge-{secrets.token_hex(8)}"
            try:
                self._name_file.parent.mkdir(parents=True, exist_ok=True)
                self._name_file.write_text(adapter.name)
            except OSError as error:
                raise UserError(f"Cannot write {self._name_file}: {error}") from None
            self._export(weights, adapter)
        self._on_each_replica(lambda replica: replica.load(adapter, cancellation))

    def _remove_adapter(self, cancellation: Cancellation, *, best_effort: bool) -> None:
        """Unloads the adapter and deletes its files. If that fails, the adapter is still there for `close` to try."""
        if (adapter := self._adapter) is None:
            return
        self._on_each_replica(lambda replica: replica.unload(adapter, cancellation, best_effort=best_effort))
        self._adapter = None
        with suppress(OSError):
            for path in self._folder.glob(f"*{adapter.name}*"):  # with the hidden folder of an unfinished export
                shutil.rmtree(path, ignore_errors=True)
            self._name_file.unlink()

    def _sample(
        self, cancellation: Cancellation, requests: Sequence[Request], decoding: Decoding
    ) -> list[list[Completion]]:
        """Samples for all the requests' seeds concurrently."""
        adapter = self._adapter
        assert adapter is not None, "update comes before sample"
        rows = [(request, place) for request in requests for place in range(len(request.seeds))]

        def generate(replica: Replica, index: int) -> tuple[int, Completion]:
            def take_turn(token_ids: list[int], seed: int, decoding: Decoding) -> Completion:
                return replica.generate(adapter, token_ids, seed, decoding, cancellation)

            return index, _play(take_turn, *rows[index], decoding)

        # Each server takes neighbouring rows, so that a group's prompt is in one prefix cache and is computed once.
        lanes: list[list[Callable[[], tuple[int, Completion]]]] = [[] for _ in self._replicas]
        for index in range(len(rows)):
            lane = index * len(lanes) // len(rows)
            lanes[lane].append(partial(generate, self._replicas[lane], index))

        progress = WorkProgress("Sampling", len(rows), "answers")
        completions = {}
        num_tokens = 0
        for index, completion in as_finished(lanes, self._concurrency):
            completions[index] = completion
            num_tokens += len(completion.token_ids)
            progress.update(len(completions), num_tokens)
        in_order = (completions[index] for index in range(len(rows)))
        return [[next(in_order) for _ in request.seeds] for request in requests]


def _play(
    generate: Callable[[list[int], int, Decoding], Completion], request: Request, place: int, decoding: Decoding
) -> Completion:
    """Samples the turns of one episode, and returns the last. The server's prefix cache has the earlier ones."""
    token_ids = request.token_ids.tolist()
    seed = request.seeds[place]
    while True:
        turn = generate(token_ids, seed, decoding)
        reply = request.on_turn and request.on_turn(place, turn)
        if reply is None or (next_turn := reply.result()) is None:
            return turn
        token_ids = [*token_ids, *turn.token_ids.tolist(), *next_turn.token_ids.tolist()]
        # With the same seed, a server would draw the same random numbers in every turn.
        seed = int(np.random.SeedSequence([seed, len(token_ids)]).generate_state(1)[0])
        decoding = replace(decoding, max_new_tokens=next_turn.max_new_tokens)
