"""Installed away from the checkout, the command finds its recipes and trains."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.support.ranks import ROOT
from tests.tiny_models import tiny_model


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_installed_command_runs_a_shipped_recipe(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("lora_bridge", "recipes"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)  # an sdist, then a wheel from that
        (package,) = (source / "dist").glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "source"]):
            run("git", *arguments, cwd=source)
        package = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(source)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site), "LORA_BRIDGE_CACHE": str(tmp_path)}}
    assert run(sys.executable, "-c", "import lora_bridge; print(lora_bridge.__file__)", **options).startswith(str(site))
    command = site / "bin" / "lora-bridge"
    listed = run(command, "recipes", **options)
    assert all(path.stem in listed for path in (ROOT / "recipes").glob("*.yaml"))
    tiny_model("granitemoe").save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    overrides = ["model.path=model", "train.steps=4", "output_dir=out"]
    run(command, "train", "--recipe", "granite-moe-cpu", *overrides, **options)
    first, *_, last = map(json.loads, (tmp_path / "out" / "metrics.jsonl").read_text().splitlines())
    assert last["eval_loss"] < first["initial_eval_loss"]
    assert (tmp_path / "out" / "adapter" / "adapter_model.safetensors").exists()
