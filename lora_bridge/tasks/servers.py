"""Builds the client of the vLLM or SGLang servers that a recipe samples on."""

from functools import partial
from pathlib import Path

from lora_bridge.distributed import World
from lora_bridge.engines.huggingface.loading import load_config
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.export import export_adapter
from lora_bridge.recipe.schema import Recipe
from lora_bridge.rollouts.connection import Connection
from lora_bridge.rollouts.replica import Replica
from lora_bridge.rollouts.serve_command import serve_command
from lora_bridge.rollouts.server import ServerSampler
from lora_bridge.rollouts.server_apis import SERVER_APIS


def server_sampler(recipe: Recipe, source: ModelSource, world: World) -> ServerSampler:
    rollout = recipe.rollout
    config = load_config(source)
    api = SERVER_APIS[rollout.backend]
    replicas: list[Replica] = []
    for url in rollout.urls:
        connection = Connection(
            url,
            api.key_variable,
            timeout=rollout.timeout,
            retries=rollout.retries,
            admin_key_variable=api.admin_key_variable,
        )
        if any(replica.url == connection.url for replica in replicas):
            raise UserError(f"rollout.url lists {connection.url} twice. List each server once.")
        command = serve_command(api, source, config, recipe.lora.rank, connection.url)
        vocabulary_size = config.get_text_config().vocab_size
        replicas.append(Replica(api, connection, vocabulary_size=vocabulary_size, serve_command=command))
    return ServerSampler(
        replicas,
        partial(export_adapter, format=api.name, config=config, base_model=source.path),
        Path(rollout.adapter_dir or recipe.output_dir) / "rollout_adapters",
        Path(recipe.output_dir, ".rollout_adapter"),
        concurrency=rollout.batch_size,
        world=world,
    )
