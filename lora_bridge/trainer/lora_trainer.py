"""`LoraTrainer`: the engine's four verbs for a training loop of one's own, with text and checks around them."""

import gc
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.engines.base import Engine
from lora_bridge.engines.huggingface.loading import load_config
from lora_bridge.engines.processes import join_until_exit
from lora_bridge.engines.protocol import DEFAULT_ADAPTER, Loss, LossItem, LossResult, Scoring, TokenScores, samples_of
from lora_bridge.errors import UserError
from lora_bridge.models.sites import AdapterInit
from lora_bridge.planning.engine_choice import choose_engine
from lora_bridge.planning.out_of_memory import explain_out_of_memory
from lora_bridge.planning.settings import model_source
from lora_bridge.run_dir.state import is_finite, write_adapter
from lora_bridge.sampling.protocol import Completion, Decoding, Request, as_sample
from lora_bridge.spec import LoraSpec
from lora_bridge.tasks.sft.task import cross_entropy
from lora_bridge.trainer.building import build_engine, init_from_saved, load_chat_template, load_tokenizer
from lora_bridge.trainer.inputs import Content, Inputs
from lora_bridge.trainer.loop import step_seed
from lora_bridge.trainer.overrides import load_with_overrides


@dataclass(frozen=True, eq=False)
class Generation:
    """One sampled answer. `sample` is its prompt and its tokens, ready to score or to train on.

    `token_ids` and their `logprobs` end with the stop token unless `truncated`; `text` leaves that token out.
    """

    text: str
    token_ids: NDArray[np.int64]
    logprobs: torch.Tensor
    truncated: bool
    sample: Sample


class LoraTrainer:
    """Loads a recipe's model on the recipe's engine, with the recipe's adapter under the name "default".

    More adapters can take turns on that one base, each with its own gradients and optimizer state. Under torchrun,
    every rank makes the same calls with the same arguments and gets the same results. docs/python.md is the reference.
    """

    def __init__(self, recipe: str | PathLike[str], overrides: Mapping[str, Any] | None = None) -> None:
        # The loop brings its own data, so the recipe need name none.
        self._recipe = load_with_overrides(recipe, overrides, defaults={"data.path": "generated:mixed"})
        engine_name = choose_engine(self._recipe, rehearse=False).engine
        join_until_exit(engine_name, self._recipe.parallel.timeout)
        self.tokenizer, self._stop_token_ids = load_tokenizer(self._recipe)
        self._chat_template = load_chat_template(self._recipe)
        vocab_size = load_config(model_source(self._recipe.model)).get_text_config().vocab_size
        self._inputs = Inputs(self._recipe.data, self.tokenizer, self._stop_token_ids, vocab_size)
        with explain_out_of_memory(self._recipe, None, loading=True):
            self._open_engine: Engine | None = build_engine(self._recipe, engine_name)
        # Seeds follow from these counts, so that what one adapter draws does not depend on the others' turns.
        self._num_sample_calls: Counter[str | None] = Counter()
        self._num_backward_calls: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model and every adapter. It saves nothing."""
        self._open_engine = None
        gc.collect()  # A wrapped model refers to itself, so it is not freed as soon as it is dropped.

    @property
    def adapters(self) -> list[str]:
        """The adapters' names, oldest first."""
        return self._engine.adapter_names

    @property
    def is_first_rank(self) -> bool:
        """Whether this is the process that should print and write."""
        return self._engine.world.is_first

    def add_adapter(self, name: str, spec: LoraSpec | str | PathLike[str]) -> None:
        """Adds an adapter: a new one from a `LoraSpec`, or a copy of a saved one from its folder or Hub name."""
        if not isinstance(name, str) or not name:
            raise UserError(f"An adapter's name must be text, not {name!r}.")
        if isinstance(spec, LoraSpec):
            init = AdapterInit.from_spec(spec, self._engine.projections)
        elif isinstance(spec, str | PathLike):
            init = init_from_saved(spec, self._recipe, self._engine.projections)
        else:
            raise UserError(f"add_adapter takes a LoraSpec or a saved adapter's folder, not a {type(spec).__name__}.")
        self._engine.add_adapter(name, init)

    def make_sample(self, prompt: Content, completion: Content | None = None) -> Sample:
        """Returns a sample that supervises `completion` or, without one, the assistant's messages in `prompt`.

        Text and messages go through the chat template, which adds the stop token. Token ids are taken as they are.
        """
        return self._inputs.sample(prompt, completion)

    def sample(
        self,
        prompts: Sequence[Content],
        *,
        adapter: str | None = DEFAULT_ADAPTER,
        n: int = 1,
        max_new_tokens: int | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        record_routes: bool = False,
    ) -> list[list[Generation]]:
        """Returns `n` generations for each prompt. A prompt is a user's message, chat messages or token ids.

        Temperature 0 takes the likeliest token. Without a `seed`, each call draws anew, repeatably from `train.seed`.
        """
        rollout = self._recipe.rollout
        if rollout.backend != "local":
            raise UserError(
                f"LoraTrainer samples in its own process, not on {rollout.backend}. Set rollout.backend=local."
            )
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise UserError("sample takes a list of prompts. For one, write sample([prompt]).")
        max_new_tokens = rollout.max_new_tokens if max_new_tokens is None else max_new_tokens
        _require_whole_number("n", n, minimum=1)
        _require_whole_number("max_new_tokens", max_new_tokens, minimum=1)
        _require_whole_number("seed", 0 if seed is None else seed, minimum=0)
        _require_number("temperature", temperature, allow_zero=True)
        token_ids = [self._inputs.prompt(prompt) for prompt in prompts]
        self._require_same_on_all_ranks(token_ids)
        entropy = [self._recipe.train.seed, self._num_sample_calls[adapter] + 1] if seed is None else [seed]
        seeds = np.random.SeedSequence(entropy).generate_state(len(token_ids) * n).reshape(-1, n)
        requests = [Request(prompt, own) for prompt, own in zip(token_ids, seeds.tolist(), strict=True)]
        decoding = Decoding(max_new_tokens, self._stop_token_ids, temperature, record_routes)
        groups = self._engine.sample(requests, decoding, adapter=adapter)
        if seed is None:
            self._num_sample_calls[adapter] += 1
        return [[self._generation(prompt, c) for c in group] for prompt, group in zip(token_ids, groups, strict=True)]

    def forward(
        self,
        samples: Sequence[Sample],
        *,
        adapter: str | None = DEFAULT_ADAPTER,
        temperature: float = 1.0,
        entropy: bool = False,
    ) -> list[TokenScores]:
        """Scores each sample's supervised tokens, with no gradients and no dropout. `adapter=None` is the base."""
        _require_number("temperature", temperature, allow_zero=False)
        checked = _flattened(self._checked(samples, allow_groups=False))
        return self._engine.forward(checked, Scoring(temperature, entropy), adapter=adapter)

    def forward_backward(
        self,
        samples: Sequence[LossItem],
        loss: Loss | None = None,
        *,
        adapter: str = DEFAULT_ADAPTER,
        temperature: float = 1.0,
        entropy: bool = False,
    ) -> LossResult:
        """Adds the gradient of a loss to the adapter's pending gradients, and returns that loss and its metrics.

        `loss(index, logprobs)` returns the term of `samples[index]`, alone or with a dict of metrics, and the terms
        are summed. Where `samples[index]` is a list of samples, `logprobs` is a list too. With no `loss`, it is the
        mean negative log-likelihood of this call's supervised tokens.
        """
        _require_number("temperature", temperature, allow_zero=False)
        items = self._checked(samples, allow_groups=True)
        if loss is None:
            items = list(_flattened(items))
            loss = cross_entropy(_flattened(items))
        elif not callable(loss):
            raise UserError(f"loss must be a function of (index, logprobs), not a {type(loss).__name__}.")
        # Seed dropout for this call alone, and leave the program's own random streams as they were.
        device = self._engine.device
        accelerators = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
            self._engine.seed(step_seed(self._recipe.train.seed, self._num_backward_calls[adapter] + 1))
            result = self._engine.forward_backward(items, loss, Scoring(temperature, entropy), adapter=adapter)
        self._num_backward_calls[adapter] += 1
        return result

    def optim_step(self, lr: float | None = None, *, adapter: str = DEFAULT_ADAPTER) -> float:
        """Clips, applies and clears the adapter's pending gradients, and returns their norm before clipping.

        `lr` is `train.lr` by default. If the norm is not finite, the gradients are cleared and nothing is updated.
        """
        lr = self._recipe.train.lr if lr is None else lr
        _require_number("lr", lr, allow_zero=True)
        return self._engine.optim_step(float(lr), adapter=adapter)

    def get_weights(self, *, adapter: str = DEFAULT_ADAPTER) -> AdapterWeights:
        """Returns a copy of the whole adapter on the CPU, as `export_adapter` and `consumer_tensors` take it."""
        return self._engine.weights(adapter)

    def save_adapter(self, path: str | PathLike[str], *, adapter: str = DEFAULT_ADAPTER) -> None:
        """Writes the adapter as a folder that PEFT loads. The first rank writes, and the others wait for it."""
        engine = self._engine
        weights = engine.weights(adapter)
        if not is_finite(weights):
            raise UserError(f"The adapter {adapter!r} has overflowed, and is not saved. Lower the learning rate.")
        folder = Path(path).expanduser()
        engine.world.on_first(lambda: write_adapter(weights, folder, self._recipe, engine, self._chat_template))

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise UserError("This LoraTrainer is closed. Use it inside its `with` block.")
        return self._open_engine

    def _checked(self, samples: Sequence[LossItem], *, allow_groups: bool) -> list[LossItem]:
        items = self._inputs.checked(samples, allow_groups=allow_groups)
        self._require_same_on_all_ranks([x for s in _flattened(items) for x in (s.token_ids, s.supervised)])
        return items

    def _require_same_on_all_ranks(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Refuses data that the caller has split between the ranks, which would train on a mixture with no error."""
        world = self._engine.world
        if world.size == 1:
            return
        digest = hashlib.sha256(b"|".join(array.tobytes() for array in arrays)).digest()
        if len(set(world.gather(digest))) > 1:
            raise UserError(
                "The ranks passed different data. Pass the whole batch on every rank: the trainer splits it."
            )

    def _generation(self, prompt: NDArray[np.int64], completion: Completion) -> Generation:
        text = self.tokenizer.decode(completion.answer_ids.tolist(), clean_up_tokenization_spaces=False)
        logprobs = torch.from_numpy(completion.logprobs)
        return Generation(text, completion.token_ids, logprobs, completion.truncated, as_sample(prompt, completion))


def _flattened(items: Sequence[LossItem]) -> list[Sample]:
    return [sample for item in items for sample in samples_of(item)]


def _require_whole_number(name: str, value: object, *, minimum: int) -> None:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise UserError(f"{name} must be a whole number from {minimum} up, not {value!r}.")


def _require_number(name: str, value: object, *, allow_zero: bool) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (value or allow_zero):
        raise UserError(f"{name} must be a number {'from 0 up' if allow_zero else 'above 0'}, not {value!r}.")
