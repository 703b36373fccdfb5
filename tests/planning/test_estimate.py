"""The memory estimate, against the tensors that real steps allocate."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lora_bridge.data.sample import Sample
from lora_bridge.distributed import gather_objects
from lora_bridge.planning.estimate import Estimator
from lora_bridge.planning.known_models import known_config
from lora_bridge.planning.plan import Plan
from lora_bridge.recipe import load_recipe
from lora_bridge.tasks import task_of
from lora_bridge.trainer.building import build_engine
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks
from tests.tiny_models import VOCABULARY, tiny_model

pytestmark = pytest.mark.slow
TOLERANCE = 0.15
CHUNKS = "train.offload_activations=true train.expert_chunk_tokens=4096"


@pytest.mark.parametrize(
    ("name", "length", "micro_batch_size", "recompute", "others"),
    [
        ("gpt-oss-20b-sft", 2048, 8, False, ""),
        ("gpt-oss-20b-sft", 16384, 2, True, "lora.targets=experts"),
        ("gpt-oss-20b-sft", 32768, 1, True, CHUNKS),
        ("qwen3-30b-a3b-sft", 512, 1, True, ""),
        ("qwen3-30b-a3b-sft", 4096, 4, False, "lora.targets=attention lora.expert_rank=null"),
        ("qwen3-4b", 1024, 2, False, "task=sft"),
        ("qwen3-4b", 8192, 3, True, "task=sft"),
        ("qwen3.5-35b-a3b-sft", 2048, 2, True, ""),
    ],
)
def test_the_transformers_engine(name, length, micro_batch_size, recompute, others):
    """Counts the GPU's code on meta tensors, with eight layers at their real width."""
    pytest.importorskip("triton")
    from tests.sampling.counting import training_memory

    overrides = [f"data.max_length={length}", f"train.micro_batch_size={micro_batch_size}", *others.split()]
    recipe = load_recipe(name, [*overrides, f"train.recompute={recompute}"])
    config = known_config(recipe.model.path)
    changes = {"num_hidden_layers": 8}
    config.get_text_config().update(changes)
    estimate = Estimator(recipe, config).estimate(recipe, task_of(recipe).workload(recipe), None, 1)
    counted = training_memory(recipe, length, **changes)
    activations = counted.peak - counted.weights - counted.adapter_state
    print(f"total {estimate.total / counted.peak:.3f}, activations {estimate.activations / activations:.3f}")
    assert estimate.total == pytest.approx(counted.peak, rel=TOLERANCE)
    assert estimate.activations == pytest.approx(activations, rel=TOLERANCE)


class LiveBytes(TorchDispatchMode):
    """Tracks the peak size of the storages that operators make while it is on."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage._cdata not in given and storage._cdata not in self.sizes:
                self.sizes[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage._cdata)
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result


WIDTHS = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 4,
}
MODELS = {
    "qwen3_moe": {"moe_intermediate_size": 96, "num_experts": 8},
    "qwen3": {"intermediate_size": 384},
    "gpt_oss": {"intermediate_size": 128, "num_local_experts": 8},
}
# family, parallel sizes, length, micro-batch size, recompute
MEGATRON_STEPS = [
    ("qwen3_moe", "ep: 2", 16, 32, False),
    ("qwen3_moe", "ep: 2", 8, 64, True),
    ("qwen3_moe", "tp: 2, ep: 2", 12, 32, "selective"),
    ("qwen3_moe", "pp: 2", 12, 16, False),
    ("qwen3", "tp: 2", 32, 8, False),
    ("qwen3", "cp: 2", 32, 16, True),
    ("gpt_oss", "ep: 2", 8, 32, False),
]


@pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
def test_the_megatron_engine(tmp_path):
    """Counts real steps on two CPU ranks. The rows are short, since the CPU's attention holds its scores."""
    for family, changes in MODELS.items():
        tiny_model(family, **WIDTHS, **changes).save_pretrained(tmp_path / family)
    ratios = Ranks(2, prepare=MEGATRON).run(megatron_ratios, tmp_path)[0]
    print("total and activations:", ratios)
    assert np.array(ratios) == pytest.approx(1, rel=TOLERANCE)


def megatron_ratios(folder):
    """Returns the estimate's share of the fuller rank's count, for the total and for activations."""
    ratios = []
    for family, parallel, length, size, recompute in MEGATRON_STEPS:
        train = f"train={{batch_size: {2 * size}, micro_batch_size: {size}, recompute: {recompute}}}"
        model = f"model={{path: {folder / family}, dtype: float32}}"
        overrides = [
            model,
            train,
            f"parallel={{{parallel}}}",
            f"data.max_length={length}",
            "task=sft",
            "engine=megatron",
        ]
        recipe = load_recipe("smollm2-grpo-cpu", overrides)
        random = np.random.default_rng(0)
        samples = [Sample(random.integers(VOCABULARY, size=length), np.arange(length) > 0) for _ in range(2 * size)]
        engine = build_engine(recipe, "megatron")
        engine.forward_backward(samples[:2], lambda _, logprobs: logprobs.sum())
        engine.optim_step(1e-5)
        gc.collect()
        with LiveBytes() as counts:
            engine.forward_backward(samples, lambda _, logprobs: logprobs.sum())
        parameters = [parameter for chunk in engine._chunks for parameter in chunk.parameters()]
        states = [state for part in engine._optimizer("default")._parts for state in part.optimizer.state.values()]
        moments = sum(state[key].nbytes for state in states for key in ("exp_avg", "exp_avg_sq"))
        # A factor has a gradient of its size.
        held = sum(p.nbytes * (2 if p.requires_grad else 1) for p in parameters) + moments
        estimate = Plan(recipe, task_of(recipe).workload, 2).memory
        total, activations = max(gather_objects((held + counts.peak, counts.peak)))
        ratios.append((round(estimate.total / total, 3), round(estimate.activations / activations, 3)))
    return ratios
