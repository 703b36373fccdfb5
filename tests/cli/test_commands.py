import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from lora_bridge.cli import main
from lora_bridge.recipe import locations

ROOT = Path(__file__).parents[2]
SCRIPT = str(ROOT / "scripts/train_lora.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


@pytest.fixture(autouse=True)
def recipe_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text("# A small run\n# More\nmodel: {path: org/model}\ndata: {path: org/data}\n")


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


def test_overrides_go_before_between_and_after_flags(capsys):
    assert main(["train", "lora.rank=2", "--recipe", "r.yaml", "lora.alpha=3", "--show", "lora.rank=4"]) == 0
    lora = yaml.safe_load(capsys.readouterr().out)["lora"]
    assert (lora["rank"], lora["alpha"]) == (4, 3)


@pytest.mark.parametrize(("flags", "expected"), [([], ["run"]), (["--rehearse"], ["check", "rehearse"])])
def test_train_hands_the_recipe_over_and_returns_the_status(monkeypatch, flags, expected):
    calls = []

    def recording(name):
        def call(recipe):
            calls.append((name, recipe.train.steps))
            return 7

        return call

    run = SimpleNamespace(run_recipe=recording("run"), check_settings=recording("check"))
    rehearse = SimpleNamespace(rehearse_recipe=recording("rehearse"))
    monkeypatch.setitem(sys.modules, "lora_bridge.trainer.run", run)
    monkeypatch.setitem(sys.modules, "lora_bridge.rehearsal.rehearse", rehearse)
    assert main(["train", "--recipe=r.yaml", *flags, "train.steps=3"]) == 7
    assert calls == [(name, 3) for name in expected]


def test_recipes_lists_names_with_descriptions(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(locations, "_SHIPPED_FOLDER", tmp_path)
    assert main(["recipes"]) == 0
    assert capsys.readouterr().out == "r  A small run\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "usage"),
        (["trian"], "Did you mean 'train'"),
        (["train"], "--recipe"),
        (["train", "--recipe", "r.yaml", "--rehears"], "Did you mean '--rehearse'"),
        (["train", "--recipe", "r.yaml", "--train.lr=1"], "key=value"),
        (["train", "--recipe", "r.yaml", "--learning_rate", "1e-4"], "key=value. Did you mean 'train.lr'?"),
        (["preview", "--recipe", "r.yaml", "--num-train-epochs=2"], "Did you mean 'train.epochs'?"),
        (["train", "--recipe", "r.yaml", "--output_dir", "out"], "Did you mean 'output_dir'?"),
        (["train", "--recipe", "r.yml"], "Did you mean 'r.yaml'"),
        (["train", "--recipe", "."], "is a folder"),
    ],
)
def test_a_mistake_gives_status_2_on_stderr(capsys, argv, message):
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert not out


@pytest.mark.parametrize(
    ("entry", "python_path"), [([SCRIPT], ""), (["-m", "lora_bridge", "train"], str(ROOT))], ids=["script", "module"]
)
def test_a_mistyped_key_is_refused_before_torch_is_imported(entry, python_path):
    result = python("-X", "importtime", *entry, "--recipe", "r.yaml", "lora.rnak=4", PYTHONPATH=python_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert "Did you mean 'lora.rank'" in result.stderr
    assert "Traceback" not in result.stderr
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_show_works_in_an_ascii_locale():
    Path("e.yaml").write_text("extends: r.yaml\ndata.system_prompt: Réponds\n", encoding="utf-8")
    result = python(SCRIPT, "--recipe", "e.yaml", "--show", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert yaml.safe_load(result.stdout)["data"]["system_prompt"] == "Réponds"


def test_torchrun_passes_our_flags_on_and_one_rank_shows():
    result = python(*TORCHRUN, SCRIPT, "--recipe", "r.yaml", "--rehearse", "--show", "lora.rank=5")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("format_version") == 1
    assert yaml.safe_load(result.stdout)["lora"]["rank"] == 5


def test_a_mistake_that_only_rank_1_meets_reaches_the_user():
    Path("worker.py").write_text(
        "import os, sys\nfrom lora_bridge.cli import main\n"
        "sys.exit(main(['train', '--recipe', 'r.yaml', '--show', f'lora.rank={1 - int(os.environ[\"RANK\"])}']))\n"
    )
    result = python(*TORCHRUN, "worker.py", PYTHONPATH=str(ROOT))
    assert result.returncode != 0
    assert "error (rank 1): override lora.rank" in result.stderr
    assert "lora.rank cannot be '0'" in result.stderr.partition("Root Cause")[2]


def test_workers_print_a_shared_mistake_once_and_their_own_too(capsys, monkeypatch, tmp_path):
    for rank, override in enumerate(["lora.rank=0", "lora.rank=0", "lora.alpha=0"]):
        folder = tmp_path / f"attempt_0/{rank}"
        folder.mkdir(parents=True)
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(folder / "error.json"))
        assert main(["train", "--recipe", "r.yaml", override]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("error: override lora.rank")
    assert second.startswith("error (rank 2): override lora.alpha")
