"""`Answerer`: a trained adapter on its base, which answers as either of the two. `chat` and `generate` use it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_bridge.console import log
from lora_bridge.data.encoder import Encoder
from lora_bridge.data.examples import Question
from lora_bridge.data.rows import RowError, warn_once
from lora_bridge.data.template import Template
from lora_bridge.engines.base import Engine
from lora_bridge.engines.huggingface.loading import load_skeleton
from lora_bridge.engines.protocol import DEFAULT_ADAPTER
from lora_bridge.errors import UserError
from lora_bridge.formats.reading import decode_adapter
from lora_bridge.models import adapted
from lora_bridge.models.sites import AdapterInit
from lora_bridge.planning.out_of_memory import explain_out_of_memory
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe.schema import Recipe
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.tasks.model_limits import num_positions
from lora_bridge.trainer.building import load_engine, load_tokenizer
from lora_bridge.trainer.trained_adapter import TrainedAdapter


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float
    seed: int


class Answerer:
    """Encodes prompts as training did, and samples answers. Only `load` reads weights, so mistakes show before it."""

    engine: Engine

    def __init__(self, adapter: TrainedAdapter, recipe: Recipe, sampling: Sampling) -> None:
        self.recipe = recipe
        self._adapter = adapter
        self._seed = sampling.seed
        skeleton = load_skeleton(model_source(recipe.model))
        self._config = skeleton.config.get_text_config()
        self._weights = decode_adapter(adapter.stored, adapted.find_sites(skeleton).projections)
        self._tokenizer, stop_token_ids = load_tokenizer(recipe)
        self._decoding = Decoding(sampling.max_new_tokens, stop_token_ids, sampling.temperature)
        self._template = Template(recipe.data, self._tokenizer, stop_token_ids)
        self._encoder = Encoder(self._tokenizer)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.recipe.data.chat_template or self._tokenizer.chat_template)

    def load(self) -> None:
        log(f"Loading {self._adapter.folder} on {self.recipe.model.path}")
        with explain_out_of_memory(self.recipe, None, loading=True):
            self.engine = load_engine(self.recipe, "transformers")
            self.engine.add_adapter(DEFAULT_ADAPTER, AdapterInit.from_weights(self._weights, self.recipe.lora.backend))

    def encode(self, question: Question, where: str) -> NDArray[np.int64]:
        """Returns the tokens that the model continues. `where` names the prompt in messages."""
        try:
            rendered = self._template.render_prompt(question.conversation)
        except RowError as error:
            raise error.at(where) from None
        for remark in rendered.remarks:
            warn_once(f"Some prompts {remark}." if isinstance(remark, str) else f"{remark.kind}: {remark.name!r}")
        ((token_ids, _),) = self._encoder.encode([rendered])
        positions = num_positions(self._config)
        if positions and len(token_ids) >= positions:
            raise UserError(
                f"{where} has {len(token_ids):,} tokens, and the model has {positions:,} positions. Shorten it."
            )
        if max(token_ids) >= self._config.vocab_size:
            raise UserError(f"{where} has a token that the model's embedding lacks. Use the model's own tokenizer.")
        return np.array(token_ids, np.int64)

    def answer(self, prompts: Sequence[NDArray[np.int64]], first_index: int, *, base: bool) -> list[Completion]:
        """Answers each prompt. Its random numbers depend only on the seed and its index, counted from `first_index`."""
        requests = [Request(prompt, [self._seed_of(index)]) for index, prompt in enumerate(prompts, first_index)]
        return self._sample(requests, base)

    def stream(self, prompt: NDArray[np.int64], index: int, write: Callable[[str], None], *, base: bool) -> Completion:
        """Answers one prompt, and passes each new piece of the text to `write` as soon as it is certain."""
        written = 0

        def write_up_to(text: str) -> None:
            nonlocal written
            if len(text) > written:
                write(text[written:])
                written = len(text)

        def on_tokens(token_ids: Sequence[int]) -> None:
            text = self.decode([token for token in token_ids if token not in self._decoding.stop_token_ids])
            write_up_to(text.rstrip("\ufffd\r"))  # A character, or a line end, may take several tokens.

        (completion,) = self._sample([Request(prompt, [self._seed_of(index)], on_tokens)], base)
        write_up_to(self.decode(completion.answer_ids.tolist()))
        return completion

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def _seed_of(self, index: int) -> int:
        return int(np.random.SeedSequence([self._seed, index]).generate_state(1)[0])

    def _sample(self, requests: Sequence[Request], base: bool) -> list[Completion]:
        groups = self.engine.sample(requests, self._decoding, adapter=None if base else DEFAULT_ADAPTER)
        return [completion for (completion,) in groups]
