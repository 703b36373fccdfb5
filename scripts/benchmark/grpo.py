"""Seconds per GRPO step, ours or TRL's, on the work of the smollm2-grpo-cpu recipe.

    python -m scripts.benchmark.grpo --contestant ours|trl [--model NAME] [--steps N]

Both get the same prompts in the same order, and the same adapter shape, loss, reward and dtype; neither recomputes.
Each samples its own completions. The last line printed is JSON: the seconds of each step after one of warm-up, and the
peak memory of the GPU, or else of the process.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from typing import Any

import torch

from lora_bridge.recipe import load_recipe
from lora_bridge.recipe.schema import Recipe


def run_ours(recipe: Recipe) -> list[float]:
    """The time at the end of each step."""
    from lora_bridge.training.building import build_engine, build_task

    ends = []
    with closing(build_task(recipe)) as task:
        task.start(build_engine(recipe, "transformers"))
        for step in range(1, recipe.train.steps + 1):
            print(task.train_step(step, recipe.train.lr).metrics)
            ends.append(_now())
    return ends


def run_trl(recipe: Recipe) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from lora_bridge.data.generated import generated_rows
    from lora_bridge.rewards.checkers import last_number

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(_now())

    def reward(completions: list, answer: list[str], **_: Any) -> list[float]:
        return [float(last_number(c[0]["content"], label)) for c, label in zip(completions, answer, strict=True)]

    rows = generated_rows(recipe.data.path, "train")
    chats = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
    settings = GRPOConfig(
        output_dir=recipe.output_dir,
        model_init_kwargs={"dtype": recipe.model.dtype},
        bf16=recipe.model.dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        max_steps=recipe.train.steps,
        per_device_train_batch_size=recipe.train.batch_size * recipe.grpo.group_size,
        num_generations=recipe.grpo.group_size,
        max_completion_length=recipe.rollout.max_new_tokens,
        learning_rate=recipe.train.lr,
        lr_scheduler_type="constant",
        loss_type=recipe.grpo.loss,
        beta=recipe.grpo.kl_coef,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=recipe.model.path,
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list(chats),
        peft_config=LoraConfig(r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()
    return ends


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    contestants = {"ours": run_ours, "trl": run_trl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contestant", choices=contestants, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"model.path={arguments.model}", f"model.dtype={arguments.dtype}", f"output_dir={folder}"]
        overrides += [f"train.steps={arguments.steps + 1}", "data.shuffle=false"]
        ends = contestants[arguments.contestant](load_recipe("smollm2-grpo-cpu", overrides))
    print(json.dumps({"seconds": [end - start for start, end in pairwise(ends)], "peak_bytes": _peak_bytes()}))


if __name__ == "__main__":
    main()
