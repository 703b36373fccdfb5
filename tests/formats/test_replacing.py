"""Writing an adapter over an earlier one, in a folder where the user has worked."""

import os

import pytest

from lora_bridge import export_adapter
from tests.formats.adapters import adapted


@pytest.fixture
def export(tmp_path):
    def export(rank, chat_template):
        model, weights = adapted("llama", rank=rank)
        export_adapter(weights, tmp_path, config=model.config, chat_template=chat_template)

    return export


def test_our_own_files_are_replaced_or_removed(export, tmp_path):
    export(2, "first")
    export(3, "second")
    assert (tmp_path / "chat_template.jinja").read_text() == "second"
    export(4, None)
    assert sorted(os.listdir(tmp_path)) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("name", ["README.md", "adapter_config.json", "chat_template.jinja"])
def test_each_edit_of_the_users_is_kept(name, export, tmp_path):
    export(2, "ours")
    for text in ("first edit", "second edit", "first edit"):
        (tmp_path / name).write_text(text)
        export(2, "ours")
    stem, suffix = name.split(".")
    copies = {path.name: path.read_text() for path in tmp_path.glob("*.original*")}
    assert copies == {f"{stem}.original.{suffix}": "first edit", f"{stem}.original-2.{suffix}": "second edit"}


def test_a_template_that_the_user_added_stays(export, tmp_path):
    export(2, None)
    (tmp_path / "chat_template.jinja").write_text("mine")
    export(3, None)
    assert (tmp_path / "chat_template.jinja").read_text() == "mine"
