"""A DPO step on Granite, of two pairs as long as GSM8K's rows, against TRL's DPOTrainer with PEFT. No recompute.

Both sides score the reference, which is the base with the adapter off, in every step.
"""

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from lora_bridge import LoraSpec
from lora_bridge.data.pairs import Pair
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.tasks.dpo.learner import learn
from scripts.benchmark.measure import Case, Options, Result, measure, start_memory_peak
from scripts.benchmark.models import GRANITE, whole_model, with_ours, with_peft
from scripts.benchmark.trl_runs import time_steps, trainer_settings

_SPEC = LoraSpec(rank=16, targets=["attention", "experts"])
_LR = 1e-5
# It changes no work. A small one keeps bf16's rounding, summed over a long answer, out of the check.
_BETA = 1e-3
# The tokens of a prompt, its chosen answer and its rejected one. Every step has the same pairs.
_ROWS = ((105, 70, 105), (160, 185, 130))
# The values that both sides must agree on, by our names and TRL's.
_CHECKED = {"loss": "loss", "grad_norm": "grad_norm", "logprob_chosen": "logps/chosen"}


def cases(options: Options) -> Iterator[Case]:
    if find_spec("trl"):
        tokens = sum(2 * prompt + chosen + rejected for prompt, chosen, rejected in _ROWS)
        yield Case("dpo Granite 2 ragged pairs rank=16", {"ours": _ours, "trl": _trl}, tokens)


def _rows() -> list[dict[str, list[int]]]:
    random = np.random.default_rng(0)
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [
        {name: random.integers(100, 40_000, size=size).tolist() for name, size in zip(names, sizes, strict=True)}
        for sizes in _ROWS
    ]


def _sample(prompt: list[int], answer: list[int]) -> Sample:
    return Sample(np.array(prompt + answer), np.arange(len(prompt + answer)) >= len(prompt))


def _ours(options: Options) -> Result:
    model = whole_model(GRANITE, options)
    pairs = [Pair(*(_sample(row["prompt_ids"], row[f"{side}_ids"]) for side in Pair._fields)) for row in _rows()]
    peak = start_memory_peak(options.device)
    with_ours(model, _SPEC)
    engine = TransformersEngine(model, EngineSettings(micro_batch_size=2 * len(pairs)))

    def step() -> dict[str, torch.Tensor]:
        metrics = learn(engine, pairs, None, _BETA, _LR)
        return {name: torch.tensor(metrics[name]) for name in _CHECKED}

    result = measure(step, options)
    result.peak_bytes = peak()
    return result


def _trl(options: Options) -> Result:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
            return dataset

    model = whole_model(GRANITE, options)
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    peak = start_memory_peak(options.device)
    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(
            folder, per_device_train_batch_size=len(_ROWS), learning_rate=_LR, beta=_BETA, **trainer_settings(options)
        )
        adapted = with_peft(model, _SPEC)
        trainer = OnTokens(adapted, args=settings, train_dataset=Dataset.from_list(_rows()), processing_class=tokenizer)
        if "ref" in adapted.peft_config:  # TRL copies a loaded adapter as its reference, which is slower than the base.
            adapted.delete_adapter("ref")
        seconds = time_steps(trainer, options)
    first = trainer.state.log_history[0]
    return Result(seconds, peak(), {ours: [first[theirs]] for ours, theirs in _CHECKED.items()})
