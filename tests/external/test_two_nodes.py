"""A run on two nodes that share no disk: `make test-nodes`. It needs root, and the programs unshare, nsenter and ip."""

import shutil
import time
from contextlib import contextmanager

import pytest

from tests.external.nodes import LINK, two_nodes
from tests.support.ranks import HAS_BRIDGE
from tests.trainer.runs import Run, assert_close, save_recipe

LOST_CONTACT = "This process cannot reach another one of the run"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return save_recipe(tmp_path_factory.mktemp("inputs")).parent


@pytest.fixture(scope="module")
def one_process(inputs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORA_BRIDGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        return Run(inputs / "tiny.yaml", tmp_path_factory.mktemp("one_process")).train()


@pytest.fixture
def nodes(inputs, tmp_path):
    with two_nodes(tmp_path) as nodes:
        for node in nodes:
            shutil.copytree(inputs, node.disk, dirs_exist_ok=True)
        yield nodes


def start(nodes, *overrides):
    for node in nodes:
        node.start("-m", "tests.external.pausing_worker", "--recipe", "tiny.yaml", "output_dir=run", *overrides)


@contextmanager
def paused(nodes, step, *overrides):
    """Starts the run, and holds the second node before `step` for the length of the block."""
    second = nodes[1]
    (second.disk / f"pause-{step}").touch()
    start(nodes, *overrides)
    while not (second.disk / "paused").exists():
        assert all(node.process.poll() is None for node in nodes), [node.wait() for node in nodes]
        time.sleep(0.1)
    yield
    (second.disk / "paused").unlink()
    (second.disk / f"pause-{step}").unlink()


def assert_lost_contact(node):
    status, output = node.wait()
    assert status != 0
    assert LOST_CONTACT in output
    assert "pausing_worker.py" not in output  # There is no traceback from the worker.


def assert_finishes_as(one_process, nodes):
    assert [node.wait()[0] for node in nodes] == [0, 0]
    print("Largest relative difference:", assert_close(Run(None, nodes[0].disk / "run"), one_process))
    assert not (nodes[1].disk / "run").exists()


def test_a_run_survives_a_killed_node_and_a_cut_link_and_equals_one_process(nodes, one_process):
    first, second = nodes
    timeout = "parallel.timeout=60"
    with paused(nodes, 3, timeout):
        second.crash()
    assert_lost_contact(first)

    with paused(nodes, 6, timeout):
        second.ip("link", "set", LINK, "down")
    assert_lost_contact(first)
    assert_lost_contact(second)
    assert "Resuming after step 2" in first.wait()[1]

    second.ip("link", "set", LINK, "up")
    start(nodes, timeout)
    assert_finishes_as(one_process, nodes)
    assert "Resuming after step 4" in first.wait()[1]


@pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
def test_experts_split_between_nodes_survive_the_first_ones_death_and_equal_one_process(nodes, one_process):
    first, second = nodes
    layout = ("engine=megatron", "parallel.ep=2", "parallel.timeout=120")
    with paused(nodes, 4, *layout):
        first.crash()
    assert_lost_contact(second)
    start(nodes, *layout)
    assert_finishes_as(one_process, nodes)
    assert "Resuming after step 2" in first.wait()[1]
