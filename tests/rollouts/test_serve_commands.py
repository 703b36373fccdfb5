"""The serve commands that a run prints, that an export prints and that the docs show."""

import re
import shlex

import pytest

from lora_bridge.formats.export import export_adapter
from lora_bridge.planning.known_models import known_config
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe import load_recipe
from lora_bridge.rollouts.serve_command import serve_command
from lora_bridge.rollouts.server_apis import SERVER_APIS
from tests.formats.adapters import adapted
from tests.support.ranks import ROOT


def command_for(backend, url, *overrides):
    recipe = load_recipe("gpt-oss-20b", overrides)
    config = known_config(recipe.model.path)
    return serve_command(SERVER_APIS[backend], model_source(recipe.model), config, recipe.lora.rank, url)


@pytest.mark.parametrize(("backend", "port"), [("vllm", 8000), ("sglang", 30000)])
def test_the_docs_show_the_command_that_a_run_prints(backend, port):
    printed = shlex.split(command_for(backend, f"http://localhost:{port}"), comments=True)
    lines = re.sub(r"\\\n", "", (ROOT / "docs" / "servers.md").read_text()).splitlines()
    assert printed in [line.split() for line in lines]


def test_the_command_has_a_rank_that_vllm_takes_and_listens_where_the_run_looks():
    command = command_for("vllm", "http://node:8123", "lora.rank=33", "model.revision=v2")
    assert "openai/gpt-oss-20b --revision v2 --host 0.0.0.0 --port 8123 --enable-lora --max-lora-rank 64 " in command


@pytest.mark.parametrize(
    ("base", "targets", "served"),
    [
        ("openai/gpt-oss-20b", "experts", "lmsys/gpt-oss-20b-bf16 --enable-lora"),
        ("org/own", "experts", "BF16_COPY --enable-lora"),
        ("org/own", "attention", "org/own --revision v2"),
    ],
)
def test_sglang_is_never_told_to_adapt_mxfp4_experts(base, targets, served, tmp_path):
    model, weights = adapted("gpt_oss", targets=[targets])
    model.config.quantization_config = {"quant_method": "mxfp4"}
    export_adapter(weights, tmp_path, "sglang", config=model.config, base_model=base, revision="v2")
    assert f"--model-path {served}" in (tmp_path / "README.md").read_text()
