"""`lora-bridge verify`."""

import argparse
import shlex
from typing import TYPE_CHECKING

from lora_bridge.cli.export import FORMATS, add_adapter_arguments

if TYPE_CHECKING:
    from lora_bridge.base_model import BaseModel
    from lora_bridge.formats.verdicts import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    parser.add_argument("--format", choices=FORMATS, help="who will load it (default: whom we wrote it for, or peft)")
    parser.add_argument("--no-logits", action="store_true", help="do not fetch and run the base model")
    parser.epilog = "The exit status is 1 if the adapter would not act as it was trained."


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.files import read_files
    from lora_bridge.formats.serving import SERVER_NAMES
    from lora_bridge.formats.verdicts import judge

    adapter = read_files(arguments.adapter)

    from lora_bridge.base_model import find_base

    base = find_base(adapter, arguments.base_model, trust_remote_code=arguments.trust_remote_code)
    consumer = arguments.format or (adapter.notes or {}).get("format", "peft")
    name = SERVER_NAMES.get(consumer, "PEFT")
    verdict = judge(adapter, consumer, base.projections, base.config)
    if consumer == "peft":
        _add_logits(verdict, base, arguments)
    print(f"{arguments.adapter}: {len(adapter.tensors)} tensors, for {base.source.path}")
    for kind, lines in (("note", verdict.remarks), ("problem", verdict.problems)):
        for line in lines:
            print(f"  {kind}: {line}")
    if verdict.weights is None:
        print(f"It cannot be read as a plain LoRA adapter of this model, so it does not pass for {name}.")
    elif verdict.problems:
        print(f"It would not act as trained in {name}.")
    else:
        print(f"It will act in {name}, on all {len(verdict.weights)} of its projections.")
    if verdict.convertible:
        base_model = ["--base-model", arguments.base_model] if arguments.base_model else []
        command = ["lora-bridge", "export", arguments.adapter, *base_model, "--format", consumer, "--out", "DIR"]
        print(f"Convert it with: {shlex.join(command)}")
    return int(bool(verdict.problems))


def _add_logits(verdict: "Verdict", base: "BaseModel", arguments: argparse.Namespace) -> None:
    from lora_bridge.base_model import compare_with_peft, why_no_logits

    if verdict.weights is None:
        return
    if reason := "--no-logits is set" if arguments.no_logits else why_no_logits(base):
        verdict.remarks.append(f"Logits were not compared: {reason}.")
        return
    gaps = compare_with_peft(base, verdict.weights, arguments.adapter)
    if isinstance(gaps, str):
        verdict.problems.append(f"The installed PEFT fails on it, with {gaps}")
        verdict.convertible = True
        return
    line = f"The adapter moves the logits by up to {gaps.to_base:.2g}. PEFT's differ from ours by {gaps.to_peft:.2g}."
    (verdict.remarks if gaps.agrees else verdict.problems).append(line)
    verdict.convertible |= not gaps.agrees
