import json
from contextlib import suppress
from functools import reduce

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lora_bridge.errors import UserError
from lora_bridge.recipe import dump_recipe, load_recipe
from lora_bridge.recipe.keys import KEYS

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
LETTERS = "aZ9 \t\r\0\x1b\x85\xa0é中\u2028\ufeff🙂/<>|%@`?"
awkward_text = (
    st.text(LETTERS) | st.text("01e.-_:#[]{},'\"*&!~= \n\\") | st.sampled_from(["007", "1e-4", "no", "08", "<<", "="])
)


def value_of(recipe, name):
    return reduce(getattr, name.split("."), recipe)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("lora.targets=attention,experts", ["attention", "experts"]),
        ("lora.targets=[attention, experts]", ["attention", "experts"]),
        ("lora.targets=[\"attention\",'experts']", ["attention", "experts"]),
        ("lora.targets=experts", ["experts"]),
        ("lora.targets=[*.q_proj,layers.[0,1].*]", ["*.q_proj", "layers.[0,1].*"]),
        ("lora.exclude=", []),
        ("lora.expert_rank=top_k", "top_k"),
        ("lora.expert_rank=4", 4),
        ("lora.expert_rank=None", None),
        ("train.lr=1e-4", 1e-4),
        ("train.steps=10_000", 10_000),
        ("train.betas=0.8,0.95", (0.8, 0.95)),
        ("train.max_grad_norm=null", None),
        ("train.recompute=True", True),
        ("train.recompute=selective", "selective"),
        ("model.revision=1.50", "1.50"),
        ("data.system_prompt=Answer: x=1 # {briefly}", "Answer: x=1 # {briefly}"),
        ("data.template_args={enable_thinking: false}", {"enable_thinking": False}),
    ],
)
def test_override_forms(write, override, expected):
    assert value_of(load_recipe(write(), [override]), override.partition("=")[0]) == expected


def test_a_section_takes_a_mapping(write):
    lora = load_recipe(write("lora: {alpha: 3}"), ["lora={rank: 2}"]).lora
    assert (lora.rank, lora.alpha) == (2, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rnak=1", "mean 'lora.rank'"),
        ("train.rank=1", "mean 'lora.rank'"),
        ("train.max_lenght=1", "mean 'data.max_length'"),
        ("trian.lr=1", "mean 'train.lr'"),
        ("lr=1", "mean 'train.lr'"),
        ("lora_alpha=1", "mean 'lora.alpha'"),
        ("Train.Batch-Size=1", "mean 'train.batch_size'"),
        ("train.learning_rate=1", "mean 'train.lr'"),
        ("parallel.zzz=1", "keys here are parallel.tp"),
        ("model=org/model", "section.*model.path"),
        ("train.lr", "key=value"),
        ("train.lr=nan", "finite"),
        ("train.lr=0,001", "without commas"),
        ("train.steps=1.5", "integer"),
        ("lora.rank=true", "integer"),
        ("lora.targets=", "at least 1"),
        ("train.betas=0.9", "too few"),
        ("data.path=", "empty"),
        ("extends=other", "--recipe"),
    ],
)
def test_a_bad_override_names_the_fix(write, override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write(), [override])


@seeded
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "train.lr": st.floats(0, 1e30),
            "train.seed": st.integers(0, 2**32),
            "train.recompute": st.booleans(),
            "train.eval_every": st.none() | st.integers(1, 10**9),
            "lora.targets": st.lists(st.text("ab.*_01", min_size=1), min_size=1),
            "data.system_prompt": awkward_text.filter(lambda text: text.lower() not in ("", "~", "null")),
        },
    )
)
def test_an_override_sets_its_key_and_nothing_else(write, values):
    path = write()
    spelled = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    base, recipe = load_recipe(path), load_recipe(path, [f"{name}={text}" for name, text in spelled.items()])
    for name in KEYS:
        assert value_of(recipe, name) == values.get(name, value_of(base, name))


@seeded
@given(
    awkward_text,
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | awkward_text,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
        max_leaves=6,
    ),
)
def test_the_dump_keeps_any_value_for_us_and_for_plain_pyyaml(write, text, value):
    base = load_recipe(write())
    data = base.data.model_copy(update={"system_prompt": text, "template_args": {"x": value}})
    recipe = base.model_copy(update={"data": data})
    dumped = dump_recipe(recipe)
    assert load_recipe(write(dumped, base="")) == recipe
    assert yaml.safe_load(dumped) == {"format_version": 1, **recipe.model_dump(mode="json")}


@settings(seeded, max_examples=200)
@given(st.sampled_from([*KEYS, "lora", "megatron.provider.x"]) | awkward_text, awkward_text)
def test_any_override_is_refused_cleanly_or_reruns(write, name, text):
    recipe = None
    with suppress(UserError):
        recipe = load_recipe(write(), [f"{name}={text}"])
    assert recipe is None or load_recipe(write(dump_recipe(recipe), base="")) == recipe


def test_other_data_does_not_inherit_a_shipped_recipes_subset_and_columns():
    assert load_recipe("gpt-oss-20b").data.columns.label == "solution"
    data = load_recipe("gpt-oss-20b", ["data.columns.prompt=ask", "data.path=org/mine"]).data
    assert (data.subset, data.columns.label, data.columns.prompt, data.eval_rows) == (None, None, "ask", 128)


def test_the_users_own_columns_stay_until_they_are_emptied(write):
    path = write("data.columns.label: gold\n")
    assert load_recipe(path, ["data.path=org/other"]).data.columns.label == "gold"
    assert load_recipe(path, ["data.columns={}"]).data.columns.label is None
