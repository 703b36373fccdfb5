"""Runs on two ranks: three shared steps equal three alone, also when a rank has no sample."""

import torch.distributed as dist

from lora_bridge.distributed import World
from lora_bridge.engines.processes import process_device
from tests.engines.test_transformers_engine import make_engine, run
from tests.engines.tiny_engines import gradients
from tests.tiny_models import ragged_samples, relative_error, worst_error

process_device()
shared, alone = make_engine(world=World.current(), micro_batch_size=2), make_engine(micro_batch_size=5)
for step, count in enumerate((7, 1, 4)):
    logprobs, expected_logprobs = (run(e, ragged_samples(count, step))[0] for e in (shared, alone))
    assert relative_error(logprobs, expected_logprobs) < 1e-5
    assert abs(shared.optim_step(1e-2) / alone.optim_step(1e-2) - 1) < 1e-5
    assert worst_error(gradients(shared.model), gradients(alone.model)) < 1e-4  # The step sums them over the ranks.
assert shared.world.size == 2
assert worst_error(shared.weights(), alone.weights()) < 1e-4
print("agrees")
dist.destroy_process_group()
