"""The start-up comparison of the engine's packed forward pass with the model's own, one suspect at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_bridge.data.sample import Sample
from lora_bridge.engines.logprobs import OutputHead
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import read_windows, stock_attention
from lora_bridge.models.huggingface.rope import RopeByLength

# The engine's log-probabilities for these samples in one pack, when each starts at the given position.
PackedForward = Callable[[Sequence[Sample], int], Tensor]

# A real window is thousands of tokens long, so for the check it is made this short.
_WINDOW = 3
# Long enough that a few flipped experts cannot move the median of a sample's errors.
_SHORT, _LONG = 16, 32


@torch.no_grad()
def check_forward(model: PreTrainedModel, head: OutputHead, rope: RopeByLength, packed: PackedForward) -> None:
    """Refuses a model that computes something other than packing and the chunked loss assume, and names the part."""
    token_ids = np.arange(3, 3 + _SHORT + _LONG) * 7 % len(head.weight_VH)
    short, long = (Sample(ids, np.arange(len(ids)) > 0) for ids in np.split(token_ids, [_SHORT]))
    is_exact = head.weight_VH.dtype.itemsize >= 4

    def require(ours: Tensor, expected: Tensor, part: str) -> None:
        # bf16 rounding can flip an expert, so there this finds only gross faults.
        tolerance = 1e-3 if is_exact else 0.1 * float(expected.abs().mean())
        if (ours - expected).abs().median() > tolerance:
            raise UserError(
                f"This engine cannot train {type(model).__name__}: {part}, so its log-probabilities would be wrong. "
                "Use `inject` in a trainer of your own."
            )

    def compare(samples: Sequence[Sample], part: str, start: int = 0) -> None:
        parts = packed(samples, start).split([sample.num_supervised for sample in samples])
        for sample, ours in zip(samples, parts, strict=True):
            inputs = _inputs(sample, start, model.device)
            with stock_attention(model):
                if rope.threshold is not None:  # dynamic RoPE keeps its longest length until a short sample comes
                    model(input_ids=inputs["input_ids"][:, :1], use_cache=False)
                logprobs = model(**inputs).logits[0, :-1].float().log_softmax(1)
            require(ours, logprobs.gather(1, inputs["input_ids"].T[1:]).squeeze(1), part)

    with stock_attention(model):
        inputs = _inputs(short, 0, model.device)
        logits, hidden = model(**inputs).logits[0].float(), model.base_model(**inputs).last_hidden_state[0]
    # A cap changes the largest logits most.
    likeliest = logits.argmax(1, keepdim=True)
    require(
        head.logits(hidden).gather(1, likeliest),
        logits.gather(1, likeliest),
        "its output head scales or caps logits in an unknown way",
    )
    compare([short], "its attention differs from plain causal attention")
    with _short_windows(model):
        compare([long], "its sliding windows differ from those that its masks describe")
        compare([_start_of(long, 12), short], "one sample changes another's result when packed")
        if rope.threshold is not None:
            start = max(0, rope.threshold - _SHORT)  # so that only the long sample passes the threshold
            compare(
                [long, _start_of(short, rope.threshold)],
                "its rotary embedding treats long samples in an unknown way",
                start,
            )


def _start_of(sample: Sample, length: int) -> Sample:
    return Sample(sample.token_ids[:length], sample.supervised[:length])


def _inputs(sample: Sample, start: int, device: torch.device) -> dict:
    positions = torch.arange(start, start + len(sample), device=device)
    return {
        "input_ids": torch.from_numpy(sample.token_ids).to(device)[None],
        "position_ids": positions[None],
        "use_cache": False,
    }


@contextmanager
def _short_windows(model: PreTrainedModel) -> Iterator[None]:
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if not window:
        yield
        return
    try:
        config.sliding_window = min(window, _WINDOW)
        read_windows(model)
        yield
    finally:
        config.sliding_window = window
        read_windows(model)
