"""`lora-bridge merge`."""

import argparse
from pathlib import Path

from lora_bridge.cli.export import add_adapter_arguments

_TOLERABLE_ERROR = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--float32", action="store_true", help="write fp32 weights, which keep a small update")


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.files import read_files
    from lora_bridge.formats.merging import merge_adapter
    from lora_bridge.formats.reading import interpret
    from lora_bridge.formats.staging import require_vacant

    out = arguments.out.expanduser()
    require_vacant(out)
    adapter = read_files(arguments.adapter)

    from lora_bridge.base_model import checkpoint_folder, find_base

    base = find_base(adapter, arguments.base_model, trust_remote_code=arguments.trust_remote_code)
    weights = interpret(adapter, base.projections, base.config.model_type)
    survival = merge_adapter(
        weights,
        base.projections,
        checkpoint_folder(base),
        out,
        as_float32=arguments.float32,
        on_shard=lambda name: print(f"  {name}", flush=True),
    )
    print(f"Merged {len(weights)} projections into {out}.")
    if not any(out.glob("tokenizer*")):
        print("The base's folder has no tokenizer to copy. Add one before you serve this.")
    if getattr(base.config, "quantization_config", None):
        print("The MXFP4 experts are no longer quantised: rounding them again would erase the update.")
    if not survival.wanted:
        print("warning: the adapter's update is zero, so this is the base model.")
        return 0
    print(f"Rounding kept {survival.kept:.1%} of the update. Its error is {survival.error:.1%} of the update's norm.")
    if survival.error > _TOLERABLE_ERROR:
        print("warning: this is not quite the model that was trained. Serve the adapter unmerged, or use --float32.")
    return 0
