"""`lora-bridge doctor`: prints what this machine has, and which backends and fast paths work on it."""

import argparse
import contextlib
import json
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from lora_bridge.errors import UserError

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON, for a bug report")
    parser.epilog = (
        "The exit status is 1 if a backend or kernel computes a wrong result, or if no backend runs in float32."
    )


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # some vendors' packages print as they load
        report = _examine()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    backends = report["backends"]
    results = [check["result"] for found in backends.values() for check in found["self_checks"].values()]
    results += [check["result"] for check in report["fast_paths"].values()]
    return int("wrong" in results or backends["float32"]["auto"] is None)


def _examine() -> dict[str, Any]:
    from lora_bridge.cli.diagnosis import diagnose, training_device

    device = training_device()
    cpu_runtime = _try_cpu_runtime() if device.type == "cpu" else None
    return {"format_version": _FORMAT_VERSION, "cpu_runtime": cpu_runtime, **diagnose(device)}


def _try_cpu_runtime() -> dict[str, Any]:
    from lora_bridge.adapters.self_check import describe
    from lora_bridge.cpu_runtime import enable_cpu_runtime

    try:
        enable_cpu_runtime()
    except Exception as error:  # a broken TE is something to report
        return {"enabled": False, "problem": str(error) if isinstance(error, UserError) else describe(error)}
    return {"enabled": True, "problem": None}


def _lines(report: dict[str, Any]) -> Iterator[str]:
    sections = {
        "Platform": _platform(report["platform"], report["cpu_runtime"]),
        "Versions": (f"{package:<20}{version or 'not installed'}" for package, version in report["versions"].items()),
        "Transformer Engine": _transformer_engine(**report["transformer_engine"]),
        **{f"Expert backends in {dtype}": _backends(**found) for dtype, found in report["backends"].items()},
        "Fast paths in bfloat16": (_fast_path(name, **check) for name, check in report["fast_paths"].items()),
        "Fallbacks in force": report["fallbacks"] or ["none"],
    }
    for title, lines in sections.items():
        yield title
        for line in lines:
            yield textwrap.fill(line, 120, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def _platform(platform: dict[str, Any], cpu_runtime: dict[str, Any] | None) -> Iterator[str]:
    yield f"{platform['system']}, Python {platform['python']}"
    yield f"device: {platform['device']} ({platform['device_count']} x {platform['device_name']})"
    for key, toolkit in (("cuda", "CUDA"), ("rocm", "ROCm")):
        if platform[key]:
            yield f"torch is built for {toolkit} {platform[key]}"
    if cpu_runtime and cpu_runtime["enabled"]:
        yield "No GPU: Transformer Engine's Python is checked on the CPU runtime, with torch in place of its kernels."
    elif cpu_runtime:
        yield f"No GPU, and no CPU runtime for rehearsals. {cpu_runtime['problem']}"


def _transformer_engine(problem: str | None, contract: dict[str, Any] | None) -> Iterator[str]:
    if contract is None:
        yield str(problem)
        return
    yield f"_GroupedLinear.forward(ctx, {', '.join(contract['parameters'])}, *weights, *biases)"
    if contract["bundle"]:
        fields = contract["fields"]
        yield f"{contract['bundle']} has {len(fields)} fields, by its {contract['read_from']}: {', '.join(fields)}"
    yield f"m_splits is a {contract['splits']}"
    for name, default in contract["defaulted"].items():
        yield f"{name} is new, and takes its public default, {default}"
    for name in contract["unknown"]:
        yield f"{name} is new, and has no public default"


def _backends(auto: str | None, reasons: list[str], self_checks: dict[str, Any]) -> Iterator[str]:
    yield f"{'auto':<8}takes {auto or 'none'} ({'; '.join(reasons)})"
    for name, check in self_checks.items():
        yield f"{name:<8}{check['result']}: {check['problem'] or 'output and both gradients are exact'}"


def _fast_path(name: str, result: str, problem: str | None) -> str:
    return f"{name:<30}{result}: {problem or 'it matches the plain code'}"
