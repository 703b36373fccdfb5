"""The runs whose results are pinned. `record.py` makes them with the release, and the tests with this checkout.

Only the public surface is used, so that this folder runs unchanged against both.
"""

import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

from lora_bridge.cli import main
from tests.support.ranks import HAS_BRIDGE, TRANSFORMERS, Ranks

FIXTURES = Path(__file__).parent / "fixtures"
FAMILIES = ("gpt_oss", "qwen3_moe")
STEPS = 6
STORED_STEPS = 3
# The stored runs, which stopped after STORED_STEPS. The SFT run starts from a seed, and the GRPO run from an adapter.
STORED_RUNS = {"sft": "gpt_oss", "grpo": "qwen3_moe"}
TOKEN_IDS = torch.arange(17)[None] * 37 % 256

needs_bridge = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
ENGINES = ["transformers", pytest.param("megatron", marks=needs_bridge)]
WITH_MEGATRON = "tests.released.runs:import_megatron"

_TIMINGS = ("step_seconds", "rollout_seconds", "tokens_per_second")


def cpu_runtime():
    """Imports the CPU runtime, which is not public and has moved since the release."""
    try:
        import lora_bridge.cpu_runtime as runtime
    except ModuleNotFoundError:
        import lora_bridge.rehearsal.runtime as runtime
    return runtime


def import_megatron():
    cpu_runtime().enable_cpu_runtime()
    import megatron.bridge  # noqa: F401


def command(*arguments, ranks=1, prepare=TRANSFORMERS):
    """Runs `lora-bridge ARGUMENTS` in new processes that see no GPU, and returns its exit status."""
    processes = Ranks(ranks, prepare=prepare, join=False, fresh=True)
    (status,) = set(processes.run("lora_bridge.cli:main", list(map(str, arguments))))
    return status


def train(recipe, folder, engine, family, *overrides):
    """Trains in `folder`. On Megatron, gpt-oss takes two ranks with tensor and expert parallelism."""
    is_sharded = engine == "megatron" and family == "gpt_oss"
    layout = ["parallel.tp=2", "parallel.ep=2"] if is_sharded else []
    arguments = ["train", "--recipe", recipe, f"output_dir={folder}", f"engine={engine}", *layout, *overrides]
    prepare = WITH_MEGATRON if engine == "megatron" else TRANSFORMERS
    assert command(*arguments, ranks=2 if is_sharded else 1, prepare=prepare) == 0


def train_from_adapter(fixtures, folder, task, engine, family, *overrides):
    """Starts from the stored adapter, so that B is not zero and nothing depends on torch's random numbers."""
    inputs = [f"model.path={fixtures / family / 'model'}", f"lora.init_from={fixtures / family / 'adapter'}"]
    train(fixtures / f"{task}.yaml", folder, engine, family, *inputs, *overrides)


def resume(fixtures, folder, task, engine):
    """Copies a stored run to `folder`, and continues it from its own recipe.yaml, with its inputs at new paths."""
    family = STORED_RUNS[task]
    shutil.copytree(fixtures / f"{task}-run", folder)
    moved = [f"model.path={fixtures / family / 'model'}", f"data.path={fixtures / 'rows.jsonl'}"]
    if task == "grpo":
        moved.append(f"grpo.reward={fixtures / 'reward.py'}:spread")
    train(folder / "recipe.yaml", folder, engine, family, *moved, f"train.steps={STEPS}")


def shown_recipe(recipe, *overrides):
    """Gives the values that `train --show` prints, by dotted key."""
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["train", "--recipe", str(recipe), "--show", *overrides]) == 0
    return flatten(yaml.safe_load(printed.getvalue()))


def flatten(values, prefix=""):
    flat = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value}
    return flat


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def curves_of(folder):
    """Gives each metric of a run by step, with None where a step lacks it. Timings are left out."""
    lines = read_lines(folder / "metrics.jsonl")
    names = sorted({name for line in lines for name in line}.difference(_TIMINGS))
    return {name: [line.get(name) for line in lines] for name in names}


def tensors_of(adapter):
    return load_file(adapter / "adapter_model.safetensors")


def recorded(*keys):
    """Looks up what the release computed."""
    value = json.loads((FIXTURES / "results.json").read_text())
    for key in keys:
        value = value[key]
    return value


def assert_same_curves(actual, expected):
    """Every metric of the release must be there, within fp32 rounding. A later version may add others."""
    for name, values in expected.items():
        within_rounding = [None if value is None else pytest.approx(value, rel=2e-5, abs=2e-6) for value in values]
        assert actual[name] == within_rounding, f"{name}: {actual[name]} != {values}"


def assert_same_tensors(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (tensor.shape, tensor.dtype), key
        assert (actual[key] - tensor).norm() <= tolerance * tensor.norm(), key


def assert_same_adapter(actual, expected):
    """Compares two adapter folders: the tensors, the config and the metadata. A later version may add keys."""
    assert_same_tensors(tensors_of(actual), tensors_of(expected))
    assert _description_of(actual).items() >= _description_of(expected).items()


def _description_of(adapter):
    with safe_open(adapter / "adapter_model.safetensors", "pt") as file:
        metadata = {key: yaml.safe_load(text) for key, text in file.metadata().items()}
    config = json.loads((adapter / "adapter_config.json").read_text())
    del config["base_model_name_or_path"]
    return flatten({"config": config, "metadata": metadata})


def load_base(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def logprobs_of(model):
    """Gives the log-probability of each token of TOKEN_IDS after the first."""
    logprobs = model(input_ids=TOKEN_IDS).logits[0, :-1].log_softmax(1)
    return logprobs.gather(1, TOKEN_IDS[0, 1:, None]).squeeze(1).tolist()
