"""Runs our integrations inside the real verl, Megatron-Bridge 0.5.1 and miles, on two CPU ranks.

The hosts' pinned packages go into the user's cache folder, never into the environment. miles is not on PyPI: name a
checkout in LORA_BRIDGE_MILES_CHECKOUT, or its calls are replayed. Each host's page under docs/ says what runs.
"""

import argparse
import os
import sys
import tempfile
import tomllib
from importlib import import_module, metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
GROUPS = ("bridge", "verl", "miles")
TE_VERSION = "2.16.1"
# Installed without their requirements, which need a CUDA toolchain. The rest is what the hosts import of those.
PINS = """
    verl==0.9.1 megatron-bridge==0.5.1 megatron-core==0.18.0 nvidia-modelopt==0.44.0 kernels==0.12.3
    transformers==5.9.0 peft==0.20.0 huggingface-hub==1.33.0 tokenizers==0.22.2 httpx==0.29.0 httpcore==1.0.9
    ray==2.61.0 msgpack==1.2.4 tensordict==0.10.0 cloudpickle==3.1.3 orjson==3.13.0 pyvers==0.2.3 codetiming==1.4.0
    hydra-core==1.3.2 omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 fastapi==0.115.12 starlette==0.46.2 uvicorn==0.58.0
    diffusers==0.43.0 importlib-metadata==8.7.0 zipp==4.1.2 nvidia-ml-py==13.620.70 pulp==3.3.2 scipy==1.18.1
    certifi==2026.10.19.post1 requests==2.34.2 urllib3==2.8.1 charset-normalizer==3.5.3 six==1.17.0 attrs==26.1.0
    jsonschema==4.26.0 jsonschema-specifications==2025.9.1 referencing==0.37.0 rpds-py==2026.9.1
    wandb==0.32.0 platformdirs==4.16.0 opentelemetry-api==1.46.2 opentelemetry-sdk==1.46.2 opentelemetry-proto==1.46.2
    opentelemetry-exporter-otlp-proto-common==1.46.2 opentelemetry-semantic-conventions==0.67b2
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=GROUPS, help=f"of {', '.join(GROUPS)}; GROUP:NAME picks by name")
    checks = parser.parse_args().checks
    if sys.version_info[:2] != (3, 12):
        parser.error("Megatron-Bridge 0.5.1 needs Python 3.12.")
    sys.path.insert(0, str(ROOT))
    ranks, faults = import_module("tests.launch"), import_module("tests.integrations.results").faults
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = import_module("tests.packages").installed("hosts", f"--no-deps {PINS}")
    problems = {"our requirements": conflicts(project["dependencies"], packages)}
    with tempfile.TemporaryDirectory() as folder:
        declare_entry_points(project["entry-points"], Path(folder))
        path = [packages, import_module("tests.vendors.wheels").te_source(TE_VERSION), folder]
        env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": ""}
        ranks.launch("tests.integrations.ranks", folder, *checks, ranks=2, timeout=1800, env=env)
        for of_rank in ranks.rank_results(folder, ranks=2):
            for name, result in of_rank.items():
                problems.setdefault(name, []).extend(faults(result))
    for name, found in problems.items():
        print(f"{'FAILED' if found else 'ok':<6} {name} {'; '.join(dict.fromkeys(found))}")
    if not os.environ.get("LORA_BRIDGE_MILES_CHECKOUT"):
        print("miles itself did not run. Set LORA_BRIDGE_MILES_CHECKOUT to a checkout of it.")
    return int(any(problems.values()))


def conflicts(dependencies: list[str], packages: Path) -> list[str]:
    """Our requirements that exclude a version which is pinned here, or by any of verl's extras."""
    (verl,) = metadata.distributions(name="verl", path=[str(packages)])
    pinned = [
        (canonicalize_name(theirs.name), clause.version)
        for theirs in map(Requirement, [*PINS.split(), *(verl.requires or ())])
        for clause in theirs.specifier
        if clause.operator == "=="
    ]
    return [
        f"{ours} excludes {version}"
        for ours in map(Requirement, dependencies)
        for name, version in pinned
        if name == canonicalize_name(ours.name) and version not in ours.specifier
    ]


def declare_entry_points(groups: dict[str, dict[str, str]], folder: Path) -> None:
    """What installing us would leave, so that verl finds the plugin of this checkout by itself."""
    info = folder / "lora_bridge-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lora-bridge\nVersion: 0\n")
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    (info / "entry_points.txt").write_text("\n".join(lines))


if __name__ == "__main__":
    sys.exit(main())
