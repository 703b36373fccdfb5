"""Writes the command that starts a server for a run's rollouts. `make test-servers` starts the real servers with it."""

from urllib.parse import urlsplit

from transformers import PreTrainedConfig

from lora_bridge.engines.protocol import ModelSource
from lora_bridge.formats.consumers import consumer_for
from lora_bridge.formats.consumers.server import Server
from lora_bridge.rollouts.server_apis import ServerApi

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def serve_command(api: ServerApi, source: ModelSource, config: PreTrainedConfig, rank: int, url: str) -> str:
    """Returns the shell command for a server of this model that answers at `url`, and takes adapters of `rank`."""
    server = consumer_for(api.name)
    assert isinstance(server, Server)
    address = urlsplit(url)
    arguments = [
        *(["--trust-remote-code"] if source.trust_remote_code else []),
        *("--host", str(address.hostname) if address.hostname in _LOOPBACK else "0.0.0.0"),
        *(["--port", str(address.port)] if address.port else []),
        *("--enable-lora", "--max-lora-rank", str(server.rank_limit(rank))),
        *api.launch_options.split(),
        *(api.logprobs_option or "").split(),
    ]
    # With `--lora-target-modules all`, SGLang prepares the experts for adapters whatever the run's targets are.
    command = server.command_line(source.path, source.revision, config, arguments, adapts_experts=True)
    return " ".join([*api.launch_variables, command])
