"""`lora-bridge export`, and the arguments that it shares with `merge` and `verify`."""

import argparse
from pathlib import Path

FORMATS = ("peft", "vllm", "sglang")


def add_adapter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="an adapter's folder or Hub name")
    parser.add_argument("--base-model", metavar="MODEL", help="a folder or Hub name, in place of the recorded one")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the base model's own code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    parser.add_argument("--format", required=True, choices=FORMATS, help="who will load the result")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.card import usage
    from lora_bridge.formats.export import export_adapter
    from lora_bridge.formats.files import CONFIG_FILE, read_files, read_json
    from lora_bridge.formats.reading import interpret
    from lora_bridge.formats.staging import require_vacant

    out = arguments.out.expanduser()
    require_vacant(out)
    adapter = read_files(arguments.adapter)

    from lora_bridge.base_model import find_base

    base = find_base(adapter, arguments.base_model, trust_remote_code=arguments.trust_remote_code)
    weights = interpret(adapter, base.projections, base.config.model_type)
    source = base.source
    export_adapter(weights, out, arguments.format, config=base.config, base_model=source.path, revision=source.revision)
    print(f"Wrote {len(weights)} projections to {out}. To use it:")
    print(f"  {usage(weights, arguments.format, read_json(out / CONFIG_FILE), str(out))}")
    return 0
