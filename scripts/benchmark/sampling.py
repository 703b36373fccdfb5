"""Sampling with an adapter, beside transformers' `generate` with the same adapter in PEFT, and with none.

In the first case every answer runs to the limit. In the second the model ends its answers itself, so their lengths are
ragged, and there are four times as many as there are slots. `generate` takes those a batch at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from lora_bridge import LoraSpec
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.sampling.protocol import Decoding, Request
from scripts.benchmark.measure import Case, Options, Result, measure
from scripts.benchmark.models import PROBE, SMOLLM2, probe_logprobs, whole_model, with_ours, with_peft

_SPEC = LoraSpec(rank=8)
_SLOTS, _GROUP_SIZE = 32, 8
_TOPICS = ("France", "Japan", "Egypt", "Brazil")
_QUESTIONS = (
    "What is the capital of {}?",
    "Which language do people speak in {}?",
    "Name a famous dish from {}.",
    "In one sentence, what is {} known for?",
)


@dataclass(frozen=True)
class _Work:
    num_prompts: int
    limit: int
    stops: bool

    def prompts(self, tokenizer: Any) -> list[list[int]]:
        questions = [question.format(topic) for topic in _TOPICS for question in _QUESTIONS][: self.num_prompts]
        chats = [[{"role": "user", "content": question}] for question in questions]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def cases(options: Options) -> Iterator[Case]:
    if options.random_weights:
        return
    for label, work in (("32x128", _Work(4, 128, stops=False)), ("128 ragged on 32 slots", _Work(16, 256, stops=True))):
        stock = {"generate-peft": partial(_generate, True, work), "generate-base": partial(_generate, False, work)}
        yield Case(f"sampling SmolLM2 {label}", {"ours": partial(_ours, work), **stock})


def _ours(work: _Work, options: Options) -> Result:
    model, tokenizer = whole_model(SMOLLM2, options), AutoTokenizer.from_pretrained(SMOLLM2)
    with_ours(model, _SPEC)
    engine = TransformersEngine(model, EngineSettings(sampling_batch_size=_SLOTS))
    prompts = enumerate(work.prompts(tokenizer))
    requests = [Request(np.array(ids), range(index * _GROUP_SIZE, (index + 1) * _GROUP_SIZE)) for index, ids in prompts]
    decoding = Decoding(work.limit, frozenset([tokenizer.eos_token_id] if work.stops else []))
    result = _timed(lambda: sum(len(c.token_ids) for g in engine.sample(requests, decoding) for c in g), options)
    (probe,) = engine.forward([Sample(PROBE, np.arange(len(PROBE)) > 0)])
    result.check = {"policy": probe.logprobs.tolist()}
    return result


def _generate(adapted: bool, work: _Work, options: Options) -> Result:
    model, tokenizer = whole_model(SMOLLM2, options), AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = with_peft(model, _SPEC).eval() if adapted else model
    rows = [ids for ids in work.prompts(tokenizer) for _ in range(_GROUP_SIZE)]
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": work.limit}
    settings["min_new_tokens"] = 0 if work.stops else work.limit

    def sample() -> int:
        torch.manual_seed(0)
        num_tokens = 0
        for start in range(0, len(rows), _SLOTS):
            batch = tokenizer.pad({"input_ids": rows[start : start + _SLOTS]}, return_tensors="pt").to(options.device)
            is_stop = model.generate(**batch, **settings)[:, batch.input_ids.shape[1] :] == tokenizer.eos_token_id
            num_tokens += int((is_stop.cumsum(1) - is_stop.long() == 0).sum())  # up to the first stop token
        return num_tokens

    result = _timed(sample, options)
    if adapted:
        result.check = {"policy": probe_logprobs(model)}
    return result


def _timed(sample: Callable[[], int], options: Options) -> Result:
    """Times `sample`, which returns its number of tokens. Contestants draw different answers, so rates are compared."""
    counts: list[int] = []
    result = measure(lambda: counts.append(sample()), options)
    result.metrics = {"tokens": counts[-1], "tokens/s": counts[-1] / float(np.median(result.seconds))}
    return result
