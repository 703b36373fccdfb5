"""GRPO on two ranks equals GRPO in one process, at each layout and with routing replay."""

import signal
import threading
from contextlib import closing, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lora_bridge import inject
from lora_bridge.distributed import gather_objects
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.errors import Interrupted, UserError
from lora_bridge.models.sites import AdapterInit
from lora_bridge.planning.settings import engine_settings, model_source
from lora_bridge.tasks.grpo.learner import Learner
from lora_bridge.trainer.building import build_engine, build_task
from tests.rollouts.loopback_server import LoopbackServer
from tests.support.ranks import HAS_BRIDGE, MEGATRON, TRANSFORMERS, Ranks
from tests.tasks.grpo.steps import fixed_groups, save_model, tiny_recipe
from tests.tiny_models import randomise_b, tiny_model, worst_error

# name: engine, model family, parallel sizes, recompute, loss
LAYOUTS = {
    "dp2": ("transformers", "gpt_oss", {}, True, "grpo"),
    "tp2+ep2": ("megatron", "gpt_oss", {"tp": 2, "ep": 2}, False, "dapo"),
    "pp2": ("megatron", "qwen3_moe", {"pp": 2}, True, "dr_grpo"),
    "cp2": ("megatron", "qwen3_moe", {"cp": 2}, "selective", "gspo"),
}
# These also have a dense first layer, a choice of groups, or a vision tower and a config for each layer.
SLOW_LAYOUTS = {
    "qwen3_5_moe-tp2+ep2": ("megatron", "qwen3_5_moe", {"tp": 2, "ep": 2}, True, "grpo"),
    "qwen3_next-cp2": ("megatron", "qwen3_next", {"cp": 2}, False, "dapo"),
    "deepseek_v3-tp2+ep2": ("megatron", "deepseek_v3", {"tp": 2, "ep": 2}, False, "grpo"),
    "glm4_moe-pp2": ("megatron", "glm4_moe", {"pp": 2}, True, "grpo"),
}
LAYOUTS |= SLOW_LAYOUTS


def with_random_routes(groups, projections):
    """Gives the samples routes that no router would choose, which exposes an engine that misplaces them."""
    random = np.random.default_rng(0)
    experts = [each.num_experts for each in projections if each.num_experts and each.leaf == "down_proj"]

    def routed(sample):
        scores = random.random((len(sample) - 1, len(experts), experts[0]))
        return replace(sample, routes=scores.argsort()[..., :2].astype(np.int16))

    return [[replace(episode, sample=routed(episode.sample)) for episode in group] for group in groups]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    for family in ("gpt_oss", "qwen3_moe"):
        save_model(folder / family, family)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_LAYOUTS else name for name in LAYOUTS]
)
def test_a_layout_equals_one_process(folder, name):
    on_megatron = LAYOUTS[name][0] == "megatron"
    if on_megatron and not HAS_BRIDGE:
        pytest.skip("needs Megatron-Bridge")
    if name in SLOW_LAYOUTS:
        save_model(folder / LAYOUTS[name][1], LAYOUTS[name][1])
    Ranks(2, prepare=MEGATRON if on_megatron else TRANSFORMERS).run(compare_with_one_process, folder, name)


def compare_with_one_process(folder, name):
    engine_name, family, parallel, recompute, loss = LAYOUTS[name]
    recipe = tiny_recipe(
        folder / family,
        folder / name,
        parallel=parallel,
        lora={"targets": ["all-linear", "router"]},
        train={"recompute": recompute, "batch_size": 3, "max_grad_norm": None},
        grpo={"loss": loss, "kl_coef": 0.1, "routing_replay": True},
    )
    model = inject(load_model(model_source(recipe.model), torch.device("cpu")), recipe.lora_spec())
    oracle = TransformersEngine(model, engine_settings(recipe))
    engine = build_engine(recipe, engine_name)
    reference = AdapterInit.from_weights(randomise_b(model, seed=2))
    engine.load_weights(randomise_b(model))
    for each in (engine, oracle):
        each.add_adapter("start", reference)
    groups = fixed_groups(oracle)
    for given, start in ((groups, None), (with_random_routes(groups, engine.projections), "start"), (groups[:1], None)):
        actual, expected = (Learner(recipe, each, start).learn(given, 1e-2) for each in (engine, oracle))
        assert actual == pytest.approx(expected, rel=1e-4), (name, actual, expected)
        # AdamW's first moments are a weighted sum of the gradients so far.
        error = worst_error(*(each.optimizer_state().first_moments for each in (engine, oracle)))
        assert error < 1e-4, (name, error)
        oracle.load_weights(engine.weights())

    with closing(build_task(recipe)) as task:
        task.start(engine)
        steps = [task.train_step(step, 1e-2).metrics for step in (1, 2)]
    assert all(metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-4 for metrics in steps), (name, steps)
    assert len(set(gather_objects((steps[-1]["reward"], steps[-1]["loss"])))) == 1


@Ranks(2)
def test_a_servers_answers_and_errors_and_a_signal_reach_both_ranks(folder):
    with LoopbackServer("sglang", tiny_model("gpt_oss")) if dist.get_rank() == 0 else nullcontext() as server:
        rollout = {"backend": "sglang", "url": gather_objects(server and server.url)[0], "max_new_tokens": 4}
        recipe = tiny_recipe(folder / "gpt_oss", folder / "served", rollout=rollout)
        with closing(build_task(recipe)) as task:
            task.start(build_engine(recipe, "transformers"))
            assert max(task.train_step(step, 1e-2).metrics["logprob_gap"] for step in (1, 2)) < 1e-4
            if server:
                server.faults = {"/generate": [lambda _: (400, "refused")]}
            with pytest.raises(UserError, match="400: refused"):
                task.train_step(3, 1e-2)
            released = threading.Event()
            if server:
                server.faults = {"/load_lora_adapter": [lambda _: released.wait()]}
            task.interrupt_on(lambda: 0 if server else signal.SIGTERM)  # Only the rank that is not waiting gets it.
            with pytest.raises(Interrupted) as interruption:
                task.train_step(3, 1e-2)
            released.set()
            assert interruption.value.signal_number == signal.SIGTERM


@Ranks(2)
def test_a_signal_in_one_ranks_local_rollout_reaches_both(folder):
    recipe = tiny_recipe(folder / "gpt_oss", folder / "signalled", rollout={"max_new_tokens": 2})
    with closing(build_task(recipe)) as task:
        task.start(build_engine(recipe, "transformers"))
        task.interrupt_on(lambda: signal.SIGTERM * dist.get_rank())
        with pytest.raises(Interrupted, match=str(int(signal.SIGTERM))):
            task.train_step(1, 1e-2)


@Ranks(2)
def test_an_error_in_one_ranks_grading_reaches_both(folder):
    recipe = tiny_recipe(folder / "gpt_oss", folder / "graded", rollout={"max_new_tokens": 2})
    broken = patch("lora_bridge.tasks.grpo.grading.combine", side_effect=UserError("broken"))
    with closing(build_task(recipe)) as task, broken if dist.get_rank() == 1 else nullcontext():
        task.start(build_engine(recipe, "transformers"))
        with pytest.raises(UserError, match="broken"):
            task.train_step(1, 1e-2)
