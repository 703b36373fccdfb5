"""Building samplers: in this process for either engine, or on a server."""

from functools import partial
from pathlib import Path

import torch

from lora_bridge.adapters.precision import product_dtype
from lora_bridge.adapters.transfer import gather_objects
from lora_bridge.engines.huggingface.loading import load_config, load_model, load_skeleton, output_head, prepare_model
from lora_bridge.engines.protocol import Engine, ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.export import export_adapter
from lora_bridge.models import families
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rollouts.connection import Connection
from lora_bridge.rollouts.dialects import DIALECTS
from lora_bridge.rollouts.local import LocalSampler
from lora_bridge.rollouts.server import ServerSampler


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


def local_sampler(engine: Engine, source: ModelSource, batch_size: int) -> LocalSampler:
    """Samples from the engine's own model or, on Megatron, from a whole transformers copy on every rank.

    Call its `update` before the first use.
    """
    if not families.is_megatron(engine.chunks):
        return LocalSampler(engine.chunks[0], output_head(engine.chunks[0]).logits, batch_size)
    if shortfall := copy_shortfall(engine, source):
        raise UserError(f"{shortfall} Sample on a server: set rollout.backend to vllm or sglang, and rollout.url.")
    model = load_model(source, _device(engine)).eval()
    prepare_model(model)
    load_weights = partial(families.set_weights, model, families.find_sites(model))
    return LocalSampler(model, output_head(model).logits, batch_size, load_weights)


def copy_shortfall(engine: Engine, source: ModelSource) -> str | None:
    """Says so if sampling needs a copy of the model, and some rank's accelerator has no room for it."""
    device = _device(engine)
    if device.type == "cpu" or not families.is_megatron(engine.chunks):
        return None
    needed = load_skeleton(source).num_parameters() * product_dtype(device, source.dtype).itemsize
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
