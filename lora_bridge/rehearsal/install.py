"""Installs the Megatron stack into the current environment, for `lora-bridge install`. Run alone, it does so for CPUs.

A pip extra cannot do this. Some of Megatron-Bridge's own requirements are not on PyPI, so it goes in without them. On
a CPU, Transformer Engine's source must also stay off `sys.path`.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

from lora_bridge.cpu_runtime.location import INSTALL_COMMAND, te_source_folder
from lora_bridge.errors import UserError

_IMPORTED_BY_TE = ["einops", "pydantic"]
_IMPORTED_BY_BRIDGE = [
    "datasets>=2.20",
    "omegaconf>=2.3",
    "peft>=0.20,<=0.21.0",
    "pillow",
    "transformers>=5.21.1,<5.24",
]

if sys.version_info >= (3, 12):  # this megatron-core imports triton, which a CPU build of torch does not bring
    WITH_DEPENDENCIES = ["megatron-core==0.21.*", "triton", *_IMPORTED_BY_TE, *_IMPORTED_BY_BRIDGE]
    WITHOUT_DEPENDENCIES = ["megatron-bridge==0.8.0"]
    TE_SOURCE = "transformer-engine==2.21.0"
else:  # Bridge 0.8 and megatron-core 0.21 need Python 3.12
    WITH_DEPENDENCIES = ["megatron-core==0.16.1", *_IMPORTED_BY_TE]
    WITHOUT_DEPENDENCIES = []
    TE_SOURCE = "transformer-engine==2.14.1"

# With Transformer Engine, these are the `megatron` extra. Megatron's Gated DeltaNet has only the last one's kernels.
FOR_A_GPU = [
    *(requirement for requirement in WITH_DEPENDENCIES if requirement != "triton"),
    "flash-linear-attention==0.5.1",
]
TE_FOR_A_GPU = TE_SOURCE.replace("==", "[pytorch]==")


def pending_gpu_installs() -> list[list[str]]:
    """Returns the arguments of each `pip install` that gives a GPU machine the Megatron engine.

    A Transformer Engine that is there already is kept: a container's or a vendor's is built for its own torch.
    """
    import torch

    if not WITHOUT_DEPENDENCIES:
        raise UserError("The Megatron engine needs Python 3.12 or later. Make a new environment with that.")
    has_te = importlib.util.find_spec("transformer_engine") is not None
    if not has_te and torch.version.cuda is None:
        raise UserError(
            f"torch {torch.__version__} is not a CUDA build, and the Transformer Engine on PyPI needs one. Install "
            f"such a torch, or your vendor's Transformer Engine, first. For a machine with no GPU: {INSTALL_COMMAND}"
        )
    # TE's extension is compiled against this environment's torch, which must therefore stay as it is.
    te = [] if has_te else ["--no-build-isolation", TE_FOR_A_GPU]
    return [[*te, f"torch=={metadata.version('torch')}", *FOR_A_GPU], ["--no-deps", *WITHOUT_DEPENDENCIES]]


def pending_installs() -> list[list[str]]:
    """Returns the arguments of each `pip install` that this environment still needs."""
    if importlib.util.find_spec("transformer_engine") is not None:
        raise UserError(
            "This environment already has Transformer Engine, so nothing was changed: these pins could break a GPU "
            "installation. The CPU runtime uses the packages that are there. For the pinned ones, make a new "
            "environment. (If it is only the source wheel, which breaks `import peft`, run "
            f"`pip uninstall transformer-engine` and then `{INSTALL_COMMAND}`.)"
        )
    installs = []
    # All are named together, so that pip cannot meet one requirement by breaking another.
    if not all(_is_installed(requirement, sys.path) for requirement in WITH_DEPENDENCIES):
        installs.append(WITH_DEPENDENCIES)
    if not all(_is_installed(requirement, sys.path) for requirement in WITHOUT_DEPENDENCIES):
        installs.append(["--no-deps", *WITHOUT_DEPENDENCIES])
    if not _is_installed(TE_SOURCE, [str(te_source_folder())]):
        installs.append(["--no-deps", "--target", str(te_source_folder()), TE_SOURCE])
    return installs


def _is_installed(requirement: str, path: list[str]) -> bool:
    wanted = Requirement(requirement)
    found = next(iter(metadata.distributions(name=wanted.name, path=path)), None)
    return found is not None and wanted.specifier.contains(found.version, prereleases=True)


def _installer() -> list[str]:
    if importlib.util.find_spec("pip") is not None:
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise UserError("This environment has neither pip nor uv. Run `python -m ensurepip` first.")


def run_installs(installs: list[list[str]], *, dry_run: bool = False) -> int:
    """Runs `pip install` with each of `installs`, and returns the first exit status that is not 0, or else 0."""
    for arguments in installs:
        command = [*_installer(), *(["--dry-run"] if dry_run else []), *arguments]
        if "--target" in arguments and not dry_run:  # pip would leave another release's files in place
            shutil.rmtree(te_source_folder(), ignore_errors=True)
        if status := subprocess.run(command).returncode:
            return status
    return 0


def main() -> int:
    argparse.ArgumentParser(prog=INSTALL_COMMAND, description="Install what Megatron needs to run on CPU.").parse_args()
    try:
        if status := run_installs(pending_installs()):
            return status
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print("The CPU runtime's packages are installed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
