"""Two processes under torchrun, on the transformers engine. two_ranks.py holds what they do."""

import os
import subprocess
import sys

import pytest

from tests.launch import ROOT
from tests.trainer.runs import Run, assert_close, assert_identical


@pytest.fixture(scope="module")
def launched(recipe_file, tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("two_ranks")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--shutdown-timeout=300"]
    command += ["-m", "tests.trainer.two_ranks", recipe_file, root]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        try:
            printed = job.communicate(timeout=600)[0].decode()
        finally:
            job.terminate()
    assert [path.read_text() for path in root.glob("status-*")] == ["143", "143"], printed
    return lambda name: Run(recipe_file, root / name), printed


def test_two_processes_give_the_figures_of_one(launched, uninterrupted):
    assert_close(launched[0]("whole"), uninterrupted)


def test_a_signal_to_one_rank_or_an_error_on_all_loses_nothing(launched):
    assert_identical(launched[0]("parts"), launched[0]("whole"))


def test_only_the_first_rank_prints_and_writes(launched):
    run_named, printed = launched
    assert printed.count("step 6/6  loss") == printed.count("The adapter is in") == 2
    assert not run_named("elsewhere").folder.exists()


def test_sigterm_to_torchrun_saves_and_one_process_continues(launched, uninterrupted):
    run = launched[0]("signalled")
    assert run.checkpoints() == ["step-000002", "step-000003"]
    assert_close(run.train(), uninterrupted)
