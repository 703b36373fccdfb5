"""Builds the client of the vLLM or SGLang server that a recipe samples on."""

from functools import partial
from pathlib import Path

from lora_bridge.distributed import World
from lora_bridge.engines.huggingface.loading import load_config
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.formats.export import export_adapter
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rollouts.connection import Connection
from lora_bridge.rollouts.server import ServerSampler
from lora_bridge.rollouts.server_apis import SERVER_APIS


def server_sampler(recipe: Recipe, source: ModelSource, world: World) -> ServerSampler:
    rollout = recipe.rollout
    assert rollout.url is not None
    config = load_config(source)
    api = SERVER_APIS[rollout.backend]
    return ServerSampler(
        api,
        Connection(rollout.url, api.key_variable, timeout=rollout.timeout, retries=rollout.retries),
        partial(export_adapter, format=api.name, config=config, base_model=source.path),
        Path(rollout.adapter_dir or recipe.output_dir) / "rollout_adapters",
        Path(recipe.output_dir, ".rollout_adapter"),
        vocabulary_size=config.get_text_config().vocab_size,
        concurrency=rollout.batch_size,
        world=world,
    )
