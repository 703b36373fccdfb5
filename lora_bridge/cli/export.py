"""`lora-bridge export`: converts an adapter into the folder that one consumer loads."""

import argparse

from lora_bridge.cli.adapter_input import (
    FORMATS,
    add_adapter_arguments,
    add_out_argument,
    open_adapter,
    vacant_out_folder,
)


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
    source = base.source
    export_adapter(weights, out, arguments.format, config=base.config, base_model=source.path, revision=source.revision)
    print(f"Wrote {len(weights)} projections to {out}. To use it:")
    print(f"  {consumer_for(arguments.format).usage(weights, read_json(out / CONFIG_FILE), str(out))}")
    return 0
