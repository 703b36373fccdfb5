"""The start-up comparisons of our forward pass and samplers with the model's own, one suspect at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_bridge.data.sample import Sample
from lora_bridge.engines.logprobs import OutputHead
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import stock_attention
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.huggingface.mixers import check_mixers
from lora_bridge.models.huggingface.packed import short_windows
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.sampling.protocol import Decoding, Request, Sampler, as_sample

# The engine's log-probabilities for these samples in one pack, when each starts at the given position.
PackedForward = Callable[[Sequence[Sample], int], Tensor]

# Long enough that a few flipped experts cannot move the median of a sample's errors.
_SHORT, _LONG = 16, 32


@torch.no_grad()
def check_forward(model: PreTrainedModel, head: OutputHead, rope: RopeByLength, packed: PackedForward) -> None:
    """Raises if the model computes something other than packing and the chunked loss assume, and names the part."""
    short, long = (_supervised(ids) for ids in np.split(_token_ids(model, _SHORT + _LONG), [_SHORT]))

    def compare(samples: Sequence[Sample], part: str, start: int = 0) -> None:
        parts = packed(samples, start).split([sample.num_supervised for sample in samples])
        for sample, ours in zip(samples, parts, strict=True):
            _require(model, ours, _own_logprobs(model, rope, sample, start), part)

    check_mixers(decoder_of(model))
    check_head(model, head)
    compare([short], "its attention differs from plain causal attention")
    neighbour = _supervised(long.token_ids[:12])
    influence_T = _influence(model, lambda: packed([neighbour, short], 0)[neighbour.num_supervised :])[0]
    if (influence_T[: neighbour.num_supervised] > 0).any():
        raise UserError(f"in {type(model).__name__}, one sample changes another's result when packed")
    with short_windows(model):
        compare([long], "its sliding windows or chunks differ from those that its masks describe")
        branch = _supervised(np.concatenate([short.token_ids[:5], long.token_ids[:11]]))
        compare([neighbour, branch, short], "a sample's result depends on its place when packed")
        if rope.threshold is not None:
            start = max(0, rope.threshold - _SHORT)  # so that only the long sample passes the threshold
            samples = [long, _supervised(short.token_ids[: rope.threshold])]
            compare(samples, "its rotary embedding treats long samples in an unknown way", start)


@torch.no_grad()
def check_head(model: PreTrainedModel, head: OutputHead) -> None:
    """Raises unless `head` turns the decoder's hidden states into the model's logits."""
    inputs = _inputs(model, _token_ids(model, _SHORT))
    with stock_attention(model):
        logits, hidden = model(**inputs).logits[0].float(), decoder_of(model)(**inputs).last_hidden_state[0]
    # A cap changes the largest logits most.
    likeliest = logits.argmax(1, keepdim=True)
    ours, expected = head.logits(hidden).gather(1, likeliest), logits.gather(1, likeliest)
    _require(model, ours, expected, "its output head changes logits in an unknown way")


def check_causal(model: PreTrainedModel) -> None:
    """Refuses a model in which a prediction can see the token that it predicts."""
    inputs, half = _inputs(model, _token_ids(model, _SHORT)), _SHORT // 2
    influence_T = _influence(model, lambda: model(**inputs).logits[0, :half].amax(1))[0]
    if (influence_T[half:] > 0).any():
        raise UserError(
            f"{type(model).__name__} is not a causal language model: its tokens see those after them, so it cannot "
            "learn to predict the next one. Choose a decoder, or use `inject` in a trainer of your own."
        )


@torch.no_grad()
def check_sampler(model: PreTrainedModel, rope: RopeByLength, sampler: Sampler) -> None:
    """Raises unless a group and a shorter prompt beside it get the log-probabilities of an uncached forward pass."""
    short, long = np.split(_token_ids(model, 8), [2])
    requests = [Request(long, [0, 1]), Request(short, [2])]
    for request, group in zip(requests, sampler.sample(requests, Decoding(4, frozenset())), strict=True):
        for completion in group:
            expected = _own_logprobs(model, rope, as_sample(request.token_ids, completion))
            ours = torch.from_numpy(completion.logprobs).to(expected.device)
            # Sampled tokens are likely ones, so their own log-probabilities are no measure of rounding.
            scale = math.log(_vocabulary_size(model))
            _require(model, ours, expected, "decoding from a cache differs from the forward pass", scale)


def _require(model: PreTrainedModel, ours: Tensor, expected: Tensor, part: str, scale: float | None = None) -> None:
    # bf16 rounding can flip an expert, so there this finds only gross faults.
    is_exact = model.get_input_embeddings().weight.dtype.itemsize >= 4
    tolerance = 1e-3 if is_exact else 0.1 * (scale or float(expected.abs().mean()))
    has_own_nan = (ours.isnan() & ~expected.isnan()).any()  # which would pass any comparison
    if has_own_nan or (ours - expected).abs().median() > tolerance:
        raise UserError(f"in {type(model).__name__}, {part}")


def _influence(model: PreTrainedModel, compute: Callable[[], Tensor]) -> Tensor:
    """Returns how much each input token affects what `compute` returns, as [rows, tokens].

    It is the size of a gradient. That is exactly zero for a token with no effect, so rounding cannot hide a small one.
    """
    with torch.inference_mode(False), torch.enable_grad(), _embedded_tokens(model) as embedded:
        (gradient,) = torch.autograd.grad(compute().sum(), embedded[:1])
    return gradient.abs().amax(-1)


@contextmanager
def _embedded_tokens(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yields a list that gets the output of the embeddings, as a leaf that takes a gradient."""
    leaves: list[Tensor] = []

    def make_leaf(module: torch.nn.Module, inputs: tuple, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with model.get_input_embeddings().register_forward_hook(make_leaf):
        yield leaves


def _own_logprobs(model: PreTrainedModel, rope: RopeByLength, sample: Sample, start: int = 0) -> Tensor:
    inputs = _inputs(model, sample.token_ids)
    if start:
        inputs["position_ids"] = torch.arange(start, start + len(sample), device=model.device)[None]
    with stock_attention(model):
        rope.forget_lengths(model)
        logprobs = model(**inputs).logits[0, :-1].float().log_softmax(1)
    return logprobs.gather(1, inputs["input_ids"].T[1:]).squeeze(1)[-sample.num_supervised :]


def _vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_output_embeddings().weight)


def _token_ids(model: PreTrainedModel, count: int) -> np.ndarray:
    return np.arange(3, 3 + count) * 7 % _vocabulary_size(model)


def _supervised(token_ids: np.ndarray) -> Sample:
    return Sample(token_ids, np.arange(len(token_ids)) > 0)


def _inputs(model: PreTrainedModel, token_ids: np.ndarray) -> dict:
    return {"input_ids": torch.from_numpy(token_ids).long().to(model.device)[None], "use_cache": False}
