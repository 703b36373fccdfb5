import json
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lora_bridge import LoraSpec, base_model, inject, load_adapter, save_adapter
from lora_bridge.cli import main
from lora_bridge.cli.adapter_input import FORMATS
from lora_bridge.formats.consumers import CONSUMERS
from tests.formats.adapters import PREFIX, adapted, assert_same_logits, base, edited, read, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        capsys.readouterr()
        status = main(shlex.split(command))
        return status, "".join(capsys.readouterr())

    return run


def prepare(name, **options):
    base(name).save_pretrained("base")
    model, _ = adapted(name, **options)
    save_adapter(model, "adapter", base_model="base")
    return model


def test_the_commands_offer_every_consumer():
    assert tuple(CONSUMERS) == FORMATS


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe", "mixtral", "granitemoe", "llama"])
def test_each_export_passes_for_its_consumer(name, run):
    model = prepare(name, **({} if name == "llama" else {"expert_rank": 2, "experts": "shared_outer"}))
    for format, consumer in (("peft", "PEFT"), ("vllm", "vLLM"), ("sglang", "SGLang")):
        assert run(f"export adapter --format {format} --out {format}")[0] == 0
        assert_same_logits(load_adapter(base(name), format), model)
        status, output = run(f"verify {format}")
        assert status == 0
        assert f"It will act in {consumer}" in output
        assert ("PEFT's differ from ours by" in output) == (format == "peft")


@pytest.mark.parametrize(
    ("name", "options", "written_for", "consumer", "message"),
    [
        ("gpt_oss", {}, "peft", "sglang", "ignores PEFT's fused experts"),
        ("gpt_oss", {}, "sglang", "vllm", "only as PEFT's fused pairs"),
        ("gpt_oss", {}, "sglang", "peft", "PEFT ignores experts that are stacked"),
        ("gpt_oss", {"targets": ["down_proj"]}, "peft", "vllm", "gate, up and down together"),
        ("qwen3_moe", {}, "peft", "vllm", "only as separate matrices"),
        ("granitemoe", {}, "vllm", "peft", "no layer of this name"),
        ("mixtral", {"targets": ["router"]}, "peft", "vllm", "another name"),
        ("qwen3_moe", {"expert_rank": 2}, "vllm", "sglang", "one rank, 4, but this has 2"),
        ("llama", {"targets": ["q_proj"]}, "peft", "sglang", "needs v_proj"),
    ],
)
def test_verify_names_the_fault_and_a_command_that_fixes_it(name, options, written_for, consumer, message, run):
    prepare(name, **options)
    assert run(f"export adapter --format {written_for} --out wrong")[0] == 0
    status, output = run(f"verify wrong --format {consumer}")
    assert status == 1
    assert message in output
    assert run(output.partition("Convert it with: lora-bridge ")[2].splitlines()[0])[0] == 0
    assert run("verify DIR")[0] == 0


def without_prefix(tensors, config):
    for key in list(tensors):
        tensors[key.removeprefix(PREFIX)] = tensors.pop(key)


Q_B = f"{PREFIX}model.layers.1.self_attn.q_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("consumer", "change", "message"),
    [
        ("peft", without_prefix, "do not start with"),
        ("peft", lambda t, c: c["target_modules"].pop(), "does not target this"),
        ("sglang", lambda t, c: c.update(use_rslora=True), "scale this by 1.25, not by 2.5"),
        ("sglang", lambda t, c: c.update(target_modules=".*_proj"), "only as a list"),
        ("sglang", lambda t, c: c.update(target_modules=["q_proj"]), "unless target_modules names o_proj"),
        ("vllm", lambda t, c: t[Q_B].zero_(), "layers.1.self_attn.q_proj: a factor is all zero"),
        ("vllm", lambda t, c: t[Q_B][0].fill_(torch.nan), "not finite"),
        ("vllm", lambda t, c: t.update({Q_B: t[Q_B][1:]}), "need [64, 4]"),
        ("vllm", lambda t, c: t.update({Q_B.replace("q_proj", "x_proj"): t[Q_B]}), "no projection matches"),
    ],
)
def test_verify_on_other_peoples_files(consumer, change, message, run):
    prepare("llama")
    with edited(Path("adapter")) as (tensors, config):
        change(tensors, config)
    status, output = run(f"verify adapter --format {consumer}")
    assert status == 1
    assert message in output


def test_mixtral_under_the_names_of_transformers_5_does_nothing_in_vllm(run):
    prepare("mixtral")
    run("export adapter --format vllm --out vllm")
    tensors, config = read(Path("vllm"))
    write(Path("renamed"), {key.replace("block_sparse_moe", "mlp"): x for key, x in tensors.items()}, config)
    status, output = run("verify renamed --format vllm")
    assert status == 1
    assert "block_sparse_moe.experts.N.w1" in output


def test_an_untrained_adapter_and_a_router_in_sglang_fail(run):
    prepare("gpt_oss", targets=["router"])
    status, output = run("verify adapter --format sglang")
    assert (status, "lora-bridge merge" in output, "Convert" in output) == (1, True, False)
    assert run("export adapter --format sglang --out out")[0] == 2
    save_adapter(inject(base("gpt_oss"), LoraSpec(rank=2)), "new", base_model="base")
    status, output = run("verify new")
    assert (status, "all zero" in output) == (1, True)


def test_the_logits_catch_what_the_rules_miss(run, monkeypatch):
    from peft.tuners.lora import LoraLayer

    prepare("llama")
    monkeypatch.setattr(LoraLayer, "disable_adapters", True)
    status, output = run("verify adapter")
    assert (status, "problem: The adapter moves the logits" in output) == (1, True)
    assert run("verify adapter --no-logits")[0] == 0
    monkeypatch.setattr(base_model.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    status, output = run("verify adapter")
    assert (status, "Logits were not compared: the base model takes" in output) == (0, True)


@pytest.mark.parametrize("command", ["export --format vllm --out out", "merge --out out", "verify"])
def test_the_base_model_can_be_named(command, run):
    model = prepare("llama")
    Path("base").rename("moved")
    save_adapter(model, "unrecorded")
    for adapter in ("adapter", "unrecorded"):
        status, output = run(f"{command} {adapter}")
        assert (status, "--base-model" in output) == (2, True)
    assert run(f"{command} adapter --base-model moved")[0] == 0


@pytest.mark.parametrize("command", ["export --format peft", "merge"])
def test_nothing_is_overwritten(command, run):
    prepare("llama")
    Path("link").symlink_to("base")
    before = {path: path.read_bytes() for path in Path().glob("*/*")}
    for out in ("adapter", "base", "link", ".", "base/config.json"):
        status, output = run(f"{command} adapter --out {out}")
        assert (status, "not an empty folder" in output) == (2, True)
    assert {path: path.read_bytes() for path in Path().glob("*/*")} == before
    Path("empty").mkdir()
    assert run(f"{command} adapter --out empty")[0] == 0


@pytest.mark.parametrize(("format", "flag"), [("vllm", "--lora-modules"), ("sglang", "--lora-paths")])
def test_a_shell_reads_the_serve_command_as_it_is_meant(format, flag, run):
    prepare("llama")
    Path("adapter/chat_template.jinja").write_text("{{ messages }}")
    model = str(Path("base").rename("it's my $HOME"))
    out = "out; echo $(pwd) *"
    status, output = run(shlex.join(["export", "adapter", "--format", format, "--base-model", model, "--out", out]))
    assert status == 0
    printed = output.partition("To use it:\n")[2].splitlines()[0]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {printed}"], text=True).splitlines()
    assert model in words
    assert words[words.index(flag) + 1] == f"adapter={out}"
    assert Path(words[words.index("--chat-template") + 1]).read_text() == "{{ messages }}"


def test_vllm_gets_a_folder_with_a_comma_as_json(run):
    prepare("llama")
    words = shlex.split(run("export adapter --format vllm --out a,b")[1].partition("To use it:\n")[2])
    assert json.loads(words[words.index("--lora-modules") + 1]) == {"name": "adapter", "path": "a,b"}
    assert "--chat-template" not in words


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("verify nowhere", "no adapter folder"),
        ("verify other", "is a whole model"),
        ("verify adapter/adapter_config.json", "is a file"),
        ("verify adapter --format gguf", "invalid choice"),
        ("export adapter --out out", "--format"),
        ("export adapter --format peft --out base/config.json/out", "Cannot write"),
        ("merge adapter --out out --base-model other", "no projection matches"),
    ],
)
def test_mistakes_exit_with_2(command, message, run):
    prepare("llama")
    base("gpt_oss").config.save_pretrained("other")
    status, output = run(command)
    assert status == 2
    assert message in output
