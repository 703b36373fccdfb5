"""Run on two ranks: GRPO on each layout against one process. Each rank prints a line per check."""

import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lora_bridge import inject
from lora_bridge.distributed import gather_objects
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.engines.processes import join_processes
from lora_bridge.errors import UserError
from lora_bridge.models.sites import AdapterInit
from lora_bridge.planning.settings import engine_settings, model_source
from lora_bridge.tasks.grpo.learner import Learner
from lora_bridge.trainer.building import build_engine, build_task
from tests.rollouts.loopback_server import LoopbackServer
from tests.tasks.grpo.steps import fixed_groups, tiny_recipe
from tests.tiny_models import randomise_b, tiny_model, worst_error

# name: engine, model family, parallel sizes, recompute, loss
LAYOUTS = {
    "dp2": ("transformers", "gpt_oss", {}, True, "grpo"),
    "tp2+ep2": ("megatron", "gpt_oss", {"tp": 2, "ep": 2}, False, "dapo"),
    "pp2": ("megatron", "qwen3_moe", {"pp": 2}, True, "dr_grpo"),
    "cp2": ("megatron", "qwen3_moe", {"cp": 2}, "selective", "gspo"),
}


def with_random_routes(groups):
    """Routes that no router would choose, so that an engine that ignored or misplaced them would show."""
    random = np.random.default_rng(0)

    def routed(sample):
        return replace(sample, routes=random.random((len(sample) - 1, 2, 4)).argsort()[..., :2].astype(np.int16))

    return [[replace(episode, sample=routed(episode.sample)) for episode in group] for group in groups]


def check_layout(folder, name):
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
    for given, start in ((groups, None), (with_random_routes(groups), "start"), (groups[:1], None)):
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
    print(f"ok {name}: gradients within {error:.1e}, logprob_gap {steps[-1]['logprob_gap']:.1e}")


def check_server(folder):
    """The first rank's results, and its errors, reach the other."""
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
    print("ok server")


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    with join_processes("transformers" if names == ["dp2"] else "megatron"):
        check_server(folder)
        for name in names:
            check_layout(folder, name)
