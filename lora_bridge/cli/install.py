"""`lora-bridge install`, which installs the Megatron stack into the environment that runs it."""

import argparse

from lora_bridge.rehearsal import install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        choices=["megatron", "rehearsal"],
        help="megatron: the engine, on a GPU machine; rehearsal: what runs that engine on a CPU",
    )
    parser.add_argument("--dry-run", action="store_true", help="resolve the packages, and change nothing")


def run(arguments: argparse.Namespace) -> int:
    installs = install.pending_gpu_installs() if arguments.what == "megatron" else install.pending_installs()
    status = install.run_installs(installs, dry_run=arguments.dry_run)
    if status == 0:
        print("The packages resolve. Nothing was changed." if arguments.dry_run else "The packages are installed.")
    return status
