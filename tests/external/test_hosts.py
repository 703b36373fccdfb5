"""Our integrations work inside the real verl, Megatron-Bridge 0.5.1 and miles, on two CPU ranks.

The hosts' pinned packages go into the cache folder, never into the environment. miles is not on PyPI: name a
checkout in LORA_BRIDGE_MILES_CHECKOUT, or its calls are replayed. Each host's page under docs/ says what runs.
"""

import os
import sys
import tomllib
import warnings
from contextlib import closing
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.engines.megatron.test_loading import QUANTISED, rewrite, with_dequantised_copy, write
from tests.support.packages import installed, python_path
from tests.support.ranks import MEGATRON, ROOT, Ranks, check_id, checks_in
from tests.vendors.te_builds import te_source

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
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


@pytest.fixture(scope="module")
def packages():
    assert sys.version_info[:2] == (3, 12), "Megatron-Bridge 0.5.1 needs Python 3.12."
    return installed("hosts", f"--no-deps {PINS}")


@pytest.fixture(scope="module")
def two_ranks(packages, tmp_path_factory):
    entry_points = tmp_path_factory.mktemp("entry_points")
    declare_entry_points(entry_points)
    with closing(Ranks(2, prepare=MEGATRON, env=python_path(packages, te_source(TE_VERSION), entry_points))) as ranks:
        yield ranks


@pytest.mark.parametrize("check", checks_in("tests.integrations.bridge_checks"), ids=check_id)
def test_megatron_bridge(two_ranks, check, tmp_path):
    two_ranks.run(check, tmp_path)


@pytest.mark.parametrize("name", [*QUANTISED, "tied"])
def test_the_megatron_engine_loads_a_checkpoint_with_this_bridge(two_ranks, name, tmp_path):
    if name == "tied":
        folders, layout = [write(tmp_path, "qwen3", tie_word_embeddings=True)] * 2, {"pp": 2}
    else:
        folders, layout = with_dequantised_copy(tmp_path, *QUANTISED[name]), {"tp": 2, "ep": 2}
    assert two_ranks.run("tests.engines.megatron.loading_checks:differences", *folders, **layout) == [[], []]


def test_the_megatron_engine_refuses_what_this_bridge_cannot_load(two_ranks, tmp_path):
    incomplete = write(tmp_path / "incomplete", "qwen3")
    rewrite(incomplete, lambda tensors: tensors.pop("model.norm.weight"))
    hybrid = write(tmp_path / "hybrid", "qwen3_next")
    for folder, message in ((incomplete, "no tensor for Megatron's decoder.final"), (hybrid, "newer megatron-core")):
        for refusal in two_ranks.run("tests.engines.megatron.loading_checks:refusal", folder):
            assert message in refusal


@pytest.mark.parametrize("check", checks_in("tests.external.verl_checks"), ids=check_id)
def test_verl(two_ranks, check, tmp_path):
    two_ranks.run(check, tmp_path)


@pytest.mark.parametrize("check", checks_in("tests.integrations.miles_checks"), ids=check_id)
def test_miles(two_ranks, check, tmp_path):
    if not os.environ.get("LORA_BRIDGE_MILES_CHECKOUT"):
        warnings.warn("miles itself did not run. Set LORA_BRIDGE_MILES_CHECKOUT to a checkout of it.", stacklevel=1)
    two_ranks.run(check, tmp_path)


def test_our_requirements_allow_the_versions_that_the_hosts_pin(packages):
    (verl,) = metadata.distributions(name="verl", path=[str(packages)])
    pinned = [
        (canonicalize_name(theirs.name), clause.version)
        for theirs in map(Requirement, [*PINS.split(), *(verl.requires or ())])
        for clause in theirs.specifier
        if clause.operator == "=="
    ]
    conflicts = [
        f"{ours} excludes {version}"
        for ours in map(Requirement, PROJECT["dependencies"])
        for name, version in pinned
        if name == canonicalize_name(ours.name) and version not in ours.specifier
    ]
    assert conflicts == []


def declare_entry_points(folder):
    """Writes what installing the package would, so that verl finds the plugin of this checkout by itself."""
    info = folder / "lora_bridge-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lora-bridge\nVersion: 0\n")
    groups = PROJECT["entry-points"]
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    (info / "entry_points.txt").write_text("\n".join(lines))
