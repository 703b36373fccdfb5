"""`lora_bridge.train` and `LoraTrainer` as a user calls them, in one process."""

import math
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import lora_bridge
from lora_bridge import LoraSpec, LoraTrainer, Sample, UserError
from tests.support.ranks import ROOT
from tests.tiny_models import plain_logprobs, ragged_samples, worst_error
from tests.trainer.runs import Run, assert_identical

REFERENCE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def trainer(recipe_file):
    with LoraTrainer(recipe_file, {"rollout.max_new_tokens": 6, "data.system_prompt": "Be brief."}) as trainer:
        yield trainer


def test_train_does_what_the_command_does(recipe_file, uninterrupted, tmp_path):
    overrides = {"output_dir": tmp_path, "train.steps": np.int64(3), "lora.targets": ("attention", "experts")}
    assert len(lora_bridge.train(recipe_file, overrides | {"train.eval_every": None}).metrics) == 3
    result = lora_bridge.train(recipe_file, {"output_dir": tmp_path, "train.recompute": False})
    run = Run(recipe_file, tmp_path)
    assert_identical(run, uninterrupted)
    assert (result.output_dir, result.adapter, result.metrics) == (tmp_path, tmp_path / "adapter", run.lines())


def test_ctrl_c_saves_and_then_reaches_the_program(run, before_step):
    before_step(3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        lora_bridge.train(run.recipe_file, {"output_dir": run.folder})
    assert run.checkpoints()[-1] == "step-000003"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.stepz": 1}, "train.steps"),
        ({"train.steps": 0}, "train.steps"),
        ({"grpo.reward": len}, "file.py:name"),
        (["train.steps=1"], "must be a dict"),
    ],
)
def test_bad_overrides_are_named(recipe_file, overrides, message):
    with pytest.raises(UserError, match=message):
        lora_bridge.train(recipe_file, overrides)


def test_text_goes_through_the_chat_template(trainer):
    def parts(sample):
        return [trainer.tokenizer.decode(sample.token_ids[mask]) for mask in (~sample.supervised, sample.supervised)]

    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    for arguments in (("Hi", "Yo"), (messages[:1], "Yo"), (messages,)):
        context, learnt = parts(trainer.make_sample(*arguments))
        assert (context.rstrip(), learnt) == (prompt.rstrip(), "Yo<|im_end|>")
    assert parts(trainer.make_sample("Hi", torch.tensor(trainer.tokenizer.encode("Yo")))) == [prompt, "Yo"]

    forms = ("Hi", messages[:1], trainer.tokenizer.encode(prompt))
    generations = [trainer.sample([form], seed=1)[0][0] for form in forms]
    assert all(parts(generation.sample)[0] == prompt for generation in generations)
    assert len({generation.text for generation in generations}) == 1


def test_a_generations_text_leaves_out_the_stop_token(trainer):
    (generations,) = trainer.sample([[5]], n=64, max_new_tokens=12, temperature=5, seed=0)
    assert {generation.truncated for generation in generations} == {True, False}
    for generation in generations:
        stop = "" if generation.truncated else "<|im_end|>"
        assert generation.text + stop == trainer.tokenizer.decode(generation.token_ids)


def test_each_call_draws_anew_unless_it_has_a_seed(trainer):
    def tokens(**options):
        return [generation.token_ids.tolist() for generation in trainer.sample(["Hi"], n=3, **options)[0]]

    assert tokens() != tokens()
    assert tokens(seed=4) == tokens(seed=4) != tokens(seed=5)


def test_a_saved_adapter_is_the_same_in_peft_and_when_added_again(trainer, recipe_file, tmp_path):
    trainer.add_adapter("saved", LoraSpec(rank=2, targets=["o_proj", "experts"]))
    samples = ragged_samples(2)
    state = torch.get_rng_state()
    for _ in range(3):
        trainer.forward_backward(samples, adapter="saved")
        trainer.optim_step(adapter="saved")
    assert torch.equal(state, torch.get_rng_state())
    trainer.forward(samples)  # Another adapter is the last to have been used.
    trainer.save_adapter(tmp_path / "saved", adapter="saved")
    trainer.add_adapter("again", tmp_path / "saved")

    peft = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(recipe_file.parent / "model"), tmp_path / "saved"
    )
    saved, again, base = (trainer.forward(samples, adapter=name)[1].logprobs for name in ("saved", "again", None))
    torch.testing.assert_close(saved, plain_logprobs(peft, samples[1]).detach())
    assert torch.equal(saved, again)
    assert (saved - base).abs().max() > 0.1


@pytest.mark.parametrize(
    "loss", [lambda _, logprobs: logprobs.sum() * math.nan, lambda index, x: x.sum() * (1 / index)]
)
def test_a_failed_call_leaves_no_gradients_behind(trainer, loss):
    names = [f"{kind}-{len(trainer.adapters)}" for kind in ("failed", "clean")]
    for name in names:
        trainer.add_adapter(name, LoraSpec(rank=2))
    trainer.forward_backward(ragged_samples(2, seed=5), adapter=names[0])
    try:
        trainer.forward_backward(ragged_samples(4), loss, adapter=names[0])
        assert math.isnan(trainer.optim_step(adapter=names[0]))
    except ZeroDivisionError:
        pass
    for name in names:
        trainer.forward_backward(ragged_samples(2), adapter=name)
        trainer.optim_step(adapter=name)
    assert worst_error(*(trainer.get_weights(adapter=name) for name in names)) == 0


SAMPLE = Sample([3, 4, 5], [0, 1, 1])
MISTAKES = {
    "Did you mean 'default'": lambda t: t.forward([SAMPLE], adapter="defualt"),
    "is the base model": lambda t: t.forward_backward([SAMPLE], adapter=None),
    "already an adapter named": lambda t: t.add_adapter("default", LoraSpec()),
    "matches nothing": lambda t: t.add_adapter("new", LoraSpec(targets=["atention"])),
    "takes a LoraSpec": lambda t: t.add_adapter("new", {"rank": 2}),
    "Call forward_backward on it first": lambda t: t.optim_step(),
    "lr must be a number": lambda t: t.optim_step(math.nan),
    "list of prompts": lambda t: t.sample("Hi"),
    "neither text": lambda t: t.sample([3, 4]),
    "token id 272": lambda t: t.sample([[3, 272]]),
    "ends with the assistant": lambda t: t.sample([[{"role": "assistant", "content": "Hi"}]]),
    "n must be a whole number": lambda t: t.sample(["Hi"], n=0),
    "temperature must be a number above 0": lambda t: t.forward([SAMPLE], temperature=0),
    "at least one Sample": lambda t: t.forward_backward([]),
    r"samples\[1\] is a str": lambda t: t.forward_backward([SAMPLE, "Hi"]),
    r"samples\[0\]\[1\].supervised must have": lambda t: t.forward_backward([[SAMPLE, Sample([3, 4], [False])]]),
    "first token": lambda t: t.forward([Sample([3, 4], [True, True])]),
    "supervises no token": lambda t: t.forward([Sample([3, 4], [False, False])]),
    r"one value.*shape \[2\]": lambda t: t.forward_backward([SAMPLE], lambda _, logprobs: -logprobs),
    "one number for each name": lambda t: t.forward_backward([SAMPLE], lambda _, x: (x.sum(), {"all": x})),
    "needs a completion": lambda t: t.make_sample("Hi"),
    "nothing to train on": lambda t: t.make_sample("Hi", ""),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(trainer, message):
    names, (before,) = trainer.adapters, trainer.forward([SAMPLE])
    with pytest.raises(UserError, match=message):
        MISTAKES[message](trainer)
    assert trainer.adapters == names
    assert torch.equal(trainer.forward([SAMPLE])[0].logprobs, before.logprobs)


def test_a_closed_trainer_says_so(recipe_file):
    with LoraTrainer(recipe_file) as trainer:
        pass
    with pytest.raises(UserError, match="closed"):
        trainer.forward([SAMPLE])


def test_the_reference_covers_every_public_name():
    methods = [name for name in vars(LoraTrainer) if not name.startswith("_")]
    assert [
        name for name in (*lora_bridge.__all__, *methods) if not re.search(rf"`(trainer\.)?{name}\b", REFERENCE)
    ] == []
    assert all(getattr(lora_bridge, name).__name__ == name for name in lora_bridge.__all__)


def test_the_references_loop_runs(recipe_file, tmp_path, monkeypatch):
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", REFERENCE, re.S) if "with LoraTrainer(" in code)
    monkeypatch.chdir(tmp_path)
    exec(example.replace('"smollm2-grpo-cpu"', repr(str(recipe_file))).replace("range(12)", "range(2)"), {})
    assert (tmp_path / "out" / "short" / "adapter_model.safetensors").exists()


def test_train_refuses_a_bad_recipe_before_importing_torch(recipe_file):
    program = f"""
import sys, lora_bridge
try:
    lora_bridge.train({str(recipe_file)!r}, {{"task": "grpo", "rollout.backend": "vllm"}})
except lora_bridge.UserError as error:
    print(error, "torch" in sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert re.search("needs rollout.url.* False", printed)
