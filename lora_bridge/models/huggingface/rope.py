"""Rotary embeddings that depend on a sample's length: LongRoPE and dynamic scaling.

transformers takes the largest position of a call for that length. In a packed row or a decode batch that is some
neighbour's, so here the caller says which length each token belongs to.

Shapes: T tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from lora_bridge.models.routing import wrapped_method


class RopeByLength:
    """A model's length-dependent rotary embeddings. Samples longer than `threshold` get other frequencies.

    Most models have none. Then `threshold` is None, and this does nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        rules = {module: own for module in model.modules() if (own := list(_length_rules(module)))}
        self._modules = list(rules)
        distinct = {rule for own in rules.values() for rule in own}
        self.threshold: int | None = min((threshold for _, threshold in distinct), default=None)
        self._has_one_step = distinct == {("longrope", self.threshold)}

    def effective_length(self, length: int) -> int:
        """Returns one number for all the lengths that get the same frequencies as `length`. It is 1 for short ones."""
        if self.threshold is None or length <= self.threshold:
            return 1
        return self.threshold + 1 if self._has_one_step else length

    @torch.no_grad()
    def forget_lengths(self, model: Any) -> None:
        """Runs one token through `model`, since dynamic scaling keeps its longest length until a short sample comes."""
        if self.threshold is not None and not self._has_one_step:
            model(input_ids=torch.ones(1, 1, dtype=torch.int64, device=model.device), use_cache=False)

    @contextmanager
    def using(self, lengths_T: ArrayLike) -> Iterator[None]:
        """Inside this context, each token of the one row is rotated as in a sample of its effective length."""
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(wrapped_method(module, "forward", partial(_by_length, np.asarray(lengths_T))))
            yield


def _length_rules(module: Any) -> Iterator[tuple[str, int]]:
    """Yields the type and length threshold of each longrope or dynamic scaling in a rotary embedding.

    A module may have one for each layer type.
    """
    kinds = getattr(module, "rope_type", None)
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = module.config.rope_parameters
            yield (
                kind,
                (parameters if layer_type is None else parameters[layer_type])["original_max_position_embeddings"],
            )
        elif isinstance(kind, str) and "dynamic" in kind:
            yield kind, module.original_max_seq_len


def _by_length(
    lengths_T: np.ndarray, forward: Callable, /, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """Calls the model's own embedding once for each length, with an extra position that tells it that length."""
    results: list[Tensor] = []
    for length in np.unique(lengths_T).tolist():
        # Dynamic scaling keeps its longest length until a short call resets it.
        forward(x, position_ids[:, :1] * 0, *args, **kwargs)
        tokens = torch.from_numpy(np.flatnonzero(lengths_T == length)).to(position_ids.device)
        parts = forward(x, F.pad(position_ids[:, tokens], (0, 1), value=length - 1), *args, **kwargs)
        results = results or [part.new_empty(1, len(lengths_T), *part.shape[2:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[:, tokens] = part[:, :-1]
    return tuple(results)
