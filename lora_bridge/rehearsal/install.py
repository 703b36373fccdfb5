"""Installs what Megatron needs to run on CPU into the current environment: `python -m lora_bridge.rehearsal.install`.

A pip extra cannot do this. Megatron-Bridge's own requirements need a CUDA toolchain, so it goes in without them, and
Transformer Engine's source must stay off `sys.path`.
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


def main() -> int:
    argparse.ArgumentParser(prog=INSTALL_COMMAND, description="Install what Megatron needs to run on CPU.").parse_args()
    try:
        for arguments in pending_installs():
            command = [*_installer(), *arguments]
            if "--target" in arguments:  # pip would leave another release's files in place
                shutil.rmtree(te_source_folder(), ignore_errors=True)
            if status := subprocess.run(command).returncode:
                return status
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print("The CPU runtime's packages are installed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
