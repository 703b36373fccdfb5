"""The arguments that `export`, `merge` and `verify` share, and the opening of the adapter that they name."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from lora_bridge.terminal import show

if TYPE_CHECKING:
    from lora_bridge.base_model import BaseModel
    from lora_bridge.formats.files import StoredAdapter

# The keys of `formats.consumers.CONSUMERS`, repeated here so that `--help` does not have to import torch.
FORMATS = ("peft", "vllm", "sglang")


def add_adapter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="an adapter's folder or Hub name, or a run's output_dir")
    parser.add_argument("--base-model", metavar="MODEL", help="a folder or Hub name, in place of the recorded one")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the base model's own code")


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")


def vacant_out_folder(arguments: argparse.Namespace) -> Path:
    """Returns the `--out` folder, after refusing one that already holds something."""
    from lora_bridge.formats.staging import require_vacant

    out = arguments.out.expanduser()
    require_vacant(out)
    return out


def open_adapter(arguments: argparse.Namespace) -> "tuple[StoredAdapter, BaseModel]":
    """Reads the adapter's files, and the config and shapes of its base model. No base weights are fetched.

    If `arguments.adapter` is a run's folder, it is replaced with that of the run's adapter.
    """
    from lora_bridge.formats.files import read_files
    from lora_bridge.formats.parameter_files import warn_if_unfrozen
    from lora_bridge.run_dir.adapter_choice import find_adapter

    folder = find_adapter(arguments.adapter)
    if Path(os.path.expanduser(arguments.adapter)) in folder.parents:
        show(f"Taking the run's adapter, {folder}.")
        arguments.adapter = str(folder)
    adapter = read_files(folder)
    warn_if_unfrozen(folder)

    # This imports transformers, which is slow, so a mistyped path is reported first.
    from lora_bridge.base_model import find_base

    return adapter, find_base(adapter, arguments.base_model, trust_remote_code=arguments.trust_remote_code)
