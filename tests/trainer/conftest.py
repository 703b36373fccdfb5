import pytest

from lora_bridge.tasks.sft.task import SftTask
from tests.trainer.runs import Run, save_recipe


@pytest.fixture(scope="session")
def recipe_file(tmp_path_factory):
    return save_recipe(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="module", autouse=True)
def cache(recipe_file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORA_BRIDGE_CACHE", str(recipe_file.parent / "cache"))
        yield


@pytest.fixture(scope="module")
def uninterrupted(recipe_file, cache):
    """Shared: copy it before changing it. Only the first module to ask trains it."""
    return Run(recipe_file, recipe_file.parent / "uninterrupted").train()


@pytest.fixture
def run(recipe_file, tmp_path):
    return Run(recipe_file, tmp_path / "a run é")


@pytest.fixture
def before_step(monkeypatch):
    """`before_step(3, action)` calls `action()` the next time that SFT starts step 3."""
    actions, train_step = {}, SftTask.train_step

    def hooked(task, step, lr):
        actions.pop(step, lambda: None)()
        return train_step(task, step, lr)

    monkeypatch.setattr(SftTask, "train_step", hooked)
    return actions.__setitem__
