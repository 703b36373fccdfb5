"""Runs a transformers model on one row of tokens from many sequences. The caller's patterns say which see which.

Shapes: T tokens; H hidden.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import (
    WINDOW_KEYS,
    AttentionLayer,
    AttentionPattern,
    read_windows,
    use_attention_patterns,
)
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.huggingface.mixers import use_recurrence_patterns
from lora_bridge.models.huggingface.recurrence import RecurrencePattern

# The entries of `config.layer_types` that a short input can check. Others, such as sparse attention, differ from plain
# attention only on long ones.
_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention", "linear_attention"}
_LAYER_TYPES |= {"mamba", "mlp", "moe"}
# A real window is thousands of tokens long, so for checks it is made this short.
_SHORT_WINDOW = 3


def use_patterns(model: Any) -> None:
    """Readies the model for `packed_forward`. From then on, any other call of it must be within `stock_attention`."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None)
    if unknown := sorted(set(layer_types or ()) - _LAYER_TYPES):
        raise UserError(f"{type(model).__name__} has {' and '.join(unknown)} layers")
    use_attention_patterns(model)
    use_recurrence_patterns(decoder_of(model))
    for block in _blocks_with_temperature(model):
        block.forward = partial(_with_temperature_by_position, block, block.forward)


def packed_forward(
    decoder: Any, token_ids_T: Tensor, positions_T: Tensor, attention: AttentionPattern, recurrence: RecurrencePattern
) -> Tensor:
    """Returns the [T, H] hidden states."""
    return decoder(
        input_ids=token_ids_T[None],
        position_ids=positions_T[None],
        use_cache=False,
        attention_pattern=attention,
        recurrence_pattern=recurrence,
        packed_positions=positions_T,  # Not every model hands `position_ids` on to its attention.
    ).last_hidden_state[0]


@contextmanager
def short_windows(model: Any) -> Iterator[None]:
    """Shortens the model's windows, chunks and steps of temperature, so that a check on a few tokens passes them."""
    settings = [(model.config.get_text_config(), key) for key in WINDOW_KEYS]
    settings += [(block, "floor_scale") for block in _blocks_with_temperature(model)]
    with ExitStack() as stack:
        stack.callback(read_windows, model)
        for owner, key in settings:
            if length := getattr(owner, key, None):
                stack.enter_context(_setting(owner, key, min(length, _SHORT_WINDOW)))
        read_windows(model)
        yield


def _blocks_with_temperature(model: Any) -> list[Any]:
    """Finds the attention layers that scale a query up with its position in place of rotating it, as Llama 4's do."""
    modules = decoder_of(model).modules()
    return [module for module in modules if getattr(module, "attn_temperature_tuning", False) and not module.use_rope]


def _with_temperature_by_position(block: Any, own_forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Scales the queries by their tokens' positions. The layer itself would count from the start of the row."""
    if (pattern := kwargs.get("attention_pattern")) is None or not block.attn_temperature_tuning:
        return own_forward(*args, **kwargs)
    scales_T = ((kwargs["packed_positions"] + 1) // block.floor_scale).float().log1p() * block.attn_scale + 1

    def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return pattern(layer, (query * scales_T[:, None]).to(query.dtype), key, value)

    with _setting(block, "attn_temperature_tuning", False):
        return own_forward(*args, **kwargs | {"attention_pattern": attend})


@contextmanager
def _setting(owner: Any, key: str, value: Any) -> Iterator[None]:
    before = getattr(owner, key)
    setattr(owner, key, value)
    try:
        yield
    finally:
        setattr(owner, key, before)
