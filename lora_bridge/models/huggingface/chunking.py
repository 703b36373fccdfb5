"""Runs a layer's experts on a chunk of tokens at a time, since each token becomes K rows there, and wide ones.

Shapes: N tokens; K experts per token; H hidden.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def in_token_chunks(
    run: Callable[..., Tensor], chunk_tokens: int | None, hidden_NH: Tensor, chosen_NK: Tensor, gates_NK: Tensor
) -> Tensor:
    """Returns what `run` gives for all the tokens. Backward recomputes each chunk, so only one's rows exist at once."""
    if chunk_tokens is None or len(hidden_NH) <= chunk_tokens:
        return run(hidden_NH, chosen_NK, gates_NK)
    if torch.is_grad_enabled():
        run = partial(checkpoint, run, use_reentrant=False)
    chunks = (tensor.split(chunk_tokens) for tensor in (hidden_NH, chosen_NK, gates_NK))
    return torch.cat([run(*chunk) for chunk in zip(*chunks, strict=True)])
