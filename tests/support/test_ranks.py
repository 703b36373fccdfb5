"""Many tests can fail only through `Ranks`, so it must report every way in which a rank can go wrong."""

import os
import time
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support.ranks import Ranks

two_processes = Ranks(2, prepare=None, join=False)


def describe(greeting):
    print(greeting, os.environ["RANK"])
    return os.environ["RANK"], os.environ.get("SET_BY_THE_TEST"), os.getcwd()


def go_wrong_on_the_second_rank(how):
    rank = int(os.environ["RANK"])
    if how == "assert":
        assert rank + 40 == 40
    if how == "exit" and rank == 1:
        os._exit(3)
    time.sleep(600)  # As a rank does that waits for the other in a collective.


def test_a_call_sees_the_tests_environment_and_gives_results_and_output(tmp_path, monkeypatch, capsys):
    two_processes.run(os.getpid)
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")
    monkeypatch.chdir(tmp_path)
    assert two_processes.run(describe, "hello") == [(rank, "yes", str(tmp_path)) for rank in "01"]
    two_processes.run(describe, greeting="again")
    printed = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("-----")]
    assert printed == ["hello 0", "hello 1", "again 0", "again 1"]


def set_variable(name):
    os.environ[name] = "yes"


def test_a_rank_keeps_its_own_variables_and_loses_those_that_the_test_unsets(monkeypatch):
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")
    two_processes.run(set_variable, "SET_BY_THE_RANK")
    monkeypatch.delenv("SET_BY_THE_TEST")
    assert two_processes.run(os.getenv, "SET_BY_THE_TEST") == [None, None]
    assert two_processes.run(os.getenv, "SET_BY_THE_RANK") == ["yes", "yes"]


def test_calls_share_processes_unless_they_ask_for_fresh_ones():
    shared = two_processes.run(os.getpid)
    assert two_processes.run("os:getpid") == shared
    fresh = replace(two_processes, fresh=True).run(os.getpid)
    assert len({*shared, *fresh, *two_processes.run(os.getpid)}) == 6


@pytest.mark.parametrize(("how", "message"), [("assert", r"assert \(1 \+ 40\) == 40"), ("exit", "with status 3")])
def test_one_ranks_failure_fails_that_call_alone(how, message):
    with pytest.raises(AssertionError, match=f"(?s)rank 1.*{message}"):
        two_processes.run(go_wrong_on_the_second_rank, how)
    assert two_processes.run("os:getenv", "RANK") == ["0", "1"]


def test_ranks_that_hang_are_ended_and_say_where(capsys):
    two_processes.run(describe, "started")
    with pytest.raises(AssertionError, match=r"Ranks \[0, 1\] were still running"):
        replace(two_processes, timeout=2).run(go_wrong_on_the_second_rank, "hang")
    assert capsys.readouterr().out.count("in go_wrong_on_the_second_rank") == 2


def test_a_failed_import_in_the_server_is_reported():
    with (
        closing(Ranks(prepare="no_such_module:prepare")) as ranks,
        pytest.raises(AssertionError, match="no_such_module"),
    ):
        ranks.run(os.getpid)


@two_processes
def fail_with_the_rank(prefix):
    pytest.fail(prefix + os.environ["RANK"])


def test_a_decorated_body_runs_on_the_ranks():
    with pytest.raises(AssertionError, match=r"Failed: on rank [01]"):
        fail_with_the_rank(prefix="on rank ")
