"""`inject` in transformers' Trainer and in TRL's trainers, and under the wrappers that trainers use."""

import copy
import os
import re
from datetime import timedelta
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from lora_bridge import (
    LoraSpec,
    UserError,
    distributed,
    get_weights,
    inject,
    load_adapter,
    reference_model,
    save_adapter,
)
from lora_bridge.cli import main
from lora_bridge.models import adapted
from lora_bridge.models.sites import AdapterInit, attach_adapters
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.support.ranks import ROOT, Ranks
from tests.tiny_models import randomise_b, tiny_model, worst_error

SPEC = LoraSpec(rank=3, alpha=5, rslora=True, experts="shared_outer", dropout=0.1)
IDS = torch.randint(272, (12, 9), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.02, "max_steps": 4}
two_ranks = Ranks(2)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS[:2]).logits


def trained(folder, *, unfreeze=False, resume=None, **arguments):
    model = inject(tiny_model("gpt_oss"), SPEC)
    model.get_input_embeddings().requires_grad_(unfreeze)
    settings = transformers.TrainingArguments(folder, per_device_train_batch_size=2, save_steps=2, **QUIET, **arguments)
    trainer = transformers.Trainer(model, settings, train_dataset=ROWS, eval_dataset=ROWS[:2])
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_trainer_saves_an_adapter_that_peft_loads_and_resumes_exactly(tmp_path):
    trainer = trained(tmp_path / "whole")
    trainer.save_model(tmp_path / "saved")
    expected = logits(trainer.model)
    assert (expected - logits(tiny_model("gpt_oss"))).abs().max() > 0.1
    assert not (tmp_path / "saved" / "model.safetensors").exists()
    for folder in (tmp_path / "saved", tmp_path / "whole" / "checkpoint-4"):
        assert torch.equal(logits(load_adapter(tiny_model("gpt_oss"), folder)), expected)
        theirs = peft.PeftModel.from_pretrained(tiny_model("gpt_oss"), folder)
        torch.testing.assert_close(logits(theirs), expected, atol=1e-4, rtol=0)
    assert all(".adapter." in key for key in load_file(folder / "model.safetensors"))
    resumed = trained(tmp_path / "resumed", resume=tmp_path / "whole" / "checkpoint-2")
    assert worst_error(get_weights(resumed.model), get_weights(trainer.model)) == 0


def test_trainer_loads_its_best_checkpoint_at_the_end(tmp_path):
    # The highest loss counts as the best, so that the best is not the last.
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(tmp_path, load_best_model_at_end=True, **best)
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert torch.equal(logits(trainer.model), logits(load_adapter(tiny_model("gpt_oss"), tmp_path / "checkpoint-2")))


def test_unfrozen_weights_are_named_saved_and_resumed(tmp_path):
    with pytest.warns(UserWarning, match="embed_tokens.weight"):
        trainer = trained(tmp_path / "whole", unfreeze=True)
    with pytest.warns(UserWarning, match="embed_tokens.weight"):
        resumed = trained(tmp_path / "resumed", unfreeze=True, resume=tmp_path / "whole" / "checkpoint-2")
    with pytest.warns(UserWarning, match="embed_tokens.weight"):
        save_adapter(trainer.model, tmp_path / "saved")
    loaded = load_adapter(tiny_model("gpt_oss"), tmp_path / "saved")
    assert torch.equal(logits(loaded), logits(trainer.model))
    assert torch.equal(logits(resumed.model), logits(trainer.model))
    with pytest.raises(UserError, match="resize"):
        load_adapter(tiny_model("gpt_oss", vocab_size=300), tmp_path / "saved")
    save_adapter(loaded, tmp_path / "saved")
    assert not (tmp_path / "saved" / "unfrozen.safetensors").exists()


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_a_whole_injected_model_is_read_given_its_settings(family, tmp_path, capsys):
    model = tiny_model(family)
    sites = adapted.find_sites(model)
    attach_adapters(sites, AdapterInit.from_spec(SPEC, sites.projections))  # This leaves save_pretrained alone.
    randomise_b(model)
    model.save_pretrained(tmp_path / "old", max_shard_size="50KB")
    assert torch.equal(logits(load_adapter(tiny_model(family), tmp_path / "old", spec=SPEC)), logits(model))
    assert torch.equal(logits(load_adapter(inject(tiny_model(family), SPEC), tmp_path / "old")), logits(model))
    for spec in (None, LoraSpec(rank=4)):
        with pytest.raises(UserError, match="Pass spec="):
            load_adapter(tiny_model(family), tmp_path / "old", spec=spec)

    export = ["export", str(tmp_path / "old"), "--format", "peft", "--out", str(tmp_path / "new")]
    assert main(export) == 2
    assert "--lora-alpha" in capsys.readouterr().err
    assert main([*export, "--lora-alpha", "5", "--rslora"]) == 0
    theirs = peft.PeftModel.from_pretrained(tiny_model(family), tmp_path / "new")
    torch.testing.assert_close(logits(theirs), logits(model), atol=1e-4, rtol=0)


def test_a_cast_keeps_the_factors_in_fp32_and_a_copy_saves_its_own(tmp_path):
    model = inject(tiny_model("qwen3_moe"), SPEC)
    before = randomise_b(model)
    other = copy.deepcopy(model.to(torch.bfloat16)).half()
    assert (model.dtype, other.dtype) == (torch.bfloat16, torch.float16)
    assert worst_error(get_weights(other), before) == 0
    after = randomise_b(other, seed=2)
    other.save_pretrained(tmp_path)
    assert worst_error(get_weights(load_adapter(tiny_model("qwen3_moe"), tmp_path)), after) == 0


def test_compiling_before_inject_leaves_the_names_plain(tmp_path):
    model = tiny_model("qwen3_moe")
    model.model.layers[1] = torch.compile(model.model.layers[1])
    compiled = inject(torch.compile(model), SPEC)
    weights = randomise_b(compiled)
    for save in (compiled.save_pretrained, lambda folder: save_adapter(compiled, folder)):
        save(tmp_path)
        assert worst_error(get_weights(load_adapter(tiny_model("qwen3_moe"), tmp_path)), weights) == 0


def test_a_reference_model_shares_the_base_and_stays_as_it_was():
    model = inject(tiny_model("qwen3_moe"), SPEC)
    randomise_b(model)
    before = logits(model)
    reference = reference_model(model)
    randomise_b(model, seed=2)
    assert torch.equal(logits(reference), before)
    assert not torch.equal(logits(model), before)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours is theirs) != ours.requires_grad
        assert not theirs.requires_grad


@pytest.mark.slow
def test_a_compiled_model_has_the_same_gradients():
    model = inject(tiny_model("qwen3_moe", num_hidden_layers=1), LoraSpec(rank=4))
    randomise_b(model)
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    plain, compiled = (
        torch.autograd.grad(each(input_ids=IDS[:1], labels=IDS[:1]).loss, factors)
        for each in (model, torch.compile(model, backend="aot_eager"))
    )
    torch.testing.assert_close(compiled, plain)


@pytest.mark.slow
@two_ranks
def test_ddp_saves_from_every_rank_or_the_first_and_loads(tmp_path):
    model = inject(tiny_model("qwen3_moe"), SPEC)
    weights = randomise_b(model)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for index in range(10):
        dist.barrier()
        save_adapter(wrapped, tmp_path / f"every-{index}")
        assert (tmp_path / f"every-{index}" / "adapter_model.safetensors").exists()
    if dist.get_rank() == 0:
        save_adapter(wrapped, tmp_path / "first")
    dist.barrier()
    for name in ("every-9", "first"):
        assert sorted(os.listdir(tmp_path / name)) == ["adapter_config.json", "adapter_model.safetensors"]
        randomise_b(model, seed=2)
        assert worst_error(get_weights(load_adapter(wrapped, tmp_path / name)), weights) == 0
    with pytest.raises(UserError, match="DDP"):
        inject(torch.nn.parallel.DistributedDataParallel(tiny_model("qwen3_moe")), SPEC)


@pytest.mark.slow
@two_ranks
def test_fsdp2_trains_saves_and_loads(tmp_path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain, model = (inject(tiny_model("qwen3_moe"), SPEC) for _ in range(2))
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for each in (plain, model):
        optimizer = torch.optim.SGD([parameter for parameter in each.parameters() if parameter.requires_grad], lr=0.1)
        for _ in range(3):
            each(input_ids=IDS[:2], labels=IDS[:2]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        store = dist.group.WORLD.get_group_store()
        with (
            mock.patch.object(distributed, "_SECONDS_BEFORE_WARNING", 0),
            mock.patch.object(type(store), "timeout", timedelta(0)),
            pytest.raises(UserError, match="save it from every rank"),
        ):
            save_adapter(model, tmp_path / "alone")
    dist.barrier()
    save_adapter(model, tmp_path / "saved")
    gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:  # This is what Trainer does.
        model.save_pretrained(tmp_path / "by-trainer", state_dict=gathered)
    dist.barrier()
    for name in ("saved", "by-trainer"):
        assert (
            worst_error(get_weights(load_adapter(tiny_model("qwen3_moe"), tmp_path / name)), get_weights(plain)) < 1e-4
        )

    randomise_b(plain)
    save_adapter(plain, tmp_path / "other")
    logits(model)
    torch.testing.assert_close(logits(load_adapter(model, tmp_path / "other")), logits(plain))


@pytest.mark.slow
def test_the_documented_trl_programs_run(tmp_path, monkeypatch):
    tokenizer = byte_tokenizer()
    tiny_model("qwen3_moe", eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "trainers.md").read_text(), re.DOTALL)
    names = {}
    for block, folder in zip(blocks[:2], ("out/sft", "out/dpo"), strict=True):
        exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"), names)
        theirs = peft.PeftModel.from_pretrained(tiny_model("qwen3_moe"), folder)
        with torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(logits(theirs), logits(names["model"]), atol=1e-4, rtol=0)
        assert (logits(theirs) - logits(tiny_model("qwen3_moe"))).abs().max() > 1e-2
    assert names["trainer"].ref_model.lm_head.weight is names["model"].lm_head.weight
