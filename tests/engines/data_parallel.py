"""Runs on two ranks: three shared steps equal three alone, also when a rank has no sample."""

import torch.distributed as dist

from tests.engines.test_transformers_engine import make_engine, run
from tests.tiny_models import ragged_samples, relative_error, worst_error

shared, alone = make_engine(alone=False, micro_batch_size=2), make_engine(micro_batch_size=5)
for step, count in enumerate((7, 1, 4)):
    (logprobs, gradients), (expected_logprobs, expected) = (
        run(e, ragged_samples(count, step)) for e in (shared, alone)
    )
    assert relative_error(logprobs, expected_logprobs) < 1e-5
    assert worst_error(gradients, expected) < 1e-4
    assert abs(shared.step(1e-2) / alone.step(1e-2) - 1) < 1e-5
assert shared.num_ranks == 2
assert worst_error(shared.weights(), alone.weights()) < 1e-4
print("agrees")
dist.destroy_process_group()
