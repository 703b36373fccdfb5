"""A GRPO step on the work of the smollm2-grpo-cpu recipe, against TRL's GRPOTrainer with PEFT. No recompute.

Both get the same prompts in the same order, and the same starting adapter, loss and reward. Each samples its own
completions, so the check is on the starting policy; tests/tasks/grpo compares the gradients.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import numpy as np

from lora_bridge.data.generated import generated_rows
from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.engine import TransformersEngine
from scripts.benchmark.measure import Case, Options, Result, measure, start_memory_peak
from scripts.benchmark.models import GRANITE, PROBE, SMOLLM2, probe_logprobs, whole_model, with_ours, with_peft
from scripts.benchmark.trl_runs import time_steps, trainer_settings

# TRL holds every row's prompt and activations at once, so Granite's step is split to leave room on a 24 GB machine.
_MICRO_BATCHES = {SMOLLM2: 1, GRANITE: 4}


def cases(options: Options) -> Iterator[Case]:
    if find_spec("trl") and not options.random_weights:
        for label, name in (("SmolLM2", SMOLLM2), ("Granite", GRANITE)):
            yield Case(f"grpo {label} 4x8 rank=8", {"ours": partial(_ours, name), "trl": partial(_trl, name)})


def _recipe(name: str, folder: str) -> Any:
    from lora_bridge.recipe import load_recipe  # needs pydantic, which the other cases do without

    return load_recipe("smollm2-grpo-cpu", [f"model.path={name}", f"output_dir={folder}", "data.shuffle=false"])


def _ours(name: str, options: Options) -> Result:
    from lora_bridge.planning.settings import engine_settings
    from lora_bridge.trainer.building import build_task

    model, steps = whole_model(name, options), count(1)
    peak = start_memory_peak(options.device)
    with tempfile.TemporaryDirectory() as folder, closing(build_task(recipe := _recipe(name, folder))) as task:
        with_ours(model, recipe.lora_spec())
        engine = TransformersEngine(model, engine_settings(recipe))
        (probe,) = engine.forward([Sample(PROBE, np.arange(len(PROBE)) > 0)])
        task.start(engine)

        def step() -> None:
            task.train_step(next(steps), recipe.train.lr)

        return Result(measure(step, options).seconds, peak(), {"starting policy": probe.logprobs.tolist()})


def _trl(name: str, options: Options) -> Result:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from lora_bridge.rewards.checkers import last_number

    def reward(completions: list, answer: list[str], **_: Any) -> list[float]:
        return [float(last_number(c[0]["content"], label)) for c, label in zip(completions, answer, strict=True)]

    model = whole_model(name, options)
    peak = start_memory_peak(options.device)
    with tempfile.TemporaryDirectory() as folder:
        recipe = _recipe(name, folder)
        model = with_peft(model, recipe.lora_spec())
        probe = probe_logprobs(model)
        rows = generated_rows(recipe.data.path, "train")
        chats = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
        settings = GRPOConfig(
            folder,
            per_device_train_batch_size=recipe.train.batch_size * recipe.grpo.group_size // _MICRO_BATCHES[name],
            gradient_accumulation_steps=_MICRO_BATCHES[name],
            num_generations=recipe.grpo.group_size,
            max_completion_length=recipe.rollout.max_new_tokens,
            learning_rate=recipe.train.lr,
            lr_scheduler_type="constant",
            loss_type=recipe.grpo.loss,
            beta=recipe.grpo.kl_coef,
            shuffle_dataset=False,
            **trainer_settings(options),
        )
        trainer = GRPOTrainer(model, reward, args=settings, train_dataset=Dataset.from_list(chats))
        return Result(time_steps(trainer, options), peak(), {"starting policy": probe})
