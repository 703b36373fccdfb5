"""The one cache folder."""

from lora_bridge.cache import cache_folder
from lora_bridge.cpu_runtime.bytecode_cache import retargeted_code


def test_our_variable_wins_over_xdg_and_xdg_over_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("LORA_BRIDGE_CACHE", "")
    assert cache_folder() == tmp_path / ".cache" / "lora_bridge"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg" / "lora_bridge"
    monkeypatch.setenv("LORA_BRIDGE_CACHE", "~/mine")
    assert cache_folder() == tmp_path / "mine"


def test_the_cpu_runtime_keeps_its_bytecode_there(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tmp_path))
    retargeted_code(b"device = 'cuda'", "module.py", claim_cuda=False)
    assert len(list((tmp_path / "cpu-bytecode").iterdir())) == 1
