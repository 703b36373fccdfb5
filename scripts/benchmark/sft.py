"""SFT on Granite with rows as ragged as GSM8K's, four to a step, against TRL's SFTTrainer with PEFT. No recompute."""

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import torch

from lora_bridge import LoraSpec
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from scripts.benchmark.measure import Case, Options, Result, measure, start_memory_peak
from scripts.benchmark.models import GRANITE, whole_model, with_ours, with_peft
from scripts.benchmark.trl_runs import time_steps, trainer_settings

_SPEC = LoraSpec(rank=16, targets=["attention", "experts"])
_LR = 1e-5
# Prompt and answer tokens, spread about GSM8K's means under Granite's template. Every step has the same four rows.
_ROWS = ((105, 70), (118, 105), (130, 130), (160, 185))


def cases(options: Options) -> Iterator[Case]:
    if find_spec("trl"):
        yield Case("sft Granite 4 ragged rows rank=16", {"ours": _ours, "trl": _trl}, sum(map(sum, _ROWS)))


def _samples() -> list[Sample]:
    random = np.random.default_rng(0)
    return [Sample(random.integers(100, 40_000, size=p + a), np.arange(p + a) >= p) for p, a in _ROWS]


def _ours(options: Options) -> Result:
    model, samples = whole_model(GRANITE, options), _samples()
    peak = start_memory_peak(options.device)
    settings = EngineSettings(micro_batch_size=len(samples))
    with_ours(model, _SPEC)
    engine = TransformersEngine(model, settings)
    num_tokens = sum(sample.num_supervised for sample in samples)

    def step() -> dict[str, torch.Tensor]:
        scores = engine.forward_backward(samples, lambda _, logprobs: -logprobs.sum() / num_tokens).scores
        loss = -torch.cat([score.logprobs for score in scores]).mean()
        return {"loss": loss, "gradient norm": torch.tensor(engine.optim_step(_LR))}

    result = measure(step, options)
    result.peak_bytes = peak()
    return result


def _trl(options: Options) -> Result:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = whole_model(GRANITE, options), AutoTokenizer.from_pretrained(GRANITE)
    peak = start_memory_peak(options.device)
    rows = [
        {"input_ids": s.token_ids.tolist(), "completion_mask": s.supervised.astype(int).tolist()} for s in _samples()
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            per_device_train_batch_size=len(rows),
            learning_rate=_LR,
            completion_only_loss=True,
            **trainer_settings(options),
        )
        data = Dataset.from_list(rows)
        trainer = SFTTrainer(with_peft(model, _SPEC), settings, train_dataset=data, processing_class=tokenizer)
        seconds = time_steps(trainer, options)
    first = trainer.state.log_history[0]
    check = {"loss": [first["loss"]], "gradient norm": [first["grad_norm"]]}
    return Result(seconds, peak(), check)
