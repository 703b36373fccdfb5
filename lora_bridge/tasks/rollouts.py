"""Where and when a task samples: in the engine or on servers, in its step or one step ahead."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from lora_bridge.data.mixture import Data
from lora_bridge.distributed import ALONE, World
from lora_bridge.engines.base import Engine
from lora_bridge.errors import Interrupted, UserError
from lora_bridge.models.sites import AdapterInit
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rollouts.server import ServerSampler
from lora_bridge.rollouts.waiting import FirstRankJob
from lora_bridge.sampling.protocol import Completion, Decoding, Request, SampleFunction
from lora_bridge.tasks.protocol import TaskContext
from lora_bridge.tasks.servers import server_sampler

_Result = TypeVar("_Result", covariant=True)
_Other = TypeVar("_Other")
# When sampling runs ahead, this frozen adapter holds the version behind the step's episodes. Checkpoints use the name.
_SAMPLER = "sampler"


class Work(Protocol[_Result]):
    """Makes a rollout with `sample`. Every rank of `world` runs it, and its result must hold no tensors."""

    def __call__(self, sample: SampleFunction, world: World, /) -> _Result: ...


class Rollouts(Generic[_Result]):
    """Runs a task's rollouts. `work_of` gives that of each step, which must depend on the step's number alone.

    With `rollout.max_staleness=1`, a step's rollout runs while the step before it trains. Step 1 and step 2 then both
    sample version 0 of the adapter, and step n samples version n - 2, where a version counts the steps that are done.
    """

    _engine: Engine

    def __init__(self, recipe: Recipe, context: TaskContext, work_of: Callable[[int], Work[_Result]]) -> None:
        self._recipe = recipe
        self._world = context.world
        self._work_of = work_of
        self._stop_signal: Callable[[], int] = lambda: 0
        self._server: ServerSampler | None = None
        if recipe.rollout.backend != "local":
            self._server = server_sampler(recipe, context.source, context.world)
        # The adapter that sampled the step's episodes, if that is not the one in training.
        self.sampler_adapter = _SAMPLER if recipe.rollout.max_staleness else None
        self._ahead: dict[int, FirstRankJob[_Result]] = {}

    def connect(self, data: Data[Any], decoding: Decoding) -> None:
        """Checks that the servers, if there are any, have room for the longest prompt and what follows it."""
        if self._server is not None:
            self._server.connect(data.longest, decoding)

    def interrupt_on(self, stop_signal: Callable[[], int]) -> None:
        self._stop_signal = stop_signal
        if self._server is not None:
            self._server.stop_signal = stop_signal

    def start(self, engine: Engine) -> tuple[str, ...]:
        """Takes the engine, and returns the names of the adapters that it has added, which checkpoints must hold."""
        if self._server is None and (reason := engine.sampling_unsupported_reason()):
            raise UserError(f"{reason} Sample on a server: set rollout.backend to vllm or sglang, and rollout.url.")
        self._engine = engine
        if self.sampler_adapter is None:
            return ()
        engine.add_adapter(_SAMPLER, AdapterInit.from_weights(engine.weights(), self._recipe.lora.backend))
        return (_SAMPLER,)

    def policy_version(self, step: int) -> int:
        """Returns the version of the adapter that samples the episodes of `step`."""
        return max(0, step - 1 - self._recipe.rollout.max_staleness)

    def run(self, work: Work[_Other]) -> _Other:
        """Runs `work` now, with the adapter as it is."""
        if self._server is None:
            return work(self._sample_in_engine, self._world)
        for job in self._ahead.values():  # It needs the adapter that the servers have now.
            job.wait()
        # Every time, and not only after an update: a checkpoint may have been loaded, or the server restarted.
        self._server.update(self._engine.weights)
        return self._start_on_servers(work).result()

    @contextmanager
    def of_step(self, step: int, *, is_last: bool) -> Iterator[_Result]:
        """Gives the block the result of the step's rollout, to train on. Meanwhile the next step's may run."""
        if self._server is None or self.sampler_adapter is None:
            yield self.run(self._work_of(step))
            return
        if step not in self._ahead:  # The run has just started, or resumed.
            self._cancel()
            self._server.update(partial(self._engine.weights, _SAMPLER))
            self._ahead[step] = self._start_on_servers(self._work_of(step))
        result = self._ahead.pop(step).result()
        weights = self._engine.weights()
        if not is_last:
            self._server.update(lambda: weights)
            self._ahead[step + 1] = self._start_on_servers(self._work_of(step + 1))
        yield result
        # Only now, so that the checkpoint of a step that failed still has the version that this step needs.
        self._engine.load_weights(weights, _SAMPLER)

    def close(self) -> None:
        self._cancel()
        if self._server is not None:
            self._server.close()

    def _sample_in_engine(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """Samples until a signal comes. The engine then raises one rank's Interrupted on all of them."""

        def check_signal() -> None:
            if signal_number := self._stop_signal():
                raise Interrupted(signal_number)

        return self._engine.sample(requests, replace(decoding, between_steps=check_signal))

    def _start_on_servers(self, work: Work[_Other]) -> FirstRankJob[_Other]:
        assert self._server is not None
        return self._server.start(lambda sample: work(sample, ALONE))

    def _cancel(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].cancel()
