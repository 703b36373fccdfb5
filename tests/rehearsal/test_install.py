import subprocess
import sys

import pytest

from lora_bridge.rehearsal import install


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
