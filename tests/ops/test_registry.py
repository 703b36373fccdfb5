"""What the registry does with a fast path that is wrong, broken or out of place."""

import pytest
import torch

from lora_bridge.adapters.self_check import compare_with_reference
from lora_bridge.cli.diagnosis import fast_path_checks
from lora_bridge.ops import registry
from lora_bridge.ops.registry import FastPath
from tests.support.ranks import ROOT

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "FAST_PATHS", {})


def doubling(factor, calls):
    def check(device, dtype):
        calls.append(dtype)
        compare_with_reference(lambda draw: factor * draw(5), lambda draw: 2 * draw(5), device, dtype)

    return FastPath("doubling", check, unsupported_reason=lambda device: None)


@pytest.mark.filterwarnings("error")
def test_a_path_that_matches_is_checked_once(empty_registry):
    calls = []
    path = doubling(2, calls)
    assert [path.works(CPU, torch.float32) for _ in range(3)] == [True] * 3
    assert calls == [torch.float32]


@pytest.mark.parametrize(("factor", "result", "reason"), [(2.001, "wrong", "differs"), (None, "unusable", "TypeError")])
def test_a_path_that_fails_warns_with_the_reason(factor, result, reason, empty_registry):
    path = doubling(factor, [])
    with pytest.warns(UserWarning, match=f"'doubling' is off.*{reason}"):
        assert not path.works(CPU, torch.float32)
    assert path.report(CPU, torch.float32).result == result


def test_missing_triton_is_news_only_on_a_gpu(empty_registry, recwarn):
    path = FastPath("kernel", lambda device, dtype: None, unsupported_reason=lambda device: "Triton is not installed")
    assert not path.works(CPU, torch.float32)
    assert not recwarn
    with pytest.warns(UserWarning, match="Triton is not installed"):
        assert not path.works(GPU, torch.float32)


def test_doctor_reports_every_fast_path_in_the_source():
    declared = sum(path.read_text().count(" = FastPath(") for path in (ROOT / "lora_bridge").rglob("*.py"))
    report = dict(fast_path_checks(CPU))
    assert len(report) == declared
    assert report["RMS norm"]["result"] == "deferred"
    assert report["paged attention"]["result"] == "unusable"


def test_cards_before_ampere_take_the_plain_code_and_are_told(empty_registry, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.warns(UserWarning, match="Ampere"):
        assert not FastPath("kernel", lambda device, dtype: None).works(GPU, torch.bfloat16)
