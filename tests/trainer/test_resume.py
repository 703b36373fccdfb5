"""Resuming on the transformers engine, and what may not be resumed."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import ModelSection
from lora_bridge.run_dir.fingerprint import base_fingerprint
from tests.tiny_models import tiny_model
from tests.trainer.runs import Run, assert_identical, grpo_overrides, save_model


class KilledError(BaseException):
    """Passes every handler, as a kill does."""


def kill(*_):
    raise KilledError


def copy_of(source, run):
    shutil.copytree(source.folder, run.folder)
    return run


def write_rows(path, answer="yes"):
    path.write_text("".join(json.dumps({"question": f"Is {n} a number?", "answer": answer}) + "\n" for n in range(7)))
    return path


@pytest.mark.parametrize(("family", "experts"), [("gpt_oss", "per_expert"), ("qwen3_moe", "shared_outer")])
def test_three_steps_and_three_more_equal_six_in_bf16(recipe_file, tmp_path, family, experts):
    save_model(tmp_path / "model", family)
    # Seven rows, so that the second half starts inside an epoch and crosses into the next.
    settings = ("model.dtype=bfloat16", "lora.dropout=0.2", "lora.b_lr_ratio=2", f"lora.experts={experts}")
    settings += (f"data.path={write_rows(tmp_path / 'rows.jsonl')}", f"model.path={tmp_path / 'model'}")
    whole = Run(recipe_file, tmp_path / "whole", *settings).train()
    assert_identical(Run(recipe_file, tmp_path / "halves", *settings).train("train.steps=3").train(), whole)


def test_grpo_resumes_exactly_with_its_reference(recipe_file, uninterrupted, tmp_path):
    initial = shutil.copytree(uninterrupted.folder / "adapter", tmp_path / "initial")
    settings = (
        *grpo_overrides(recipe_file, initial),
        "model.dtype=bfloat16",
        "lora.dropout=0.1",
        "grpo.updates_per_rollout=2",
    )
    whole = Run(recipe_file, tmp_path / "whole", *settings).train()
    halves = Run(recipe_file, tmp_path / "halves", *settings).train("train.steps=3")
    shutil.rmtree(initial)
    assert_identical(halves.train(), whole)
    assert halves.lines("samples.jsonl") == whole.lines("samples.jsonl")
    assert whole.column("kl")[0] == 0 < whole.column("kl")[3]


def test_steps_after_the_checkpoint_are_logged_once(run, uninterrupted, before_step, capsys):
    before_step(6, kill)
    with pytest.raises(KilledError):
        run.train()
    assert run.column("step") == [1, 2, 3, 4, 5]
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    (run.folder / "samples.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in (3, 4, 4, 5)))
    (run.folder / "checkpoints" / ".step-000006.partial-0123abcd").mkdir()
    first_lines = run.lines("samples.jsonl")[:3]

    assert_identical(run.train(), uninterrupted)
    assert "Resuming after step 4" in capsys.readouterr().out
    assert run.lines("samples.jsonl") == first_lines
    assert run.checkpoints() == ["step-000004", "step-000006"]


def test_a_run_killed_before_its_first_checkpoint_starts_again_with_any_recipe(run, uninterrupted, before_step):
    with pytest.raises(UserError, match="matches nothing"):
        run.train("lora.targets=atention")
    before_step(2, kill)
    with pytest.raises(KilledError):
        run.train("lora.rank=5")
    assert_identical(run.train(), uninterrupted)


def test_the_last_step_is_always_saved_and_the_newest_are_kept(run):
    assert run.train("train.steps=1", "train.save_every=50").checkpoints() == ["step-000001"]
    run.train("train.steps=5", "train.save_every=1", "train.keep_checkpoints=3")
    assert run.checkpoints() == ["step-000003", "step-000004", "step-000005"]


def test_the_earlier_adapter_stays_until_the_new_one_is_whole(run, uninterrupted, monkeypatch):
    earlier = run.train("train.steps=3").adapter()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda _, target: kill(target.write_bytes(b"half")))
        with pytest.raises(KilledError):
            run.train()
    torch.testing.assert_close(run.adapter(), earlier, rtol=0, atol=0)
    assert run.checkpoints()[-1] == "step-000006"
    assert_identical(run.train(), uninterrupted)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def miscount(path):
    path.write_text(path.read_text().replace('"num_updates": 5', '"num_updates": 7'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("adapter_model.safetensors", truncate),
        ("second_moments.safetensors", flip_last_bit),
        ("first_moments.safetensors", lambda path: path.unlink()),
        ("checkpoint.json", truncate),
        ("checkpoint.json", miscount),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(run, uninterrupted, capsys, name, damage):
    damage(run.train("train.steps=5").checkpoint(5) / name)
    assert_identical(run.train(), uninterrupted)
    printed = capsys.readouterr().out
    assert f"step-000005 is damaged, and is not used: {name}" in printed
    assert "Resuming after step 4" in printed
    assert run.checkpoints() == ["step-000004", "step-000005.damaged-1", "step-000006"]


def test_with_no_whole_checkpoint_nothing_is_touched(run, uninterrupted):
    copy_of(uninterrupted, run)
    shutil.rmtree(run.folder / "adapter")
    for step in (4, 6):
        truncate(run.checkpoint(step) / "first_moments.safetensors")
    files = run.files()
    with pytest.raises(UserError, match=r"(?s)no whole checkpoint.*step-000006 is damaged.*step-000004.*start again"):
        run.train()
    assert run.files() == files


def test_a_newer_format_is_not_taken_for_damage(run, uninterrupted):
    path = copy_of(uninterrupted, run).checkpoint(6) / "checkpoint.json"
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match=r"has format 2.*Upgrade"):
        run.train("train.steps=8")


def test_a_finished_run_is_left_as_it_is(run, uninterrupted, capsys):
    files = copy_of(uninterrupted, run).files()
    run.train()
    assert "finished at step 6" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"finished run with other settings:\n  train.lr: was 0.01, is now 0.5\nRaise"):
        run.train("train.lr=0.5")
    with pytest.raises(UserError, match=r"has reached step 6, and train\.steps is 4"):
        run.train("train.steps=4")
    assert run.files() == files

    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(UserError, match=r"(?s)finished run, and no whole checkpoint.*lora.init_from="):
        run.train("train.steps=8")
    (run.folder / "adapter" / "training.json").unlink()
    with pytest.raises(UserError, match="adapter would be overwritten"):
        run.train()


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("lora.rank=4", "lora.rank: was 3, is now 4"),
        ("lora.alpha=7", "lora.alpha: was 6.0, is now 7.0"),
        ("lora.targets=attention", 'lora.targets: was ["attention", "experts"], is now ["attention"]'),
        ("lora.init_from=nowhere", 'lora.init_from: was null, is now "nowhere"'),
        ("train.seed=1", "train.seed: was 0, is now 1"),
        ("train.batch_size=4", "train.batch_size: was 3, is now 4"),
        ("data.shuffle=false", "data.shuffle: was true, is now false"),
        ("data.system_prompt=Hi", 'other rows or tokens\n  data.system_prompt: was null, is now "Hi"'),
    ],
)
def test_another_run_is_refused_with_the_difference(run, uninterrupted, override, difference):
    files = copy_of(uninterrupted, run).files()
    with pytest.raises(UserError, match="holds another run") as refusal:
        run.train("train.steps=8", override)
    assert difference in str(refusal.value)
    assert run.files() == files


def test_other_changes_are_shown_and_take_effect(run, uninterrupted, capsys):
    copy_of(uninterrupted, run).train("train.steps=7", "train.lr=0", "lora.targets=experts,attention")
    assert "  train.steps: was 6, is now 7\n  train.lr: was 0.01, is now 0.0\n" in capsys.readouterr().out
    assert run.column("step") == list(range(1, 8))
    torch.testing.assert_close(run.adapter(), uninterrupted.adapter(), rtol=0, atol=0)


def test_model_and_data_go_by_their_content(run, tmp_path):
    model, rows = tmp_path / "model", write_rows(tmp_path / "rows.jsonl")
    save_model(model)
    run.train("train.steps=1", f"model.path={model}", f"data.path={rows}")
    model, rows = model.rename(tmp_path / "moved"), rows.rename(tmp_path / "moved.jsonl")
    moved = (f"model.path={model}", f"data.path={rows}")
    assert run.train("train.steps=2", *moved).column("step") == [1, 2]

    write_rows(rows, answer="Yes")
    with pytest.raises(UserError, match=r"the training data: .*moved\.jsonl gives other rows"):
        run.train(*moved)
    write_rows(rows)
    weights = load_file(model / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, model / "model.safetensors")
    with pytest.raises(UserError, match=r"the base model: .*moved has other weights"):
        run.train(*moved)
    save_model(model, rms_norm_eps=0.1)
    with pytest.raises(UserError, match="the base model"):
        run.train(*moved)


def test_a_hub_model_is_recognised_once_all_its_shards_are_here(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "0" * 40
    folder = tmp_path / "models--some--model" / "snapshots" / commit
    named = ModelSection(path="some/model", revision=commit)
    assert base_fingerprint(named) is None
    tiny_model("llama", vocab_size=20_000).save_pretrained(folder, max_shard_size="1MB")
    whole = base_fingerprint(named)
    assert whole == base_fingerprint(ModelSection(path=str(folder))) is not None

    largest = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    weights = load_file(largest)
    weights["model.embed_tokens.weight"][15_000:15_200] += 1
    save_file(weights, tmp_path / "edited", {"format": "pt"})
    (tmp_path / "edited").replace(largest)
    assert base_fingerprint(named) not in (None, whole)
    largest.unlink()
    assert base_fingerprint(named) is None


def test_the_initial_adapter_is_needed_only_to_start(recipe_file, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    initial = shutil.copytree(uninterrupted.folder / "adapter", tmp_path / "initial")
    settings = ("lora.init_from=initial", "lora.rank=9", "lora.dropout=0.1")
    whole = Run(recipe_file, tmp_path / "whole", *settings).train()
    parts = Run(recipe_file, tmp_path / "parts", *settings).train("train.steps=2")
    shutil.rmtree(initial)
    parts.train("train.steps=4")
    with pytest.raises(UserError, match=r"lora\.init_from: was"):
        parts.train("lora.init_from=another")
    Run(recipe_file, tmp_path / "other", "lora.targets=q_proj").train("train.steps=1")
    (tmp_path / "other" / "adapter").rename(initial)
    assert_identical(parts.train(), whole)
