"""`lora-bridge verify`: reports whether a consumer would apply an adapter as it was trained."""

import argparse
import shlex
from typing import TYPE_CHECKING

from lora_bridge.cli.adapter_input import FORMATS, add_adapter_arguments, open_adapter
from lora_bridge.terminal import show

if TYPE_CHECKING:
    from lora_bridge.base_model import BaseModel
    from lora_bridge.formats.verification import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    parser.add_argument("--format", choices=FORMATS, help="who will load it (default: whom we wrote it for, or peft)")
    parser.add_argument("--no-logits", action="store_true", help="do not fetch and run the base model")
    parser.epilog = "The exit status is 1 if the adapter would not act as it was trained."


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.consumers import consumer_for
    from lora_bridge.formats.verification import verify_adapter

    adapter, base = open_adapter(arguments)
    format = arguments.format or (adapter.metadata or {}).get("format", "peft")
    name = consumer_for(format).name
    verdict = verify_adapter(adapter, format, base.projections, base.config)
    if adapter.quantize:
        verdict.notes.append(
            f"It was trained on experts rounded to {adapter.quantize} (model.quantize). {name} will apply it to the "
            "base as stored, which is close but not the same. `lora-bridge merge` writes the model that was trained."
        )
    if format == "peft":
        _add_logit_comparison(verdict, base, arguments)
    show(f"{arguments.adapter}: {len(adapter.tensors)} tensors, for {base.source.path}")
    for kind, lines in (("note", verdict.notes), ("problem", verdict.problems)):
        for line in lines:
            show(f"  {kind}: {line}")
    if verdict.weights is None:
        show(f"It cannot be read as a plain LoRA adapter of this model, so it does not pass for {name}.")
    elif verdict.problems:
        show(f"It would not act as trained in {name}.")
    else:
        show(f"It will act in {name}, on all {len(verdict.weights)} of its projections.")
    if verdict.convertible:
        base_model = ["--base-model", arguments.base_model] if arguments.base_model else []
        command = ["lora-bridge", "export", arguments.adapter, *base_model, "--format", format, "--out", "DIR"]
        show(f"Convert it with: {shlex.join(command)}")
    return int(bool(verdict.problems))


def _add_logit_comparison(verdict: "Verdict", base: "BaseModel", arguments: argparse.Namespace) -> None:
    """Runs the adapter in the installed PEFT and in our own code, and adds the outcome to `verdict`."""
    from lora_bridge.base_model import compare_with_peft, comparison_unsupported_reason

    if verdict.weights is None:
        return
    if reason := "--no-logits is set" if arguments.no_logits else comparison_unsupported_reason(base):
        verdict.notes.append(f"Logits were not compared: {reason}.")
        return
    gaps = compare_with_peft(base, verdict.weights, arguments.adapter)
    if isinstance(gaps, str):
        verdict.problems.append(f"The installed PEFT fails on it, with {gaps}")
        verdict.convertible = True
        return
    line = f"The adapter moves the logits by up to {gaps.to_base:.2g}. PEFT's differ from ours by {gaps.to_peft:.2g}."
    (verdict.notes if gaps.agrees else verdict.problems).append(line)
    verdict.convertible |= not gaps.agrees
