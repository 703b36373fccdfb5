"""Whole GRPO steps with tools and an environment."""

from contextlib import closing

import numpy as np
import pytest
from safetensors.torch import load_file

from lora_bridge import inject
from lora_bridge.errors import UserError
from lora_bridge.rehearsal.rehearse import rehearse_recipe
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.run import run_recipe
from tests.rollouts.loopback_server import LoopbackServer
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks
from tests.tasks.grpo.test_task import lines, started
from tests.tasks.grpo.turns import TEMPLATES, save_talker, talking_recipe
from tests.tiny_models import randomise_b, tiny_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_talker(tmp_path_factory.mktemp(family), family) for family in TEMPLATES}


def runs_of(sample, *, supervised):
    """Returns the stretches after the prompt whose tokens are, or are not, supervised."""
    parts = np.split(np.arange(len(sample)), np.flatnonzero(np.diff(sample.supervised)) + 1)[1:]
    return [sample.token_ids[part].tolist() for part in parts if sample.supervised[part[0]] == supervised]


@pytest.mark.parametrize("family", TEMPLATES)
def test_exactly_the_sampled_tokens_are_trained_on(models, family, tmp_path):
    recipe = talking_recipe(models[family], tmp_path, grpo={"routing_replay": True})
    with started(recipe) as task:
        sampled = []
        sample = task.engine.sample

        def listening(requests, decoding):
            for request in requests:
                hear = request.on_turn
                vars(request)["on_turn"] = lambda i, turn, hear=hear: (
                    sampled.append(turn.token_ids.tolist()) or hear(i, turn)
                )
            return sample(requests, decoding)

        task.engine.sample = listening
        steps = [task.train_step(step, 1e-2).metrics for step in (1, 2, 3)]
    assert max(metrics["logprob_gap"] for metrics in steps) < 1e-4
    assert min(metrics["turns"] for metrics in steps) > 1.5
    assert sum(metrics["tool_calls"] for metrics in steps) > sum(metrics["tool_failures"] for metrics in steps)

    tokenizer = task.context.tokenizer
    samples = [sample for update in task.engine.samples for sample in update]
    assert sorted(run for sample in samples for run in runs_of(sample, supervised=True)) == sorted(sampled)
    assert "double" in tokenizer.decode(samples[0].token_ids[: samples[0].supervised.argmax()])
    replies = [run for sample in samples for run in runs_of(sample, supervised=False)]
    results = [run for run in replies if " <|im_end|><|end|>" in tokenizer.decode(run)]
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|end|>"])
    # The template ends each result once.
    assert {sum(token in ends for token in run) for run in results} == {1}
    roles = {message["role"] for line in lines(tmp_path / "samples.jsonl") for message in line.get("messages", ())}
    assert roles == {"assistant", "tool", "user"}


def test_a_server_plays_turns_too(models, tmp_path):
    base = tiny_model("qwen3_moe").from_pretrained(models["qwen3_moe"])
    with LoopbackServer("vllm", base) as server:
        recipe = talking_recipe(
            models["qwen3_moe"], tmp_path, grpo={"tools": None}, rollout={"backend": "vllm", "url": server.url}
        )
        with closing(build_task(recipe)) as task:
            task.connect()
            task.start(build_engine(recipe, "transformers"))
            steps = [task.train_step(step, 1e-2).metrics for step in (1, 2)]
    assert max(metrics["logprob_gap"] for metrics in steps) < 1e-4
    assert min(metrics["turns"] for metrics in steps) > 1.5


def test_the_limit_on_tokens_holds_for_the_whole_episode(models, tmp_path):
    recipe = talking_recipe(models["qwen3_moe"], tmp_path, grpo={"tools": None}, rollout={"max_episode_tokens": 33})
    with started(recipe) as task:
        metrics = task.train_step(1, 1e-2).metrics
    assert max(len(sample) - sample.supervised.argmax() for sample in task.engine.samples[0]) == 33
    assert all(sample.supervised[-1] for sample in task.engine.samples[0])
    assert 0 < metrics["truncated"] < 1


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_and_rehearses(models, tmp_path):
    def adapter_after(name, *lengths):
        for steps in lengths:
            recipe = talking_recipe(models["qwen3_moe"], tmp_path / name, train={"steps": steps}, grpo={"reward": None})
            assert run_recipe(recipe.model_copy(update={"engine": "transformers"})) == 0
        return {
            key: x.tolist() for key, x in load_file(tmp_path / name / "adapter" / "adapter_model.safetensors").items()
        }

    assert adapter_after("whole", 3) == adapter_after("parts", 1, 3)
    assert rehearse_recipe(talking_recipe(models["qwen3_moe"], tmp_path)) == 0


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"rollout": {"max_turns": 1}}, "max_turns to 2 or more"),
        ({"grpo": {"tools": None, "environment": None}}, "nothing would answer"),
        ({"grpo": {"environment": None, "reward": None}}, "no grpo.environment to give a reward"),
        ({"grpo": {"environment": "game.py"}}, "file.py:Class"),
        ({"grpo": {"tools": "absent.py"}}, "there is no file"),
        ({"rollout": {"max_staleness": 1}}, "samples on a server"),
        ({"grpo": {"overlong_tokens": 10_000}}, "counts back from that limit"),
    ],
)
def test_mistakes_are_refused(models, tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        run_recipe(talking_recipe(models["qwen3_moe"], tmp_path, **sections))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
def test_megatron_layouts_equal_one_process(models, tmp_path):
    model = models["qwen3_moe"]
    expected = three_steps(model, tmp_path, "transformers", {})
    for results in Ranks(2, prepare=MEGATRON).run(on_two_layouts, model, tmp_path):
        for actual in results:
            assert actual == pytest.approx(expected, rel=1e-4)


def on_two_layouts(model, folder):
    return [three_steps(model, folder, "megatron", parallel) for parallel in ({"tp": 2, "ep": 2}, {"pp": 2})]


def three_steps(model, folder, engine_name, parallel):
    """Returns what the steps report, from an adapter whose B is not zero. They must have taken several turns."""
    recipe = talking_recipe(model, folder, parallel=parallel, train={"lr": 1e-4}, grpo={"group_size": 3})
    engine = build_engine(recipe, engine_name)
    start = inject(tiny_model("qwen3_moe").from_pretrained(model), recipe.lora_spec())
    engine.load_weights(randomise_b(start))
    with closing(build_task(recipe)) as task:
        task.start(engine)
        steps = [task.train_step(step, recipe.train.lr).metrics for step in (1, 2, 3)]
    assert all(metrics["logprob_gap"] < 1e-4 and metrics["turns"] > 1 for metrics in steps)
    return [metrics[name] for metrics in steps for name in ("grad_norm", "reward", "tokens", "tool_calls", "kl")]
