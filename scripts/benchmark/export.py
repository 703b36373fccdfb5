"""Gathering qwen3-30b-a3b-sft's adapter from two expert-parallel ranks and saving it, against writing as many bytes."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec
from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import FactorLayout, LayerLayout
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.adapters.transfer import collect_weights
from lora_bridge.formats.peft import write_peft
from lora_bridge.models.adapted import find_sites
from lora_bridge.ops.backends import select_gemm
from lora_bridge.planning.known_models import known_config
from lora_bridge.spec import FactorPlan, Projection, plan_adapters
from scripts.benchmark.measure import Case, Options, Result, measure, on_two_ranks
from scripts.benchmark.models import QWEN3_MOE

_CPU = torch.device("cpu")


def cases(options: Options) -> Iterator[Case]:
    if options.device == _CPU:
        yield Case("export Qwen3-30B-A3B", {"ours": partial(on_two_ranks, _gather_and_save), "plain write": _write})


def _plans() -> dict[Projection, FactorPlan]:
    with torch.device("meta"):
        projections = find_sites(AutoModelForCausalLM.from_config(known_config(QWEN3_MOE))).projections
    plans = plan_adapters(LoraSpec(rank=32, expert_rank="top_k"), projections)
    return {projection: plans[projection.name] for projection in projections if projection.name in plans}


def _gather_and_save(options: Options) -> Result:
    adapters = []
    for projection, plan in _plans().items():
        half = projection.num_experts // 2
        layer = replace(
            LayerLayout.whole(projection), experts=range(dist.get_rank() * half, (dist.get_rank() + 1) * half)
        )
        layout = FactorLayout(layer, {projection.name: plan})
        adapters.append(Adapter(layout, Sharding(), partial(select_gemm, "auto"), _CPU, torch.float32))
        for parameter in adapters[-1].parameters():
            parameter.data.uniform_()

    def work() -> None:
        weights = collect_weights(adapters, sharded=True)
        if dist.get_rank() == 0:
            with tempfile.TemporaryDirectory() as folder:
                write_peft(weights, Path(folder, "adapter"), QWEN3_MOE)

    return measure(work, options)


def _write(options: Options) -> Result:
    values = torch.rand(sum(plan.num_parameters(projection) for projection, plan in _plans().items())).numpy()

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "bytes").open("wb") as file:
            file.write(values.data)
            os.fsync(file.fileno())

    result = measure(work, options)
    result.metrics["MB written"] = values.nbytes / 1e6
    return result
