"""A whole model's training step on sequences of equal length: forward, loss, backward and AdamW."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lora_bridge import LoraSpec
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from scripts.benchmark.measure import Case, Options, Result, measure
from scripts.benchmark.models import GPT_OSS, GRANITE, QWEN3_5_MOE, random_model, whole_model, with_ours, with_peft

_LR = 1e-5
_SMALL_VOCABULARY = 1024


@dataclass(frozen=True)
class _Work:
    model: str
    rank: int
    length: int
    micro_batch_size: int
    micro_batches: int = 1
    recompute: bool = False
    packed: bool = False
    only_layer: str | None = None  # Cuts the model to one layer of this type, with a small vocabulary.

    @property
    def spec(self) -> LoraSpec:
        return LoraSpec(rank=self.rank, targets=["all-linear"] if self.only_layer else ["attention", "experts"])

    def build(self, options: Options) -> Any:
        if self.only_layer:
            changes = {"num_hidden_layers": 1, "layer_types": [self.only_layer], "vocab_size": _SMALL_VOCABULARY}
            return random_model(self.model, options, packed=False, **changes)
        is_real = self.model == GRANITE
        return whole_model(self.model, options) if is_real else random_model(self.model, options, packed=self.packed)

    def few_repeats(self, options: Options) -> Options:
        return replace(options, repeats=min(options.repeats, 5)) if self.model == GPT_OSS else options

    def token_ids(self) -> np.ndarray:
        shape = (self.micro_batches, self.micro_batch_size, self.length)
        return np.random.default_rng(0).integers(_SMALL_VOCABULARY if self.only_layer else 40_000, size=shape)


def cases(options: Options) -> Iterator[Case]:
    granite = _Work(GRANITE, rank=16, length=256, micro_batch_size=2)
    stock = {"peft": partial(_stock, True, granite), "frozen": partial(_stock, False, granite)}
    yield Case("step Granite 2x256 rank=16", {"ours": partial(_ours, granite), **stock}, 512)
    for layer_type in ("linear_attention", "full_attention"):
        for rows in (2, 8):
            layer = _Work(QWEN3_5_MOE, rank=16, length=512, micro_batch_size=rows, only_layer=layer_type)
            contestants = {"ours": partial(_ours, layer), "peft": partial(_stock, True, layer)}
            yield Case(f"step Qwen3.5-35B-A3B one {layer_type} layer {rows}x512 rank=16", contestants, rows * 512)
    if options.device.type == "cuda":
        work = partial(_Work, GPT_OSS, rank=32, length=2048)
        large = {
            "ours": partial(_ours, work(micro_batch_size=2, micro_batches=2)),
            "ours-recompute": partial(_ours, work(micro_batch_size=4, recompute=True)),
            "ours-mxfp4": partial(_ours, work(micro_batch_size=2, micro_batches=2, packed=True)),
            "ours-mxfp4-recompute": partial(_ours, work(micro_batch_size=4, recompute=True, packed=True)),
            # Without recompute PEFT keeps a merged copy of every expert: 38 GB more.
            "peft": partial(_stock, True, work(micro_batch_size=2, micro_batches=2, recompute=True)),
        }
        yield Case("step gpt-oss-20b 4x2048 rank=32", large, 4 * 2048)


def _ours(work: _Work, options: Options) -> Result:
    settings = EngineSettings(micro_batch_size=work.micro_batch_size, recompute=work.recompute)
    model = work.build(options)
    weights = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    with_ours(model, work.spec)
    engine = TransformersEngine(model, settings)
    samples = [Sample(ids, np.arange(work.length) > 0) for ids in work.token_ids().reshape(-1, work.length)]
    num_tokens = sum(sample.num_supervised for sample in samples)

    def step() -> dict[str, torch.Tensor] | None:
        scores = engine.forward_backward(samples, lambda _, logprobs: -logprobs.sum() / num_tokens).scores
        loss, norm = -torch.cat([score.logprobs for score in scores]).mean(), torch.tensor(engine.optim_step(_LR))
        return None if work.packed else {"loss": loss, "gradient norm": norm}

    result = measure(step, work.few_repeats(options))
    result.metrics["frozen MB"] = weights / 1e6
    return result


def _stock(adapted: bool, work: _Work, options: Options) -> Result:
    model = work.build(options).train()
    if work.recompute:
        model.gradient_checkpointing_enable()
    if adapted:
        model = with_peft(model, work.spec)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=_LR, weight_decay=0, fused=True)
    else:
        model.enable_input_require_grads()
    batches = torch.from_numpy(work.token_ids()).to(options.device)

    def step() -> dict[str, torch.Tensor] | None:
        total = torch.zeros((), device=options.device)
        for ids in batches:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss / len(batches)
            loss.backward()
            total += loss.detach()
        if not adapted:
            return None
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": total, "gradient norm": norm}

    return measure(step, work.few_repeats(options))
