import pytest

from tests.trainer.runs import Run, save_model, save_recipe


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Holds tiny.yaml, its model, a `teacher` of another family, and the run `sft` with an adapter for the model."""
    folder = tmp_path_factory.mktemp("tasks")
    save_model(folder / "teacher", "qwen3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORA_BRIDGE_CACHE", str(folder / "cache"))
        Run(save_recipe(folder), folder / "sft", "train.steps=2", "train.lr=3e-2", "lora.rank=2").train()
    return folder


@pytest.fixture
def new_run(tiny_folder, tmp_path, monkeypatch):
    """`new_run(name, *overrides)` gives a run of tiny.yaml that has not started."""
    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tiny_folder / "cache"))
    monkeypatch.setattr("lora_bridge.trainer.session.draw_run", lambda recipe, best: None)
    return lambda name, *overrides: Run(tiny_folder / "tiny.yaml", tmp_path / name, "train.steps=3", *overrides)
