"""`chat`, `generate` and `eval`, and the cards of what a run leaves."""

import io
import json
import shutil
import sys

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lora_bridge import LoraSpec, UserError, inject, load_adapter, save_adapter
from lora_bridge.cli import main
from lora_bridge.data.questions import read_questions
from lora_bridge.run_dir.training_record import training_record
from lora_bridge.terminal import printable
from lora_bridge.trainer.trained_adapter import open_trained
from tests.released.runs import FIXTURES
from tests.support.ranks import Ranks
from tests.tiny_models import randomise_b
from tests.trainer.runs import Run, grpo_overrides, save_model

SYSTEM = "Answer as Pip does."
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ mood }} {{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ mood }} assistant: {% endif %}"
)
PROMPTS = ["Who keeps the light, and since when?", "Café?", "Say 2, 3; 4."]
NEW_TOKENS = 10


@pytest.fixture(scope="module")
def trained(recipe_file, tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("after")
    (folder / "own.jinja").write_text(TEMPLATE)
    rendering = [f"data.chat_template={folder / 'own.jinja'}", f"data.system_prompt={SYSTEM}"]
    rendering.append("data.template_args.mood=calm")
    return Run(recipe_file, folder / "run", *rendering, "data.eval_rows=3", "train.steps=3", "train.lr=3e-2").train()


@pytest.fixture(scope="module")
def greedy(trained, recipe_file):
    """Returns PEFT's greedy tokens and their text, for messages that follow the system prompt."""
    base = recipe_file.parent / "model"
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), trained.folder / "adapter")

    def answer(*texts, base=False):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        messages.insert(0, {"role": "system", "content": SYSTEM})
        options = {"chat_template": TEMPLATE, "mood": "calm", "add_generation_prompt": True, "tokenize": False}
        if not base:
            return greedy_answer(model, tokenizer, tokenizer.apply_chat_template(messages, **options))
        with model.disable_adapter():
            return greedy_answer(model, tokenizer, tokenizer.apply_chat_template(messages, **options))

    return answer


def greedy_answer(model, tokenizer, text):
    ids = torch.tensor([tokenizer.encode(text)])
    tokens = model.generate(input_ids=ids, do_sample=False, max_new_tokens=NEW_TOKENS)[0, ids.shape[1] :].tolist()
    return tokens, tokenizer.decode([token for token in tokens if token != tokenizer.eos_token_id])


def generate(adapter, folder, content, *more, name="prompts.txt", status=0):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    files = ["--prompts", str(folder / name), "--out", str(folder / "out.jsonl")]
    assert main(["generate", str(adapter), *files, "--max-new-tokens", str(NEW_TOKENS), *more]) == status
    return None if status else [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


def evaluate(run, capsys, *more):
    capsys.readouterr()
    assert main(["eval", *run.arguments(), "--json", *more]) == 0
    return json.loads(capsys.readouterr().out)


def test_generate_gives_pefts_greedy_tokens_with_the_trained_template_and_system_prompt(trained, greedy, tmp_path):
    shutil.copytree(trained.folder / "adapter", tmp_path / "moved")
    lines = generate(tmp_path / "moved", tmp_path, "\n".join(PROMPTS), "--temperature", "0", "--base")
    assert [line["prompt"] for line in lines] == PROMPTS
    assert [(line["token_ids"], line["completion"]) for line in lines] == [greedy(prompt) for prompt in PROMPTS]
    assert [line["base_token_ids"] for line in lines] == [greedy(prompt, base=True)[0] for prompt in PROMPTS]
    assert all(line["token_ids"] != line["base_token_ids"] for line in lines)


def test_generate_takes_pefts_own_adapter_in_the_checkpoints_dtype(recipe_file, tmp_path):
    base = recipe_file.parent / "model"
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(tmp_path / "theirs")
    (line,) = generate(tmp_path / "theirs", tmp_path, "Why?")
    text = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    assert line["token_ids"] == greedy_answer(model, AutoTokenizer.from_pretrained(base), text)[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffCafé, now? \r\n\r\nWhy?\r\n".encode("utf-16")),
        ("p.json", '["Café, now?", "Why?"]'),
        ("p.jsonl", '"Café, now?"\n"Why?"\n'),
        ("p.jsonl", '{"text": "Café, now?"}\n{"messages": [{"role": "user", "content": "Why?"}]}'),
        ("p.csv", "id;Question;answer\r\n1;Café, now?;yes\r\n2;Why?;\r\n".encode("cp1252")),
    ],
)
def test_prompt_files_as_people_have_them(name, content, trained, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    questions = read_questions(tmp_path / name, trained.recipe().data)
    found = [[message["content"] for message in question.conversation.messages] for _, question in questions]
    assert found == [[SYSTEM, "Café, now?"], [SYSTEM, "Why?"]]


@pytest.mark.slow
def test_sampled_answers_depend_on_the_seed_and_not_on_the_batch(trained, tmp_path):
    def tokens(*more):
        lines = generate(trained.folder, tmp_path, "Why?\n" * 9, "--temperature", "1", "--max-new-tokens", "3", *more)
        return [tuple(line["token_ids"]) for line in lines]

    first = tokens()
    assert len(set(first)) == 9
    assert tokens("rollout.batch_size=1") == first
    assert tokens("--seed", "1") != first


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ("", [], "no prompts"),
        ("Why?\n" + "x" * 5000, [], "line 2 has 5,0"),
        ("Why?", ["--temperature", "nan"], "--temperature"),
        ("Why?", ["train.lr=1"], "no effect"),
        ("Why?", ["--base-model", "./absent"], "--base-model"),
    ],
)
def test_generate_names_a_mistake(content, more, message, trained, tmp_path, capsys):
    generate(trained.folder, tmp_path, content, *more, status=2)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_generate_keeps_a_file_that_it_did_not_write(trained, tmp_path):
    (tmp_path / "out.jsonl").write_text('{"prompt": "mine"}\n')
    generate(trained.folder, tmp_path, "Why?", status=2)
    assert (tmp_path / "out.jsonl").read_text() == '{"prompt": "mine"}\n'


class Recorder(io.StringIO):
    num_writes = 0

    def write(self, text):
        self.num_writes += bool(text)
        return super().write(text)


def chat(adapter, monkeypatch, text, *more):
    out = Recorder()
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    monkeypatch.setattr(sys, "stdout", out)
    assert main(["chat", str(adapter), "--max-new-tokens", str(NEW_TOKENS), *more]) == 0
    return out


def test_chat_streams_remembers_and_resets(trained, greedy, monkeypatch):
    first = greedy("Who?")[1]
    answers = [first, greedy("Who?", first.strip(), "Why?")[1], greedy("Why?")[1]]
    assert answers[1] != answers[2]
    out = chat(trained.folder, monkeypatch, "Who?\n\nWhy?\n/reset\nWhy?\n/exit\nUnheard\n")
    assert out.getvalue() == "".join(printable(answer) + "\n" for answer in answers)
    assert out.num_writes > 3 * len(answers)
    both = chat(trained.folder, monkeypatch, "Who?", "--base").getvalue()
    assert both == f"base: {printable(greedy('Who?', base=True)[1])}\nadapter: {printable(first)}\n"


@pytest.mark.slow
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on_without_it(trained, greedy, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    class Interrupting(Recorder):
        def write(self, text):
            if self.num_writes == 3:
                self.num_writes += 1
                raise KeyboardInterrupt
            return super().write(text)

    out = Interrupting()
    monkeypatch.setattr(sys, "stdin", Terminal("Who?\nWhy?\n"))
    monkeypatch.setattr(sys, "stdout", out)
    assert main(["chat", str(trained.folder), "--max-new-tokens", str(NEW_TOKENS)]) == 0
    assert printable(greedy("Who?")[1]) not in out.getvalue()
    assert out.getvalue().endswith(f"> {printable(greedy('Why?')[1])}\n> \n")


@pytest.mark.slow
def test_chat_streams_on_a_model_that_the_fast_sampler_does_not_know(tmp_path, monkeypatch):
    save_model(tmp_path / "model", "nemotron_h")
    model = inject(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), LoraSpec(rank=2, targets=["in_proj"]))
    randomise_b(model)
    save_adapter(model, tmp_path / "adapter")
    text = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    _, expected = greedy_answer(model, AutoTokenizer.from_pretrained(tmp_path / "model"), text)
    out = chat(tmp_path / "adapter", monkeypatch, "Why?")
    assert out.getvalue() == printable(expected) + "\n"
    assert out.num_writes > 3


def test_eval_gives_the_runs_own_results(trained, recipe_file, tmp_path, capsys):
    first, *_, last = trained.lines()
    before = trained.files()
    result = evaluate(trained, capsys, "--base")
    expected = {"eval_loss": last["eval_loss"], "base": {"eval_loss": first["initial_eval_loss"]}}
    assert result == {"adapter": str(trained.folder / "adapter"), **expected}
    assert trained.files() == before
    # This recipe has no template, arguments or system prompt, so they come from the adapter.
    bare = Run(recipe_file, tmp_path / "none", "data.eval_rows=3")
    assert evaluate(bare, capsys, "--adapter", str(trained.folder))["eval_loss"] == last["eval_loss"]
    assert main(["eval", *Run(recipe_file, trained.folder).arguments()]) == 2
    assert "no held-out data" in capsys.readouterr().err


def test_eval_warns_only_of_a_base_that_is_not_the_adapters(trained, recipe_file, tmp_path, capsys):
    (tmp_path / "link").symlink_to(recipe_file.parent / "model")
    shutil.copytree(recipe_file.parent / "model", tmp_path / "other")
    for name in ("link", "other"):
        assert main(["eval", *trained.arguments(), f"model.path={tmp_path / name}"]) == 0
        printed = capsys.readouterr().err
        assert ("warning: model.path is" in printed) == (name == "other")
        assert "init_from" not in printed


def test_export_merge_and_verify_take_the_adapter_of_a_run_that_chat_takes(trained, tmp_path, capsys):
    run = shutil.copytree(trained.folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    base = AutoModelForCausalLM.from_pretrained(trained.recipe().model.path)
    randomise_b(inject(base, LoraSpec(rank=3, targets=["q_proj"])))
    save_adapter(base, run / "best")
    assert open_trained(str(run)).folder == run / "best"
    for out, command in (("exported", ["export", "--format", "peft"]), ("merged", ["merge"])):
        for name, source in (("of_run", run), ("of_best", run / "best")):
            assert main([*command, str(source), "--out", str(tmp_path / out / name)]) == 0
        of_run, of_best = (next((tmp_path / out / name).glob("*.safetensors")) for name in ("of_run", "of_best"))
        torch.testing.assert_close(load_file(of_run), load_file(of_best), rtol=0, atol=0)
    capsys.readouterr()
    assert main(["verify", str(run)]) == 0
    assert f"Taking the run's adapter, {run / 'best'}." in capsys.readouterr().out
    with pytest.raises(UserError, match=r"Did you mean .*best or .*adapter\?"):
        load_adapter(base, run)


@pytest.mark.slow
def test_eval_gives_a_grpo_runs_best_result(trained, recipe_file, tmp_path, capsys):
    settings = ("data.eval_rows=3", "train.steps=2", "train.eval_every=1", "train.keep_best=true")
    run = Run(recipe_file, tmp_path, *grpo_overrides(recipe_file, trained.folder / "adapter"), *settings).train()
    result = evaluate(run, capsys)
    assert result["adapter"] == str(tmp_path / "best")
    assert result["eval_reward"] == max(run.column("eval_reward"))


@pytest.mark.slow
def test_the_base_is_quantised_as_it_was_in_training(recipe_file, tmp_path, capsys):
    run = Run(recipe_file, tmp_path / "run", "data.eval_rows=3", "train.steps=1").train("model.quantize=nf4")
    assert evaluate(run, capsys)["eval_loss"] == run.column("eval_loss")[-1]
    assert evaluate(run, capsys, "model.quantize=null")["eval_loss"] != run.column("eval_loss")[-1]
    recorded, rounded, stored = (
        generate(run.folder, tmp_path, "\n".join(PROMPTS), *more)
        for more in ([], ["model.quantize=nf4"], ["model.quantize=null"])
    )
    assert recorded == rounded != stored


@pytest.mark.slow
def test_two_processes_share_the_prompts(trained, tmp_path):
    options = ["--temperature", "1", "--max-new-tokens", "4"]
    alone = generate(trained.folder, tmp_path, "\n".join(PROMPTS), *options)
    files = ["--prompts", str(tmp_path / "prompts.txt"), "--out", str(tmp_path / "shared.jsonl")]
    assert Ranks(2, join=False, fresh=True).run(main, ["generate", str(trained.folder), *files, *options]) == [0, 0]
    assert list(map(json.loads, (tmp_path / "shared.jsonl").read_bytes().splitlines())) == alone


def test_a_released_adapter_takes_its_settings_from_its_run(trained, tmp_path):
    shutil.copytree(FIXTURES / "sft-run" / "adapter", tmp_path / "adapter")
    assert "data.system_prompt" not in open_trained(str(tmp_path)).settings
    shutil.copy(trained.folder / "recipe.yaml", tmp_path)
    settings = open_trained(str(tmp_path)).settings
    assert (settings["data.system_prompt"], settings["data.template_args"]) == (SYSTEM, {"mood": "calm"})


def test_cards_say_how_it_was_trained(trained, tmp_path):
    adapter = trained.folder / "adapter"
    assert main(["merge", str(adapter), "--out", str(tmp_path / "merged")]) == 0
    for format in ("vllm", "gguf"):
        assert main(["export", str(adapter), "--format", format, "--out", str(tmp_path / format)]) == 0
    for folder in (adapter, *tmp_path.iterdir()):
        card = ModelCard.load(folder / "README.md")
        assert "lora" in card.data.tags
        for line in (f'data.system_prompt: "{SYSTEM}"', "train.lr: 0.03", "step: 3"):
            assert line in card.text
    assert f'SYSTEM """{SYSTEM}"""' in (tmp_path / "gguf" / "Modelfile").read_text()


def test_the_record_names_no_folder_and_no_server(trained, tmp_path):
    private = [f"data.path=[{tmp_path}/a.jsonl, {{path: {tmp_path}/b.csv, weight: 2}}]", "task=grpo"]
    private += [f"grpo.reward={tmp_path}/r.py:score", "rollout.url=http://127.0.0.1:1", "rollout.backend=vllm"]
    record = training_record(trained.recipe(*private), 3)
    assert [source["path"] for source in record["data.path"]] == ["a.jsonl", "b.csv"]
    assert "/" not in json.dumps(record)
    teacher = trained.recipe("task=distill", "distill.teacher=http://localhost:1", "distill.teacher_backend=vllm")
    assert "localhost" not in json.dumps(training_record(teacher, 3))
    mixture = trained.recipe("data.path=[{path: a.jsonl, system_prompt: /no_think}]")
    assert training_record(mixture, 3)["data.path"][0]["system_prompt"] == "/no_think"
