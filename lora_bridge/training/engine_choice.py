"""Which engine a recipe runs on, whether it can here, and the joining of its processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch.distributed as dist

from lora_bridge.engines.huggingface.engine import process_state
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.recipe.schema import Recipe

EngineName = Literal["transformers", "megatron"]


def megatron_settings(recipe: Recipe) -> MegatronSettings:
    return MegatronSettings(**recipe.parallel.model_dump(), **recipe.megatron.model_dump())


def choose_engine(recipe: Recipe, *, rehearse: bool) -> EngineName:
    return "transformers"


@contextmanager
def join_processes(engine: EngineName) -> Iterator[None]:
    process_state()
    yield
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
