"""Makes a step's random state a function of the seed and the step, so that a resumed run needs none saved."""

import numpy as np
import torch


def seed_step(seed: int, step: int, *, megatron: bool) -> None:
    # Hashed, since Megatron adds each rank's number, and one step's second rank would repeat the next step's first.
    mixed = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
    torch.manual_seed(mixed)
    if megatron:
        from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

        # Its model-parallel regions draw from streams of their own, which torch's seed does not reach.
        model_parallel_cuda_manual_seed(mixed)
