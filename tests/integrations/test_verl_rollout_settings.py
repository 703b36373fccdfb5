"""Finding the rollout settings of the verl worker that is building the model."""

from types import SimpleNamespace

import pytest

from lora_bridge.errors import UserError
from lora_bridge.integrations.verl import _rollout_server


class Worker:
    def __init__(self, **rollout):
        self.config = SimpleNamespace(rollout=SimpleNamespace(**rollout))

    def init_model(self):
        return _rollout_server(None)


def test_the_workers_settings_are_found_and_checked(caplog):
    assert Worker(name="sglang", checkpoint_engine=SimpleNamespace(backend="naive")).init_model() == "sglang"
    with pytest.raises(UserError, match="sends only base weights"):
        Worker(name="vllm", checkpoint_engine=SimpleNamespace(backend="nccl")).init_model()
    assert not caplog.records


def test_settings_that_cannot_be_found_are_reported(caplog):
    assert _rollout_server(None) is None
    assert _rollout_server("vllm") == "vllm"
    assert Worker(name="vllm").init_model() == "vllm"
    assert caplog.text.count("cannot find rollout.checkpoint_engine.backend") == 3
