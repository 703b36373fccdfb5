"""`merge` and `export` in processes of their own, which get a real SIGKILL in the middle of their writing."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path

import pytest
import torch

from lora_bridge import UserError, save_adapter
from lora_bridge.cli import main
from lora_bridge.formats.staging import require_vacant, staged_folder
from lora_bridge.run_dir.folder import claim_folder
from tests.formats.adapters import adapted, base
from tests.support.ranks import Ranks

# Its process has run no threads, so it can be forked.
in_own_process = Ranks(1, join=False)
COMMANDS = {"merge": ["merge", "adapter"], "export": ["export", "adapter", "--format", "vllm"]}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base("llama").save_pretrained("base", max_shard_size="40KB")
    save_adapter(adapted("llama")[0], "adapter", base_model="base")


@contextmanager
def paused(arguments, function, call):
    """Forks the command, and holds it before that `call` of `os.function`. Yields a function that lets it finish.

    A command that is still held at the end of the block is killed.
    """
    torch.set_num_threads(1)
    ours, theirs = Pipe()
    if not (child := os.fork()):
        calls = []
        original = getattr(os, function)

        def hooked(*args):
            calls.append(args)
            if len(calls) == call:
                theirs.send("paused")
                theirs.recv()
            return original(*args)

        try:
            ours.close()
            setattr(os, function, hooked)
            theirs.send(main(arguments))
        finally:
            os._exit(0)

    def finish():
        ours.send("go on")
        return ours.recv()

    theirs.close()
    try:
        assert ours.recv() == "paused"
        yield finish
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def names_in(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("exists", "function"), [(False, "fsync"), (True, "fsync"), (True, "replace")])
@in_own_process
def test_a_killed_command_can_be_run_again_and_leaves_nothing(command, exists, function):
    if exists:
        os.mkdir("out")
    arguments = [*COMMANDS[command], "--out", "out"]
    with paused(arguments, function, 2):
        pass
    assert len(list(Path().rglob(".out.partial-*"))) == 1
    assert any(Path().glob("out/[!.]*")) == (function == "replace")
    assert main(arguments) == 0
    assert main([*COMMANDS[command], "--out", "whole"]) == 0
    assert names_in(".") == ["adapter", "base", "out", "whole"]
    assert names_in("out") == names_in("whole")


@in_own_process
def test_a_file_that_was_edited_after_the_kill_stays():
    os.mkdir("out")
    with paused([*COMMANDS["export"], "--out", "out"], "replace", 3):
        pass
    Path("out/README.md").write_text("Mine")
    with pytest.raises(UserError, match="not an empty folder"):
        require_vacant(Path("out"))
    assert names_in("out") == ["README.md"]


@in_own_process
def test_a_live_merge_is_left_alone_by_a_run_and_by_a_second_merge():
    arguments = [*COMMANDS["merge"], "--out", "run/merged"]
    with paused(arguments, "fsync", 1) as finish:
        with claim_folder(Path("run")), pytest.raises(UserError, match="Another process is writing"):
            require_vacant(Path("run/merged"))
        assert finish() == 0
    assert names_in("run") == [".lock", "merged"]


@in_own_process
def test_a_run_removes_a_killed_merge_but_no_folder_of_the_users():
    with paused([*COMMANDS["merge"], "--out", "run/merged"], "fsync", 1):
        pass
    os.mkdir("run/.notes.partial-results")
    with claim_folder(Path("run")):
        assert names_in("run") == [".lock", ".notes.partial-results"]


def test_a_leftover_without_a_lock_is_removed():
    Path("out/.out.partial-0123abcd").mkdir(parents=True)
    Path("out/.out.partial-0123abcd/model.safetensors").touch()
    assert main([*COMMANDS["merge"], "--out", "out"]) == 0
    assert not list(Path("out").glob(".*"))


def test_a_file_that_appears_meanwhile_is_not_replaced():
    os.mkdir("out")
    with pytest.raises(UserError, match="not an empty folder"), staged_folder(Path("out"), vacant=True) as staging:  # noqa: PT012
        (staging / "README.md").write_text("Ours")
        Path("out/README.md").write_text("Mine")
    assert Path("out/README.md").read_text() == "Mine"


def test_without_locks_the_process_id_decides(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with staged_folder(Path("live")), pytest.raises(UserError, match="Another process"):
        require_vacant(Path("live"))
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    os.mkdir(".out.partial-0123abcd")
    Path(".out.partial-0123abcd/.lock").write_text(f"{ended.pid} {socket.gethostname()}")
    require_vacant(Path("out"))
    assert names_in(".") == ["adapter", "base", "live"]
