"""Checks a task's rows against the model's config: its embedding's size and its number of positions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from lora_bridge.console import log
from lora_bridge.data.mixture import Mixture
from lora_bridge.engines.huggingface.loading import load_config
from lora_bridge.errors import UserError
from lora_bridge.tasks.protocol import TaskContext

# These kinds of RoPE scaling stretch the positions, and a config need not have its own count raised to match.
_STRETCHING = ("yarn", "linear", "dynamic")


def check_rows_fit(
    context: TaskContext,
    train: Mixture[Any],
    held_out: Mixture[Any] | None,
    *,
    max_new_tokens: int = 0,
    limit: str = "rollout.max_new_tokens",
    longest_sequence: Callable[[Any], int] | None = None,
) -> None:
    """Refuses a token id that the embedding lacks, and warns of rows longer than the model's context.

    A row's length includes `max_new_tokens` for its completion, which the recipe key `limit` sets. If a row holds
    several sequences, `longest_sequence` gives the length that counts.
    """
    config = load_config(context.source).get_text_config()
    positions = num_positions(config)
    for name, rows in (("training", train), ("held-out", held_out)):
        if rows is None:
            continue
        token, where = rows.largest_token()
        if token >= config.vocab_size:
            raise UserError(
                f"{where}: the token {context.tokenizer.convert_ids_to_tokens(token)!r} has the id {token}, and the "
                f"model's embedding has {config.vocab_size} rows. Use the model's own tokenizer and chat template, or "
                "resize its embedding and save it again."
            )
        lengths = rows.lengths() + max_new_tokens
        if positions and longest_sequence:
            suspects = np.flatnonzero(lengths > positions).tolist()
            lengths = np.array([longest_sequence(rows[index]) for index in suspects])
        if positions and (count := int((lengths > positions).sum())):
            verb = f"would, with {limit}={max_new_tokens}, pass" if max_new_tokens else "pass"
            keys = f"{limit} or data.max_length" if max_new_tokens else "data.max_length"
            log(
                f"warning: {count:,} {name} rows {verb} the model's {positions} positions, with up to {lengths.max()} "
                f"tokens. The model was not trained for such lengths. Lower {keys}."
            )


def num_positions(config: PreTrainedConfig) -> int | None:
    """Returns the longest sequence that a text model is configured for, if its config says."""
    positions = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if positions and rope.get("rope_type") in _STRETCHING and rope.get("factor"):
        return max(positions, int(rope["factor"] * (rope.get("original_max_position_embeddings") or positions)))
    return positions
