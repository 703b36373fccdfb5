"""The teachers that score a student's tokens: an adapter on the same base, a second model, or a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file

from lora_bridge.console import log
from lora_bridge.data.sample import Sample
from lora_bridge.engines.base import Engine
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_config, load_model, load_skeleton
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.files import CONFIG_FILE, read_files
from lora_bridge.formats.reading import decode_adapter
from lora_bridge.models.adapted import find_sites
from lora_bridge.models.sites import AdapterInit
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rollouts.scoring import ScoringServer
from lora_bridge.rollouts.server_apis import SERVER_APIS
from lora_bridge.rollouts.waiting import FirstRankJob
from lora_bridge.tasks.protocol import TaskContext

_ADAPTER = "teacher"


class Teacher(ABC):
    """Scores tokens with a fixed policy. Every rank makes the same calls and gets the same results.

    It is made before any weights load, and refuses then what it can.
    """

    # Returns the number of a signal that has asked the run to stop, or 0. It ends a wait for a server.
    stop_signal: Callable[[], int] = staticmethod(lambda: 0)

    def connect(self, longest: int) -> None:  # noqa: B027
        """Checks that the teacher's server, if it has one, can score samples of `longest` tokens."""

    def start(self, engine: Engine) -> None:  # noqa: B027
        """Loads the teacher, given the student's engine."""

    @abstractmethod
    def score(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Returns the log-probabilities of each sample's supervised tokens."""


def open_teacher(recipe: Recipe, context: TaskContext) -> Teacher:
    """Returns the teacher of the kind that `distill.teacher` names."""
    name = recipe.distill.teacher
    assert name is not None
    if recipe.distill.teacher_backend:
        return _ServerTeacher(name, recipe.distill.teacher_backend, recipe, context)
    if _is_adapter(name):
        return _AdapterTeacher(name, recipe, context)
    if Path(name, "adapter", CONFIG_FILE).exists():
        raise UserError(f"distill.teacher={name} is a run. Name one of its adapters, such as {Path(name, 'adapter')}.")
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"distill.teacher={name} is no folder. Name the folder of a model or of an adapter.")
    return _ModelTeacher(name, context)


def _is_adapter(name: str) -> bool:
    with suppress(OSError, ValueError):  # Loading it as a model will say what is wrong.
        return cached_file(name, CONFIG_FILE) is not None
    return False


class _AdapterTeacher(Teacher):
    """A frozen adapter that takes turns with the student's on one model."""

    _engine: Engine

    def __init__(self, name: str, recipe: Recipe, context: TaskContext) -> None:
        projections = find_sites(load_skeleton(context.source)).projections
        try:
            stored = read_files(name)
            self._init = AdapterInit.from_weights(decode_adapter(stored, projections), recipe.lora.backend)
        except UserError as error:
            raise UserError(f"distill.teacher={name}: {error}") from None
        base = stored.config.get("base_model_name_or_path")
        if base and Path(base).name != Path(recipe.model.path).name:
            log(f"warning: distill.teacher is an adapter for {base}, and here it runs on {recipe.model.path}.")

    def start(self, engine: Engine) -> None:
        engine.add_adapter(_ADAPTER, self._init)
        self._engine = engine

    def score(self, samples: Sequence[Sample]) -> list[Tensor]:
        return [score.logprobs for score in self._engine.forward(samples, adapter=_ADAPTER)]


class _ModelTeacher(Teacher):
    """A second model, of which every rank holds a whole copy and scores a share of the samples."""

    _engine: Engine

    def __init__(self, name: str, context: TaskContext) -> None:
        self._source = ModelSource(name, context.source.dtype, trust_remote_code=context.source.trust_remote_code)
        self._world = context.world
        with _as_teachers_errors():
            self._last_token = load_config(self._source).get_text_config().vocab_size - 1
        _check_same_tokens(self._source, context.tokenizer)

    def start(self, engine: Engine) -> None:
        log(f"Loading the teacher, {self._source.path}")
        with _as_teachers_errors():
            model = self._world.on_each(lambda: load_model(self._source, engine.device))
        settings = EngineSettings(micro_batch_size=engine.settings.micro_batch_size)
        self._engine = TransformersEngine(model, settings, self._world)

    def score(self, samples: Sequence[Sample]) -> list[Tensor]:
        # Models pad their embeddings to different sizes. If the student samples a padding row that the teacher lacks,
        # the teacher's last row, which is as unlikely, takes its place.
        known = [replace(sample, token_ids=np.minimum(sample.token_ids, self._last_token)) for sample in samples]
        return [score.logprobs for score in self._engine.forward(known, adapter=None)]


class _ServerTeacher(Teacher):
    """The base model of a vLLM or SGLang server. Only rank 0 talks to it."""

    def __init__(self, url: str, backend: str, recipe: Recipe, context: TaskContext) -> None:
        self._server = ScoringServer(SERVER_APIS[backend], url, recipe.rollout)
        self._context = context

    def connect(self, longest: int) -> None:
        check = partial(self._server.check, self._context.tokenizer, longest)
        FirstRankJob(self._context.world, self.stop_signal, check).result()

    def score(self, samples: Sequence[Sample]) -> list[Tensor]:
        job = FirstRankJob(self._context.world, self.stop_signal, partial(self._server.score, samples))
        return [torch.from_numpy(logprobs) for logprobs in job.result()]


@contextmanager
def _as_teachers_errors() -> Iterator[None]:
    """Makes the errors of loading a model name the teacher's key."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("model.path", "distill.teacher")) from None


def _check_same_tokens(teacher: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses a teacher to which any of the student's token ids means something else. It may have further tokens."""
    try:
        theirs = AutoTokenizer.from_pretrained(teacher.path, **teacher.hub_options).get_vocab()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of distill.teacher={teacher.path}: {error}") from None
    if differing := [(index, token) for token, index in tokenizer.get_vocab().items() if theirs.get(token) != index]:
        index, token = min(differing)
        found = f"has it as {theirs[token]}" if token in theirs else "lacks it"
        raise UserError(
            f"distill.teacher={teacher.path} has another tokenizer, in which {len(differing):,} of the student's "
            f"tokens differ: {token!r} is the student's token {index}, and the teacher {found}. The teacher scores "
            "the student's own tokens, so choose one with the same tokenizer."
        )
