"""A small recipe, and ways to look at what a run of it leaves."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from lora_bridge.recipe import load_recipe
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.trainer.run import run_recipe
from tests.tiny_models import relative_error, tiny_model

RECIPE = """
engine: transformers
model: {path: model, dtype: float32}
lora: {rank: 3, alpha: 6, targets: [attention, experts]}
data: {path: "generated:mixed"}
train: {steps: 6, batch_size: 3, micro_batch_size: 2, lr: 1e-2, warmup_steps: 2, weight_decay: 0.1, save_every: 2}
"""
# Differs between nearly any two answers, so that no group is flat.
REWARD = """
def spread(completion, **_):
    return sum(map(ord, completion)) % 97 / 97
"""


def save_model(folder, family="qwen3_moe", **changes):
    tokenizer = byte_tokenizer()
    tiny_model(family, eos_token_id=tokenizer.eos_token_id, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_recipe(folder):
    save_model(folder / "model")
    (folder / "tiny.yaml").write_text(RECIPE)
    (folder / "reward.py").write_text(REWARD)
    return folder / "tiny.yaml"


def grpo_overrides(recipe_file, initial_adapter):
    """A warm start, so that the KL reference is an adapter and must be saved."""
    reward = f"grpo.reward={recipe_file.parent / 'reward.py'}:spread"
    sizes = ("train.batch_size=2", "grpo.group_size=2", "rollout.max_new_tokens=4")
    return ("task=grpo", reward, "grpo.kl_coef=0.1", f"lora.init_from={initial_adapter}", *sizes)


class Run:
    """One output_dir. Overrides given here hold for every start."""

    def __init__(self, recipe_file, folder, *overrides):
        self.recipe_file, self.folder, self.overrides = recipe_file, Path(folder), overrides

    def arguments(self, *overrides):
        return ["--recipe", str(self.recipe_file), f"output_dir={self.folder}", *self.overrides, *overrides]

    def recipe(self, *overrides):
        return load_recipe(self.recipe_file, self.arguments(*overrides)[2:])

    def train(self, *overrides, status=0):
        assert run_recipe(self.recipe(*overrides)) == status
        return self

    def lines(self, name="metrics.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def column(self, name):
        return [line.get(name) for line in self.lines()]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def checkpoint(self, step):
        return self.folder / "checkpoints" / f"step-{step:06d}"

    def adapter(self):
        return load_file(self.folder / "adapter" / "adapter_model.safetensors")

    def best_step(self):
        return json.loads((self.folder / "best" / "training.json").read_text())["step"]

    def state(self):
        """Every tensor of the final adapter and of the last step's checkpoint."""
        files = self.checkpoint(self.column("step")[-1]).glob("*.safetensors")
        return self.adapter() | {f"{path.name}:{key}": x for path in files for key, x in load_file(path).items()}

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("[!.]*") if path.is_file()}


def assert_identical(run, expected):
    for name in ("step", "loss", "grad_norm", "lr", "tokens", "reward", "kl"):
        assert run.column(name) == expected.column(name), name
    ours, theirs = run.state(), expected.state()
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []
    assert all(tensor.any() for tensor in ours.values())


def assert_close(run, expected, tolerance=1e-4):
    assert run.column("step") == expected.column("step")
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(run.column(name), expected.column(name), rtol=tolerance, atol=0)
    ours, theirs = run.state(), expected.state()
    assert ours.keys() == theirs.keys()
    errors = {key: relative_error(ours[key], theirs[key]) for key in ours}
    assert max(errors.values()) < tolerance, max(errors.items(), key=lambda item: item[1])
    return max(errors.values())
