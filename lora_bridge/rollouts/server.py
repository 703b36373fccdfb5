"""Sampling on a running vLLM or SGLang server, which reads each new adapter from a folder. Only rank 0 talks to it."""

import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch.distributed as dist

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import on_first_rank
from lora_bridge.errors import UserError
from lora_bridge.rollouts.connection import Connection, RefusedError
from lora_bridge.rollouts.server_apis import Dialect
from lora_bridge.sampling.protocol import Completion, Decoding, Request

_Result = TypeVar("_Result")
_HEARTBEAT_SECONDS = 30
_ADAPTER_NAME = re.compile("lora-bridge-[0-9a-f]{16}")


class ServerSampler:
    """`export` writes an adapter in the server's layout. The server must see `folder` under the same path.

    Other runs may share `folder`. The file `record` is this run's alone, and names the adapter that it has there.
    """

    def __init__(
        self,
        dialect: Dialect,
        connection: Connection,
        export: Callable[[AdapterWeights, Path], object],
        folder: Path,
        record: Path,
        *,
        vocabulary_size: int,
        concurrency: int,
    ) -> None:
        self._dialect, self._connection, self._export, self._folder = dialect, connection, export, folder.absolute()
        self._vocabulary_size, self._concurrency = vocabulary_size, concurrency
        self._record = record
        self._adapter: str | None = None

    def connect(self) -> None:
        """Fails if the server is not there. Removes the adapter that a killed start of this run left."""
        _on_first_rank_with_heartbeat(self._connect)

    def update(self, weights: Callable[[], AdapterWeights]) -> None:
        values = weights()
        _on_first_rank_with_heartbeat(lambda: self._replace_adapter(values))

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        rows = [(request, seed) for request in requests for seed in request.seeds]

        def generate_all() -> dict[int, Completion]:
            # Unlike an executor's, this pool's threads hold up neither the first error nor the process's exit.
            with ThreadPool(max(1, min(self._concurrency, len(rows)))) as pool:
                return dict(pool.imap_unordered(lambda i: (i, self._generate(*rows[i], decoding)), range(len(rows))))

        completions = _on_first_rank_with_heartbeat(generate_all)
        ordered = (completions[index] for index in range(len(rows)))
        return [[next(ordered) for _ in request.seeds] for request in requests]

    def close(self) -> None:
        with suppress(UserError):  # the server's death may be why the run is ending
            self._unload(patient=False)
        with suppress(OSError):
            self._folder.rmdir()

    def _connect(self) -> None:
        self._connection.request_json("/v1/models")
        with suppress(OSError, UserError):
            if _ADAPTER_NAME.fullmatch(name := self._record.read_text(errors="replace")):
                self._adapter = name
                self._unload(patient=False)

    def _replace_adapter(self, weights: AdapterWeights) -> None:
        self._unload(patient=True)
        # A name and a path never used before, so nothing that the server has cached under either can be stale.
        self._adapter = name = f"lora-bridge-{secrets.token_hex(8)}"
        try:
            self._record.parent.mkdir(parents=True, exist_ok=True)
            self._record.write_text(name)
        except OSError as error:
            raise UserError(f"Cannot write {self._record}: {error}") from None
        self._export(weights, self._folder / name)
        try:
            self._connection.request(
                self._dialect.load_route, {"lora_name": name, "lora_path": str(self._folder / name)}
            )
        except RefusedError as error:
            # A retry is refused if the first try got through and only its reply was lost.
            if name.encode() not in self._connection.request("/v1/models"):
                raise UserError(
                    f"{error}\nThe server needs {self._dialect.needs}, and must be able to read {self._folder} "
                    "(rollout.adapter_dir)."
                ) from None

    def _unload(self, *, patient: bool) -> None:
        name, self._adapter = self._adapter, None
        if name is None:
            return
        try:
            with suppress(RefusedError):  # a restarted server no longer knows it
                self._connection.request(self._dialect.unload_route, {"lora_name": name}, patient=patient)
        finally:
            with suppress(OSError):
                for path in self._folder.glob(f"*{name}*"):  # with the hidden folder of an export that was cut short
                    shutil.rmtree(path, ignore_errors=True)
                self._record.unlink()

    def _generate(self, request: Request, seed: int, decoding: Decoding) -> Completion:
        assert self._adapter is not None, "update comes before sample"
        dialect, connection = self._dialect, self._connection
        body = dialect.request(self._adapter, request.token_ids.tolist(), seed, decoding)
        reply = connection.request_json(dialect.generate_route, body)
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            tokens, logprobs, reason = dialect.parse(reply)
            completion = Completion(np.array(tokens, np.int64), np.array(logprobs, np.float32), reason == "length")
            if reason in ("stop", "length") and self._is_sound(completion, decoding):
                return completion
        raise UserError(
            f"The rollout server at {connection.url} did not return a finished completion with this model's token ids "
            f"and their log-probabilities. Check its log, and that it is a recent {dialect.name}. "
            f"It said: {connection.shown(str(reply))}"
        )

    def _is_sound(self, completion: Completion, decoding: Decoding) -> bool:
        tokens, logprobs = completion.token_ids, completion.logprobs
        return bool(
            tokens.shape == logprobs.shape == (len(tokens),)
            and 0 < len(tokens) <= decoding.max_new_tokens
            and 0 <= tokens.min() <= tokens.max() < self._vocabulary_size
            and np.isfinite(logprobs).all()
        )


def _on_first_rank_with_heartbeat(action: Callable[[], _Result]) -> _Result:
    """The ranks meet while they wait, so no collective runs into its timeout."""
    if not dist.is_initialized():
        return action()
    with ThreadPool(1) as pool:
        job = pool.apply_async(action) if dist.get_rank() == 0 else None

        def poll() -> list[_Result]:
            assert job is not None
            job.wait(_HEARTBEAT_SECONDS)
            return [job.get()] if job.ready() else []

        while True:
            if results := on_first_rank(poll):
                return results[0]
