"""Building samplers: in this process for either engine, or on a server."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import gather_objects
from lora_bridge.engines.huggingface.loading import load_config, load_model, load_skeleton, output_head, prepare_model
from lora_bridge.engines.protocol import Engine, ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.export import export_adapter
from lora_bridge.models import adapted
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rollouts.connection import Connection
from lora_bridge.rollouts.server import ServerSampler
from lora_bridge.rollouts.server_apis import DIALECTS
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.sampling.sampler import LocalSampler


class SharedSampler:
    """Shares the prompts out between the ranks' local samplers. `load_weights` is for a model that is a copy."""

    def __init__(self, local: LocalSampler, load_weights: Callable[[AdapterWeights], None] | None = None) -> None:
        self._local, self._load_weights = local, load_weights

    def update(self, weights: Callable[[], AdapterWeights]) -> None:
        if self._load_weights is not None:
            self._load_weights(weights())

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        rank, num_ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        shares = gather_objects(self._local.sample(requests[rank::num_ranks], decoding))
        groups = [shares[index % num_ranks][index // num_ranks] for index in range(len(requests))]
        if not all(np.isfinite(completion.logprobs).all() for group in groups for completion in group):
            raise UserError("The model's logits are not finite. If training has diverged, lower train.lr.")
        return groups

    def close(self) -> None:
        pass


def server_sampler(recipe: Recipe, source: ModelSource) -> ServerSampler:
    rollout, config = recipe.rollout, load_config(source)
    assert rollout.url is not None
    dialect = DIALECTS[rollout.backend]
    connection = Connection(rollout.url, dialect.key_variable, timeout=rollout.timeout, retries=rollout.retries)
    return ServerSampler(
        dialect,
        connection,
        partial(export_adapter, format=dialect.name, config=config, base_model=source.path),
        Path(rollout.adapter_dir or recipe.output_dir) / "rollout_adapters",
        Path(recipe.output_dir, ".rollout_adapter"),
        vocabulary_size=config.get_text_config().vocab_size,
        concurrency=rollout.batch_size,
    )


def local_sampler(engine: Engine, source: ModelSource, batch_size: int) -> SharedSampler:
    """Samples from the engine's own model or, on Megatron, from a whole transformers copy on every rank.

    Call its `update` before the first use.
    """
    if not adapted.is_megatron(engine.chunks):
        return SharedSampler(LocalSampler(engine.chunks[0], output_head(engine.chunks[0]).logits, batch_size))
    if shortfall := copy_shortfall(engine, source):
        raise UserError(f"{shortfall} Sample on a server: set rollout.backend to vllm or sglang, and rollout.url.")
    model = load_model(source, _device(engine)).eval()
    prepare_model(model)
    load_weights = partial(adapted.set_weights, model, adapted.find_sites(model))
    return SharedSampler(LocalSampler(model, output_head(model).logits, batch_size), load_weights)


def copy_shortfall(engine: Engine, source: ModelSource) -> str | None:
    """Says so if sampling needs a copy of the model, and some rank's accelerator has no room for it."""
    device = _device(engine)
    if device.type == "cpu" or not adapted.is_megatron(engine.chunks):
        return None
    needed = load_skeleton(source).num_parameters() * matmul_dtype(device, source.dtype).itemsize
    torch.accelerator.empty_cache()
    free = min(gather_objects(torch.get_device_module(device).mem_get_info(device)[0]))
    if needed < free:
        return None
    return (
        f"To sample in the same process, the Megatron engine needs a whole copy of the model on every GPU: "
        f"{needed / 1e9:.0f} GB, where {free / 1e9:.0f} GB are free."
    )


def _device(engine: Engine) -> torch.device:
    return next(engine.chunks[0].parameters()).device
