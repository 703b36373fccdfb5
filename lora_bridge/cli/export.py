"""`lora-bridge export`: converts an adapter into the folder that one consumer loads."""

import argparse
import textwrap

from lora_bridge.cli.adapter_input import (
    FORMATS,
    add_adapter_arguments,
    add_out_argument,
    open_adapter,
    vacant_out_folder,
)
from lora_bridge.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    parser.add_argument("--format", required=True, choices=FORMATS, help="who will load the result")
    add_out_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.consumers import consumer_for
    from lora_bridge.formats.export import export_adapter
    from lora_bridge.formats.files import CONFIG_FILE, read_json
    from lora_bridge.formats.reading import decode_adapter

    out = vacant_out_folder(arguments)
    adapter, base = open_adapter(arguments)
    weights = decode_adapter(adapter, base.projections)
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
    consumer = consumer_for(arguments.format)
    has_template = adapter.chat_template is not None
    usage = consumer.usage(weights, base.config, read_json(out / CONFIG_FILE), str(out), has_template=has_template)
    show(f"Wrote {len(weights)} projections to {out}. To use it:")
    show(textwrap.indent(usage, "  "))
    return 0
