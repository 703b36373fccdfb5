import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tmp_path_factory.getbasetemp() / "released-cache"))
