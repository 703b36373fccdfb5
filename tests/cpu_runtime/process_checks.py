"""Checks collectives, generators and process groups as Megatron uses them, and what other code sees."""

import sys

import pytest
import torch
import torch.distributed as dist
import transformer_engine_torch as tex
from megatron.core import parallel_state, tensor_parallel
from torch.testing import assert_close

from lora_bridge.cpu_runtime import cpu_runtime_enabled, enable_cpu_runtime
from lora_bridge.cpu_runtime.collectives import batch_isend_irecv


def check_enabling_again_changes_nothing():
    before = list(sys.meta_path), list(sys.path)
    enable_cpu_runtime()
    assert cpu_runtime_enabled()
    assert (sys.meta_path, sys.path) == before


def check_uneven_all_gather():
    for sizes in ([3, 1], [0, 2]):
        whole = torch.randn(sum(sizes), 4)
        mine = whole.split(sizes)[dist.get_rank()].clone().requires_grad_()
        gathered = tensor_parallel.gather_from_sequence_parallel_region(
            mine, group=dist.group.WORLD, output_split_sizes=sizes
        )
        assert_close(gathered, whole)
        gathered.backward(whole.clone())
        assert_close(mine.grad, 2 * mine)


def check_short_sends_are_buffered():
    rank, received = dist.get_rank(), torch.zeros(3)
    for operation, tensor in ((dist.isend, torch.full([3], rank + 1.0)), (dist.irecv, received)):
        for work in batch_isend_irecv([dist.P2POp(operation, tensor, 1 - rank)]):
            work.wait()
    assert received.tolist() == [2.0 - rank] * 3


def check_device_generator():
    def tracked_draws(seed):
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        draws = []
        for _ in range(2):
            with tensor_parallel.get_cuda_rng_tracker().fork():
                draws.append(torch.rand(1).item())
        return draws

    parallel_state.initialize_model_parallel(2)
    cpu_state, draws = torch.get_rng_state(), [None, None]
    dist.all_gather_object(draws, tracked_draws(1))
    assert tracked_draws(1) == draws[dist.get_rank()] != tracked_draws(2)
    parallel_state.destroy_model_parallel()
    assert len({*draws[0], *draws[1]}) == 4
    assert torch.equal(torch.get_rng_state(), cpu_state)


def check_groups_do_not_pile_up():
    seen, live = [], []
    for tp, pp in [(2, 1), (1, 2)] * 2:
        parallel_state.initialize_model_parallel(tp, pp)
        seen.append(parallel_state.get_tensor_model_parallel_group())
        dist.all_reduce(count := torch.ones(1), group=seen[-1])
        assert count.item() == tp
        parallel_state.destroy_model_parallel()
        live.append(len(dist.distributed_c10d._world.pg_map))
    assert seen[:2] == seen[2:]
    assert live[1] == live[3]


def check_missing_kernel():
    with pytest.raises(NotImplementedError, match=r"transformer_engine_torch\.swiglu"):
        tex.swiglu(torch.ones(2, 4), None)


def check_other_code_sees_no_gpu():
    assert torch.cuda.is_available.__module__ == "torch.cuda"
    assert torch.cuda.is_available() == (torch.cuda.device_count() > 0)
    assert torch.compile.__module__ == "torch"
    assert dist.all_gather.__module__.startswith("torch.")
    assert torch.device("cuda").type == "cuda"
    assert not torch.ones(1).is_cuda
