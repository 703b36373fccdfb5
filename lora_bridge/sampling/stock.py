"""The sampler for any causal model: transformers' `generate` keeps the model's own cache, and we draw the tokens.

Shapes: B sequences; L tokens of the longest prompt; V vocabulary; Y routers; K experts per token.
"""

from collections import abc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.models.huggingface.routing import recorded_routes
from lora_bridge.sampling.draw import draw_tokens
from lora_bridge.sampling.progress import RolloutProgress
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.sampling.sequence import Sequence, sequences_of, still_to_sample


class StockSampler:
    """Samples in batches of up to `batch_size`, sorted by the prompts' lengths. A batch runs until its last row ends.

    Without `pads`, a batch holds prompts of one length only. Without `uses_cache`, every token recomputes its context.
    """

    def __init__(self, model: Any, batch_size: int, *, pads: bool = True, uses_cache: bool = True) -> None:
        self._model, self._batch_size, self._uses_cache = model, batch_size, uses_cache
        self._rope = RopeByLength(model)
        self._pads = pads and self._rope.threshold is None

    @torch.no_grad()
    def sample(self, requests: abc.Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """Returns a completion for each seed of each request. One whose logits are not finite ends there."""
        groups = sequences_of(requests, decoding)
        sequences = [sequence for group in groups for sequence in group]
        progress = RolloutProgress(sequences)
        # A round for each turn. `generate` computes the earlier turns again.
        while unfinished := sorted(still_to_sample(sequences), key=lambda sequence: sequence.length):
            alike = [list(run) for _, run in groupby(unfinished, lambda sequence: self._pads or sequence.length)]
            for run in alike:
                for start in range(0, len(run), self._batch_size):
                    self._complete(run[start : start + self._batch_size], decoding, progress)
        return [[sequence.completion() for sequence in group] for group in groups]

    def _complete(self, batch: list[Sequence], decoding: Decoding, progress: RolloutProgress) -> None:
        device, width = self._model.device, batch[-1].length
        prompts_BL = np.stack(
            [np.pad([*s.request.token_ids, *s.token_ids], (width - s.length, 0), "edge") for s in batch]
        ).astype(np.int64)
        mask_BL = np.stack([np.arange(width) >= width - sequence.length for sequence in batch])

        def draw(_: Tensor, logits_BV: Tensor) -> Tensor:
            """Gives each unfinished sequence its next token, and returns logits that make `generate` take the same."""
            draws = [0.0 if sequence.is_finished else sequence.draws[len(sequence.token_ids)] for sequence in batch]
            draws_B = torch.tensor(draws, dtype=torch.float64, device=device)
            tokens_B, logprobs_B = draw_tokens(logits_BV, draws_B, decoding.temperature)
            if chosen is not None:
                _add_routes(batch, chosen)
            for sequence, token, logprob in zip(batch, tokens_B.tolist(), logprobs_B.tolist(), strict=True):
                if not sequence.is_finished:
                    sequence.token_ids.append(token)
                    sequence.logprobs.append(logprob)
                    sequence.end_turn()
            progress.update()
            return torch.zeros_like(logits_BV).scatter_(1, tokens_B[:, None], 1.0)

        def are_finished(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([sequence.is_finished for sequence in batch], device=device)

        self._rope.forget_lengths(self._model)
        recording = recorded_routes(self._model) if decoding.record_routes else nullcontext()
        with recording as chosen, _generation_settings(self._model, decoding.max_new_tokens, self._uses_cache):
            self._model.generate(
                input_ids=torch.from_numpy(prompts_BL).to(device),
                attention_mask=torch.from_numpy(mask_BL).long().to(device),
                logits_processor=[draw],
                stopping_criteria=[are_finished],
            )


def _add_routes(batch: list[Sequence], chosen: list[Tensor]) -> None:
    """Moves one forward pass's routes out of `chosen`: a whole context's at first, and later the last token's."""
    routes_BLYK = torch.stack(chosen, dim=1).unflatten(0, (len(batch), -1)).to(torch.int16).cpu().numpy()
    chosen.clear()
    for sequence, own in zip(batch, routes_BLYK, strict=True):
        if not sequence.is_finished:
            sequence.routes.append(own[sum(map(len, sequence.routes)) - sequence.length :])


@contextmanager
def _generation_settings(model: Any, max_new_tokens: int, uses_cache: bool) -> Iterator[None]:
    """Sets the checkpoint's own settings aside, since its penalties and top-k would change the policy."""
    from transformers import GenerationConfig

    own = model.generation_config
    model.generation_config = GenerationConfig(
        max_new_tokens=max_new_tokens, do_sample=False, use_cache=uses_cache, disable_compile=True
    )
    try:
        yield
    finally:
        model.generation_config = own
