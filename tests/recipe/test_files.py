import glob
import gzip
import re
from pathlib import Path

import pytest

from lora_bridge.errors import UserError
from lora_bridge.recipe import dump_recipe, load_recipe, locations, shipped_recipes
from lora_bridge.recipe.keys import KEYS

ROOT = Path(__file__).parents[2]
TEXT = "model: {path: org/model}\ndata:\n  path: org/data\n  system_prompt: |-\n    Réponds\n    vite\ntrain.lr: 3e-4\n"


def test_every_shipped_recipe_loads_and_has_a_description():
    recipes = shipped_recipes()
    assert recipes
    assert sorted(recipes.values()) == sorted((ROOT / "recipes").rglob("*.y*ml"))
    for name, path in recipes.items():
        assert load_recipe(name).output_dir == str(Path.cwd() / "runs" / name)
        assert path.read_text(encoding="utf-8").startswith("# ")


def test_the_manual_lists_every_key_with_its_default(write):
    rows = dict(re.findall(r"^\| `([a-z_.]+)` \| (.+?) \|", (ROOT / "docs/recipes.md").read_text(), flags=re.M))
    assert rows.keys() - {"extends", "format_version"} == KEYS.keys()
    defaults = [f"{name}={rows[name].strip('`')}" for name, key in KEYS.items() if not key.field.is_required()]
    assert load_recipe(write(), defaults) == load_recipe(write())


@pytest.mark.parametrize(
    "raw",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.rstrip().encode(),
        f"\n\n---\n{TEXT}\n\n---\n".encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        r'{"model": {"path": "org/model"}, "data": {"path": "org/data", "system_prompt": "Réponds\nvite"},'
        r'"train.lr": 3e-4}'.encode(),
    ],
    ids=range(12),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, raw):
    (tmp_path / "r.yaml").write_bytes(raw)
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (recipe.model.path, recipe.data.system_prompt, recipe.train.lr) == ("org/model", "Réponds\nvite", 3e-4)


def test_an_unknown_encoding_is_named_not_guessed(tmp_path):
    (tmp_path / "r.yaml").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(UserError, match=r"line 5.*Save the file as UTF-8"):
        load_recipe(tmp_path / "r.yaml")


def test_a_scalar_is_read_as_its_key_requires(write):
    recipe = load_recipe(
        write(
            "model.revision: 1.50\ndata.split: no\ndata.subset: 007\ndata.eval_split: 'null'\n"
            "train: {steps: 010, lr: !!float 1e-5, batch_size: 1e3, recompute: yes, max_grad_norm: }\nlog:\n"
            "data.template_args: {a: 1e-4, b: '1e-4', c: [off, 12:30, ~], d: !!str 1}\n"
        )
    )
    data, train = recipe.data, recipe.train
    assert (recipe.model.revision, data.split, data.subset, data.eval_split) == ("1.50", "no", "007", "null")
    assert (train.steps, train.lr, train.batch_size, train.recompute, train.max_grad_norm) == (
        10,
        1e-5,
        1000,
        True,
        None,
    )
    assert data.template_args == {"a": 1e-4, "b": "1e-4", "c": [False, "12:30", None], "d": "1"}


def test_anchors_and_merges(write):
    recipe = load_recipe(write("parallel: {<<: {tp: 4, pp: 3}, tp: &n 2, ep: *n}\n"))
    assert (recipe.parallel.tp, recipe.parallel.pp, recipe.parallel.ep) == (2, 3, 2)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\n  lr: 2\n", "line 5: the key 'lr' is already on line 4"),
        ("train: {lr: 1}\ntrain.lr: 2\n", "line 4: the key 'train.lr' is already on line 3"),
        ("---\ntask: sft\n", "second YAML document"),
        ("train:\n\tlr: 1\n", "line 4.*not tabs"),
        ("lora: {targets: [*.q_proj]}\n", "quotes around a value that starts with"),
        ("task: !!python/name:os.getcwd ''\n", "do not use the tag"),
        ("task: \x07\n", "line 3: remove the control character"),
        ("```\n", "Markdown"),
        ("task:\xa0sft\nlog:\n", "Line 3 has a no-break space"),
        ("train:\n  lr:\xa01\n", "line 4: a no-break space"),
        ("format_version: 2\n", "format_version is '2'"),
        ("output_dir:\n", "output_dir is empty"),
        ("extends: [a, b]\n", "name one"),
        ("extends: absent.yaml\n", "extends: 'absent.yaml' is neither"),
        ("#" * 300_000, "at most 256 KiB"),
        ("task: " + "[" * 5000, "nested at most 20"),
        ("task: &a [*a]\n", "nested at most 20"),
        (ALIAS_BOMB, "at most 10,000"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 100}]\n", "256 KiB, aliases expanded"),
        ("".join(f"key{i}: 1\n" for i in range(4000)), "and more"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_bad_file_is_refused_with_the_cause(write, text, message):
    with pytest.raises(UserError, match=message) as caught:
        load_recipe(write(text))
    assert "recipe.yaml" in str(caught.value)


def test_missing_keys_are_named(write):
    with pytest.raises(UserError, match=r"(?s)model\.path is missing.*data\.path is missing"):
        load_recipe(write("task: sft", base=""))


def test_all_mistakes_come_together_with_their_origin(write):
    write("lora: {rnak: 4}\n", "parent.yaml")
    child = write("extends: parent.yaml\ntrain:\n  steps: 0\n", "child.yaml", base="")
    with pytest.raises(UserError) as caught:
        load_recipe(child, ["model.dtype=bf16"])
    _, first, second, third = str(caught.value).splitlines()
    assert "parent.yaml, line 3: unknown key 'lora.rnak'. Did you mean 'lora.rank'?" in first
    assert "child.yaml, line 3: train.steps cannot be '0'" in second
    assert "override model.dtype" in third
    assert "'bfloat16'" in third


def test_layers_apply_in_order_and_output_dir_is_not_inherited(write, tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "_SHIPPED_FOLDER", tmp_path / "shipped")
    write(
        "output_dir: elsewhere\nlora: {rank: 1, alpha: 1, dropout: 0.1, targets: [mlp]}\n"
        "megatron: {provider: {a: 1, b: 1}}\n",
        "shipped/base-0.5b.yaml",
    )
    child = write(
        "extends: base-0.5b\nlora: {rank: 2, alpha: 2, targets: [experts]}\nmegatron: {provider: {b: 2}}\n",
        "mine-1.5b.yml",
        base="",
    )
    recipe = load_recipe(child, ["lora.rank=9", "lora.rank=3", "megatron.provider.c=1e-3"])
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.dropout, recipe.lora.targets) == (3, 2, 0.1, ["experts"])
    assert recipe.megatron.provider == {"a": 1, "b": 2, "c": 1e-3}
    assert recipe.output_dir == str(tmp_path / "runs/mine-1.5b")
    assert load_recipe(child, ["megatron.provider={}"]).megatron.provider == {}
    with pytest.raises(UserError, match=r"Did you mean 'base-0\.5b'"):
        load_recipe("base-05b")


def test_cycles_and_endless_chains_are_refused(write):
    write("extends: sub/b.yaml", "a.yaml")
    write("extends: ../a.yaml", "sub/b.yaml")
    with pytest.raises(UserError, match=r"cycle: \S*a.yaml -> \S*b.yaml -> \S*a.yaml"):
        load_recipe("a.yaml")
    for number in range(20):
        write(f"extends: {number + 1}.yaml", f"{number}.yaml")
    with pytest.raises(UserError, match="at most 16 files"):
        load_recipe("0.yaml")


def test_paths_resolve_and_the_dump_reruns_anywhere(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    beside, here = write(name="mes données/a [1] é.jsonl"), write(name="eval.jsonl")
    text = "model.path: org/model\ndata:\n  path: a [1] é.jsonl\n  eval_path: eval.jsonl\nlora.init_from: ~/adapter\n"
    recipe = load_recipe(write(text, "mes données/r.yaml", base=""), ["output_dir=007"])
    assert (recipe.model.path, recipe.data.path, recipe.data.eval_path) == ("org/model", str(beside), str(here))
    assert (recipe.lora.init_from, recipe.output_dir) == (str(tmp_path / "home/adapter"), str(tmp_path / "007"))

    saved = write(dump_recipe(recipe), "home/saved.yaml", base="")
    monkeypatch.chdir(saved.parent)
    assert load_recipe("~/saved.yaml") == recipe
    assert load_recipe(saved, ["data.path=generated:sums"]).data.path == "generated:sums"


def test_a_path_that_could_be_two_files_is_refused(write, tmp_path):
    write(name="train.jsonl")
    write(name="sub/train.jsonl")
    recipe = write("model.path: org/model\ndata.path: train.jsonl\n", "sub/r.yaml", base="")
    with pytest.raises(UserError, match=r"line 2: 'train\.jsonl' could be"):
        load_recipe(recipe)
    assert load_recipe(recipe, ["data.path=train.jsonl"]).data.path == str(tmp_path / "train.jsonl")


@pytest.mark.parametrize(
    "line",
    [
        "data.eval_path: https://me:SECRET@example.com/a.jsonl",
        "data.eval_path: https://example.com/a.jsonl?X-Amz-Signature=SECRET",
        "model.token: SECRET",
        "model.revision: hf_" + "SECRET" * 6,
        "megatron.provider: {storage: {api_key: SECRET}}",
        "log.wandb_project: a: SECRET",
    ],
)
def test_a_secret_is_refused_and_not_repeated(write, line):
    with pytest.raises(UserError) as caught:
        load_recipe(write(line))
    assert "SECRET" not in str(caught.value)


def test_special_tokens_are_not_taken_for_secrets(write):
    assert load_recipe(write("data.template_args: {eos_token: </s>}")).data.template_args == {"eos_token": "</s>"}


def test_a_reward_file_is_found_beside_the_recipe(write):
    file = write(name="sub/mine.py")
    assert locations.resolve_code("mine.py:f", file.parent) == f"{file}:f"
    weights = {"math": 1, "mine:f": 2, "mine.py:f": 3}
    assert locations.resolve_code(weights, file.parent) == {"math": 1, "mine:f": 2, f"{file}:f": 3}


def test_a_callers_default_yields_to_files_and_overrides(write):
    file = write("model.path: org/model\nlora.rank: 4\n", base="")
    defaults = {"data.path": "generated:mixed", "lora.rank": 1, "train.steps": 1}
    recipe = load_recipe(file, ["train.steps=7"], defaults=defaults)
    assert (recipe.data.path, recipe.lora.rank, recipe.train.steps) == ("generated:mixed", 4, 7)


def test_a_glob_is_looked_for_beside_the_recipe(write):
    shard = write(name="set [1]/data/a.jsonl")
    recipe = load_recipe(write("data: {path: data/*.jsonl}", "set [1]/recipe.yaml", base="model: {path: m}\n"))
    assert glob.glob(recipe.data.path) == [str(shard)]
