import subprocess
import sys
import tomllib
from importlib import metadata
from unittest import mock

import pytest
import torch

from lora_bridge.cli import main
from lora_bridge.rehearsal import install
from tests.support.ranks import ROOT


@pytest.fixture
def pip_commands(monkeypatch):
    commands = []

    def record(command):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(sys, "argv", ["install"])
    monkeypatch.setattr(subprocess, "run", record)
    # Whatever else the environment holds, these tests concern only Transformer Engine.
    monkeypatch.setattr(install, "WITH_DEPENDENCIES", ["torch"])
    monkeypatch.setattr(install, "WITHOUT_DEPENDENCIES", [])
    return commands


@pytest.fixture
def te_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "te_source_folder", lambda: tmp_path / "te")
    return tmp_path / "te"


def put_te(folder, version):
    (folder / "transformer_engine").mkdir(parents=True)
    (folder / "transformer_engine/__init__.py").touch()
    (info := folder / f"transformer_engine-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: transformer_engine\nVersion: {version}\n")


def test_does_nothing_when_all_is_there(pip_commands, te_folder):
    put_te(te_folder, install.TE_SOURCE.partition("==")[2])
    assert install.main() == 0
    assert pip_commands == []


def test_replaces_another_release_in_its_own_folder(pip_commands, te_folder):
    put_te(te_folder, "2.8.0")
    assert install.main() == 0
    assert [command[-4:] for command in pip_commands] == [["--no-deps", "--target", str(te_folder), install.TE_SOURCE]]
    assert not te_folder.exists()


def test_leaves_an_environment_with_its_own_te_alone(pip_commands, te_folder, tmp_path, monkeypatch, capsys):
    put_te(tmp_path / "site-packages", "2.18.0")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert install.main() == 2
    assert "already has Transformer Engine" in capsys.readouterr().err
    assert pip_commands == []


needs_312 = pytest.mark.skipif(sys.version_info < (3, 12), reason="the Megatron engine needs Python 3.12")


@pytest.fixture
def gpu_commands(monkeypatch):
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda command: commands.append(command) or mock.Mock(returncode=0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return commands


@needs_312
def test_a_gpu_machine_gets_the_extra_and_then_bridge_alone(gpu_commands):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = {requirement.partition(";")[0] for requirement in project["optional-dependencies"]["megatron"]}
    assert main(["install", "megatron", "--dry-run"]) == 0
    first, second = (command[command.index("--dry-run") + 1 :] for command in gpu_commands)
    assert set(first) == {"--no-build-isolation", f"torch=={metadata.version('torch')}", *extra}
    assert second == ["--no-deps", "megatron-bridge==0.8.0"]


@needs_312
def test_a_containers_own_te_is_kept(gpu_commands, tmp_path, monkeypatch):
    put_te(tmp_path, "2.18.0")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["install", "megatron"]) == 0
    assert len(gpu_commands) == 2
    assert not any("transformer-engine" in word for command in gpu_commands for word in command)


@needs_312
def test_a_torch_without_cuda_is_refused(gpu_commands, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["install", "megatron"]) == 2
    assert "is not a CUDA build" in capsys.readouterr().err
    assert gpu_commands == []


def test_a_dry_run_deletes_nothing(pip_commands, te_folder):
    put_te(te_folder, "2.8.0")
    assert main(["install", "rehearsal", "--dry-run"]) == 0
    assert te_folder.exists()
