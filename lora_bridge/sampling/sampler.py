"""The local sampler: it sizes a cache for each rollout, and drives the scheduler, prefill and the decode runner."""

from collections import abc
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from lora_bridge.console import log
from lora_bridge.distributed import local_launch_size
from lora_bridge.sampling.cache import CacheSize, Demand, PagedCache, plan_cache
from lora_bridge.sampling.graphs import GraphCapture
from lora_bridge.sampling.policy import Policy
from lora_bridge.sampling.prefill import run_prefills
from lora_bridge.sampling.progress import RolloutProgress
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.sampling.runner import DecodeRunner
from lora_bridge.sampling.scheduler import Scheduler
from lora_bridge.sampling.sequence import Sequence, sequences_of, still_to_sample

# Decode steps between two looks at the results. On a GPU each look makes the device wait for the host. On a CPU it is
# free, and a finished sequence's steps are not.
_STEPS_AT_ONCE = {"cpu": 1, "other": 16}
# The share of free memory that the cache may take, less what prefill, logits and graphs need.
_CACHE_SHARE = {"cpu": 0.5, "other": 0.9}
_WORKING_BYTES = {"cpu": 0, "other": 3e9}


class LocalSampler:
    """Samples from a transformers model in this process, with whichever adapters are active during the call.

    `model` takes attention patterns, and `logits` turns its hidden states into fp32 logits. Up to `batch_size`
    sequences decode at once.
    """

    def __init__(
        self, model: Any, logits: abc.Callable[[Tensor], Tensor], batch_size: int, *, cuda_graphs: bool = True
    ) -> None:
        self._policy, self._batch_size = Policy(model, logits), batch_size
        self._graphs = GraphCapture(model.device, cuda_graphs)
        self._device_kind = "cpu" if model.device.type == "cpu" else "other"
        if self._policy.rope.threshold is not None:
            self._graphs.turn_off("this model's rotary embedding depends on each sequence's length")

    @property
    def uses_graphs(self) -> bool:
        """Whether decode steps are captured: they are wanted, the device has them, and none has failed."""
        return self._graphs.enabled

    @torch.no_grad()
    def sample(self, requests: abc.Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """Returns a completion for each seed of each request. One whose logits are not finite ends there."""
        groups = sequences_of(requests, decoding)
        if sequences := [sequence for group in groups for sequence in group]:
            lengths = [len(request.token_ids) for request in requests]
            num_slots = min(self._batch_size, len(sequences))
            # The host gives a length-dependent rotary embedding its lengths anew for every token.
            num_steps = _STEPS_AT_ONCE[self._device_kind] if self._policy.rope.threshold is None else 1
            most_resident = min(len(sequences), num_slots + max(map(len, groups)) - 1)
            demand = Demand(lengths, num_slots, decoding.most_tokens, num_steps, most_resident)
            with self._policy.sampling(decoding.record_routes):
                self._complete(sequences, demand)
        return [[sequence.completion() for sequence in group] for group in groups]

    def _complete(self, sequences: list[Sequence], demand: Demand) -> None:
        """Decodes to the end. If memory runs out, the sequences are recomputed in a cache of half the size."""
        progress = RolloutProgress(sequences)
        policy, device = self._policy, self._policy.device
        plan = partial(plan_cache, policy.layers, policy.recurrent_layers, demand)
        size = plan(free_bytes(device) * _CACHE_SHARE[self._device_kind] - _WORKING_BYTES[self._device_kind])
        while unfinished := still_to_sample(sequences):
            try:
                self._decode(unfinished, demand, size, progress)
            except torch.OutOfMemoryError:
                if (smaller := plan(size.num_bytes / 2)) == size:
                    raise
                size = smaller
                log("Sampling ran out of memory, and goes on with a smaller KV cache.")
            _return_memory(device)

    def _decode(self, sequences: list[Sequence], demand: Demand, size: CacheSize, progress: RolloutProgress) -> None:
        policy = self._policy
        cache = PagedCache(
            policy.layers, size.pages, demand.longest, policy.device, policy.recurrent_layers, size.num_states
        )
        scheduler = Scheduler(sequences, cache, demand.num_slots, demand.num_steps, policy.rope.threshold)
        runner = DecodeRunner(policy, cache, sequences[0].decoding, self._graphs, demand.num_slots, demand.num_steps)
        while scheduler.has_work:
            run_prefills(policy, cache, scheduler.admit())
            scheduler.retire()
            if batch := scheduler.next_batch():
                runner.decode(batch)
                scheduler.retire(demand.num_steps)
            progress.update()


def free_bytes(device: torch.device) -> float:
    """Returns the memory that this process could take on `device` now."""
    if device.type == "cpu":
        return psutil.virtual_memory().available / local_launch_size()
    _return_memory(device)
    return torch.get_device_module(device).mem_get_info(device)[0]


def _return_memory(device: torch.device) -> None:
    """Hands torch's unused blocks back to the driver, so that the cache and the training pass can take turns."""
    if device.type != "cpu":
        torch.accelerator.empty_cache()
