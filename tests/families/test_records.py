"""How records are found, and that no other code knows one family from another."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lora_bridge
from lora_bridge import families
from lora_bridge.families import Family, all_families, family_named, family_of, family_of_megatron
from lora_bridge.formats.consumers import consumer_for
from lora_bridge.models.adapted import find_sites
from lora_bridge.planning.known_models import known_config
from lora_bridge.spec import is_moe, select_projections
from tests.tiny_models import EVERY_FAMILY, auto_class, tiny_config

PACKAGE = Path(lora_bridge.__file__).parent
GENERIC = Family(model_type="")
# Config keys that only some families have. `num_experts` is left out, since it is also a word of our own.
FAMILY_KEYS = {
    *GENERIC.expert_count_keys,
    *GENERIC.top_k_keys,
    GENERIC.logit_multiplier_key,
    GENERIC.logit_divisor_key,
    GENERIC.logit_softcap_key,
} - {"num_experts"}


def family_tests_in(source):
    """Returns the lines that name a family or one of its config keys, or that read a model type.

    A model type may be read only to go into a message, to be passed on under the same name, or to get its record.
    """
    tree = ast.parse(source)
    allowed = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FormattedValue) or (isinstance(node, ast.keyword) and node.arg == "model_type"):
            allowed.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "family_named":
            allowed.update(node.args)
    lines = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            is_test = node.value in {"model_type", *all_families(), *FAMILY_KEYS}
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Load):
            word = node.attr if isinstance(node, ast.Attribute) else node.id
            is_test = word == "model_type" and node not in allowed
            is_test |= isinstance(node, ast.Attribute) and word in FAMILY_KEYS
        else:
            is_test = False
        if is_test:
            lines.add(node.lineno)
    return sorted(lines)


def test_no_code_outside_the_records_tests_the_model_type():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "families"]
    assert len(paths) > 100
    found = [f"{path.relative_to(PACKAGE)}:{line}" for path in paths for line in family_tests_in(path.read_text())]
    assert found == [], "Put the fact in lora_bridge/families, and ask family_of(config) for it."


@pytest.mark.parametrize(
    "source",
    [
        "config.model_type == 'new'",
        "kind = config.model_type",
        "model_type in LISTED",
        "TABLE[config.model_type]",
        "values['model_type'].startswith('new')",
        "name == 'gpt_oss'",
        "getattr(config, 'num_local_experts', 0)",
        "config.num_experts_per_tok",
    ],
)
def test_the_scan_notices(source):
    assert family_tests_in(source) == [1]


def test_the_records_load_without_torch_or_transformers():
    code = "import sys, lora_bridge.families as f; f.all_families(); print({'torch', 'transformers'} & {*sys.modules})"
    result = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr


@pytest.fixture
def add_record_file(tmp_path, monkeypatch):
    def add(model_type):
        source = f"from lora_bridge.families.family import Family\nNEW = Family(model_type={model_type!r})\n"
        (tmp_path / "zz_added.py").write_text(source)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
        all_families.cache_clear()

    yield add
    sys.modules.pop("lora_bridge.families.zz_added", None)
    all_families.cache_clear()


def test_a_new_file_is_found_without_a_list(add_record_file):
    add_record_file("newcomer")
    assert family_of({"model_type": "newcomer"}) is sys.modules["lora_bridge.families.zz_added"].NEW


def test_a_second_record_for_one_model_type_is_an_error(add_record_file):
    add_record_file("llama")
    with pytest.raises(RuntimeError, match="second record for llama"):
        all_families()


@pytest.mark.parametrize("config", [None, {}, {"model_type": ["llama"]}, SimpleNamespace(model_type="unheard_of")])
def test_any_other_model_gets_the_generic_record_which_promises_nothing(config):
    family = family_of(config)
    assert not any((family.vllm.moe_blocks, family.sglang.moe_blocks, family.trains_on_megatron))
    assert family.num_experts(config) == 0


def test_a_megatron_config_needs_every_marker_of_a_family():
    assert family_of_megatron(SimpleNamespace(glu_linear_offset=1.0, softmax_type="learnable")).interleaves_gate_up
    assert not family_of_megatron(SimpleNamespace(glu_linear_offset=1.0, softmax_type="vanilla")).interleaves_gate_up


@pytest.mark.parametrize("family", all_families().values(), ids=all_families())
def test_a_record_that_promises_support_is_in_the_test_table(family):
    promises = family.vllm.moe_blocks or family.sglang.moe_blocks or family.trains_on_megatron or family.known_models
    assert family.model_type in EVERY_FAMILY or not promises
    for name in family.known_models:
        assert family_of(known_config(name)) is family


def served_share(model, server):
    """Returns the docs' word for how much of `all-linear` the server takes."""
    projections = select_projections(["all-linear"], (), find_sites(model).projections)
    served = [p for p in projections if not consumer_for(server).unsupported_reason(p, model.config)]
    if len(served) in (0, len(projections)):
        return "yes" if served else "no"
    return "attention" if is_moe(projections) and not is_moe(served) else "most"


def test_the_support_table_in_the_docs_agrees_with_the_records():
    text = (Path(__file__).parents[2] / "docs" / "families.md").read_text()
    rows = re.findall(r"^\| [^|`]+ \| `(?!model_type)(\w+)` \| (.+) \|$", text, re.MULTILINE)
    assert len(rows) > 7
    for name, cells in rows:
        family = family_named(name)
        with torch.device("meta"):
            model = auto_class(name).from_config(tiny_config(name))
        servers = [served_share(model, server) for server in ("vllm", "sglang")]
        megatron = "yes" if family.trains_on_megatron else "no"
        assert [cell.strip() for cell in cells.split("|")[:3]] == [megatron, *servers], name
