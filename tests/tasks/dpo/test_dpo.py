"""DPO against TRL's DPOTrainer, and as a whole run."""

import json
from contextlib import closing

import pytest
import torch

from lora_bridge.cli import main
from lora_bridge.data.generated import generated_rows
from lora_bridge.data.mixture import load_data
from lora_bridge.data.pairs import PAIR_ROWS
from lora_bridge.recipe.schema import DataSection
from lora_bridge.rehearsal.miniature import byte_tokenizer
from lora_bridge.tasks.dpo.learner import learn
from lora_bridge.trainer.building import build_engine, build_task
from lora_bridge.trainer.evaluation import evaluate_adapter
from lora_bridge.trainer.trained_adapter import open_trained
from tests.engines.tiny_engines import SPEC, gradients, tiny_engine
from tests.support.ranks import Ranks
from tests.tasks.grpo.test_against_trl import load_into_peft, peft_factor
from tests.tiny_models import relative_error, tiny_model
from tests.trainer.runs import assert_identical

DPO = ("task=dpo", "data.path=generated:replies")
BETA = 0.3
TRL_METRICS = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "logprob_chosen": "logps/chosen",
    "logprob_rejected": "logps/rejected",
}


def test_loss_gradients_and_metrics_equal_trls_over_three_steps(tmp_path, monkeypatch):
    """Each side reads and tokenises the rows itself."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    monkeypatch.setenv("LORA_BRIDGE_CACHE", str(tmp_path))
    tokenizer = byte_tokenizer()
    # TRL also trains on the line break after the stop token, which a model never samples. So here there is none.
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    rows = [
        {
            side: [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side] * repeats}]
            for side, repeats in (("chosen", 1 + index % 2), ("rejected", 1 + index % 3))
        }
        for index, row in enumerate(generated_rows("generated:replies", "test")[:9])
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    pairs = load_data(PAIR_ROWS, DataSection(path=str(tmp_path / "rows.json")), tokenizer).train
    trainer = DPOTrainer(
        tiny_model("qwen3"),
        args=DPOConfig(tmp_path, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", beta=BETA),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=SPEC.rank, lora_alpha=SPEC.alpha, target_modules="all-linear"),
    )
    trainer.model.eval()
    engine = tiny_engine("qwen3", micro_batch_size=4)
    pending = {}
    optim_step = engine.optim_step
    engine.optim_step = lambda lr: pending.update(gradients(engine.model)) or optim_step(lr)

    for start in (0, 3, 6):
        load_into_peft(trainer, engine.weights())
        batch = trainer.data_collator([trainer.train_dataset[start + index] for index in range(3)])
        loss = trainer.compute_loss(trainer.model, batch)
        loss.backward()
        metrics = learn(engine, [pairs[start + index] for index in range(3)], None, BETA, lr=3e-3)
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
        for ours, theirs in TRL_METRICS.items():
            assert metrics[ours] == pytest.approx(trainer._metrics["eval"][theirs][-1], rel=1e-4, abs=1e-5)
        errors = [
            relative_error(factors.factor(factor), peft_factor(trainer, name, factor).grad)
            for name, factors in pending.items()
            for factor in "ab"
        ]
        assert max(errors) < 1e-4


def test_a_pairs_prompt_is_computed_once_in_each_pass(new_run):
    recipe = new_run("run", *DPO, "train.micro_batch_size=1").recipe()
    with closing(build_task(recipe)) as task:
        engine = build_engine(recipe, "transformers")
        task.start(engine)
        counts = []
        engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
        task.train_step(1, 1e-3)
        # An answer's last token predicts nothing.
        once = [
            int(chosen.supervised.argmax()) + chosen.num_supervised + rejected.num_supervised - 2
            for chosen, rejected in task.batch(1)
        ]
    assert sorted(counts) == sorted(once * 2)


@pytest.mark.slow
def test_a_warm_start_is_the_reference_through_a_restart_and_in_eval(new_run, tiny_folder):
    settings = (*DPO, f"lora.init_from={tiny_folder}/sft/adapter", "data.eval_rows=4", "train.keep_best=true")
    whole = new_run("whole", *settings, "train.eval_every=1", "lora.dropout=0.1").train()
    halves = new_run("halves", *whole.overrides).train("train.steps=2").train()
    assert_identical(halves, whole)
    assert halves.column("eval_margin") == whole.column("eval_margin")
    first, *_, last = whole.lines()
    assert first["initial_eval_reward_chosen"] == first["initial_eval_accuracy"] == 0
    assert first["initial_eval_loss"] == pytest.approx(torch.tensor(2.0).log())
    assert whole.column("eval_loss")[whole.best_step() - 1] == min(whole.column("eval_loss"))

    adapter = open_trained(str(whole.folder / "adapter"))
    measured = evaluate_adapter(whole.recipe(), "transformers", adapter, with_base=False)["adapter"]
    assert measured == pytest.approx({name: value for name, value in last.items() if name.startswith("eval_")})


def test_only_a_side_that_passes_the_models_positions_gets_a_warning(new_run, tiny_folder, tmp_path, capsys):
    positions = json.loads((tiny_folder / "model/config.json").read_text())["max_position_embeddings"]
    rows = [{"prompt": "?", "chosen": "a" * size, "rejected": "b" * size} for size in (positions - 30, positions)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    run = new_run("run", "task=dpo", f"data.path={tmp_path}/rows.json", f"data.max_length={2 * positions}")
    build_task(run.recipe())
    assert "1 training rows pass the model's" in capsys.readouterr().out


def test_preview_shows_both_sides(new_run, capsys):
    assert main(["preview", "--json", "--rows", "1", *new_run("run", *DPO).arguments()]) == 0
    sides = [json.loads(line)["supervised"] for line in capsys.readouterr().out.splitlines()]
    assert sorted(sides) == [["Good news!<|im_end|>"], ["Oh dear.<|im_end|>"]]


@pytest.mark.slow
def test_it_is_rehearsed_with_and_without_rows_of_ones_own(tmp_path, capsys):
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "Too long. " * 300, "chosen": "Yes", "rejected": "No"}))
    for overrides in ([], [f"data.path={tmp_path / 'long.jsonl'}", "train.batch_size=1"]):
        arguments = ["train", "--recipe", "qwen3-30b-a3b-sft", "--rehearse", "task=dpo", *overrides]
        assert Ranks(join=False, fresh=True).run(main, arguments) == [0]
        assert "Rehearsal passed" in capsys.readouterr().out
