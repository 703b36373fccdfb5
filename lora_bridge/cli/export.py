"""`lora-bridge export`: converts an adapter into the folder that one consumer loads."""

import argparse
import math
import textwrap
from typing import TYPE_CHECKING

from lora_bridge.cli.adapter_input import (
    FORMATS,
    add_adapter_arguments,
    add_out_argument,
    open_adapter,
    vacant_out_folder,
)
from lora_bridge.errors import UserError
from lora_bridge.spec import LoraSpec, Projection
from lora_bridge.terminal import show

if TYPE_CHECKING:
    from lora_bridge.adapters.weights import AdapterWeights
    from lora_bridge.base_model import BaseModel
    from lora_bridge.formats.files import StoredAdapter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    formats = (*FORMATS, "gguf")
    parser.add_argument("--format", required=True, choices=formats, help="who loads it; gguf is llama.cpp and Ollama")
    add_out_argument(parser)
    whole = parser.add_argument_group("if ADAPTER is a whole model that Trainer saved after inject")
    whole.add_argument("--lora-alpha", type=float, metavar="ALPHA", help="the alpha that inject was given")
    whole.add_argument("--rslora", action="store_true", help="inject was given rslora")


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.consumers import consumer_for
    from lora_bridge.formats.export import export_adapter
    from lora_bridge.formats.files import CONFIG_FILE, read_json
    from lora_bridge.formats.gguf import gguf_usage

    out = vacant_out_folder(arguments)
    weights, adapter, base = _read(arguments)
    export_adapter(
        weights,
        out,
        arguments.format,
        config=base.config,
        base_model=base.source.path,
        revision=base.source.revision,
        chat_template=adapter.chat_template,
        overwrite=False,
        training=adapter.training,
    )
    has_template = adapter.chat_template is not None
    if arguments.format == "gguf":
        usage = gguf_usage(
            str(out.absolute()), base.config, base.source.path, adapter.training, has_template=has_template
        )
    else:
        settings = read_json(out / CONFIG_FILE)
        usage = consumer_for(arguments.format).usage(
            weights, base.config, settings, str(out), has_template=has_template
        )
    show(f"Wrote {len(weights)} projections to {out}. To use it:")
    show(textwrap.indent(usage, "  "))
    if adapter.quantize:
        show(f"It was trained on experts rounded to {adapter.quantize}. `merge` writes exactly that model.")
    return 0


def _read(arguments: argparse.Namespace) -> "tuple[AdapterWeights, StoredAdapter, BaseModel]":
    from lora_bridge.formats.reading import decode_adapter

    if arguments.lora_alpha is not None or arguments.rslora:
        return _read_whole_model(arguments)
    adapter, base = open_adapter(arguments)
    return decode_adapter(adapter, base.projections), adapter, base


def _read_whole_model(arguments: argparse.Namespace) -> "tuple[AdapterWeights, StoredAdapter, BaseModel]":
    """Reads the adapter out of a whole injected model. Unless another is named, that folder is also its base."""
    from lora_bridge.base_model import find_base
    from lora_bridge.formats.files import StoredAdapter
    from lora_bridge.formats.whole_model import decode_stray_factors, stray_factors

    if arguments.lora_alpha is None:
        raise UserError("--rslora needs --lora-alpha too.")
    alpha = LoraSpec(alpha=arguments.lora_alpha).alpha
    factors = stray_factors(arguments.adapter)
    if not factors:
        raise UserError(f"--lora-alpha is only for a whole injected model, and {arguments.adapter} is none.")

    def scale_of(projection: Projection, rank: int) -> float:
        return alpha / (math.sqrt(rank) if arguments.rslora else rank)

    adapter = StoredAdapter({}, {"base_model_name_or_path": arguments.adapter})
    base = find_base(adapter, arguments.base_model, trust_remote_code=arguments.trust_remote_code)
    return decode_stray_factors(factors, base.projections, scale_of), adapter, base
