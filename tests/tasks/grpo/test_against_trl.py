"""Loss and gradients on fixed rollouts, against TRL's GRPOTrainer on a PEFT model."""

from statistics import fmean

import pytest
import torch
import torch.nn.functional as F

from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.engines.tiny_engines import SPEC, tiny_engine
from tests.tasks.grpo.steps import MAX_NEW_TOKENS, TEMPERATURE, Recorder, fixed_groups, learn
from tests.tiny_models import relative_error, tiny_model

TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo", "epsilon": 0.2},
    "dapo": {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon": 0.2},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.1},
}


def trl_trainer(folder, form, kl_coef, importance_cap):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        beta=kl_coef,
        use_bias_correction_kl=False,
        temperature=TEMPERATURE,
        max_completion_length=MAX_NEW_TOKENS,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=importance_cap or 1.0,
        **TRL_SETTINGS[form],
    )
    trainer = GRPOTrainer(
        tiny_model("qwen3"),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=settings,
        train_dataset=Dataset.from_list([{"prompt": "unused"}]),
        processing_class=byte_tokenizer(),
        peft_config=LoraConfig(r=SPEC.rank, lora_alpha=SPEC.alpha, target_modules="all-linear"),
    )
    trainer.use_vllm = importance_cap is not None  # what makes its loss correct for the sampler
    trainer.model.eval()
    return trainer


def peft_factor(trainer, name, factor):
    return trainer.model.get_parameter(f"base_model.model.{name}.lora_{factor.upper()}.default.weight")


def load_into_peft(trainer, weights):
    trainer.model.zero_grad()
    for name, factors in weights.items():
        for factor in "ab":
            peft_factor(trainer, name, factor).data.copy_(factors.factor(factor))


def trl_inputs(episodes):
    def padded(rows, left=False):
        width = max(map(len, rows))
        return torch.stack([F.pad(row, (width - len(row), 0) if left else (0, width - len(row))) for row in rows])

    prompts = [torch.from_numpy(e.sample.token_ids[~e.sample.supervised]) for e in episodes]
    completions = [torch.from_numpy(e.sample.token_ids[e.sample.supervised]) for e in episodes]
    return {
        "prompt_ids": padded(prompts, left=True),
        "prompt_mask": padded([torch.ones_like(row) for row in prompts], left=True),
        "completion_ids": padded(completions),
        "completion_mask": padded([torch.ones_like(row) for row in completions]),
        "advantages": torch.tensor([episode.advantage for episode in episodes]),
        "sampling_per_token_logps": padded([episode.sampler_logprobs for episode in episodes]),
        "num_items_in_batch": torch.tensor(float(sum(map(len, completions)))),
    }


@torch.no_grad()
def trl_logprobs(trainer, inputs):
    ids, mask = (torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
    return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, inputs["completion_ids"].shape[1])[0]


@pytest.mark.parametrize("form", TRL_SETTINGS)
@pytest.mark.parametrize(
    ("kl_coef", "importance_cap", "updates", "mini_batches"), [(0.0, 2.0, 1, 1), (0.0, None, 3, 1), (0.1, 1.5, 4, 2)]
)
def test_loss_and_gradients_equal_trls(tmp_path, form, kl_coef, importance_cap, updates, mini_batches):
    engine = Recorder(tiny_engine("qwen3", micro_batch_size=3))
    groups = fixed_groups(engine, scaled=form != "dr_grpo")
    settings = {"kl_coef": kl_coef, "importance_cap": importance_cap, "mini_batches": mini_batches}
    if form == "cispo":  # TRL gives the bound itself. It is low here, so that three updates reach it.
        settings["clip_high"] = 0.1
    metrics = learn(engine, groups, lr=3e-3, loss=form, updates_per_rollout=updates, **settings)

    trainer, size = trl_trainer(tmp_path, form, kl_coef, importance_cap), len(groups) // mini_batches
    batches = [trl_inputs([e for group in groups[i : i + size] for e in group]) for i in range(0, len(groups), size)]
    load_into_peft(trainer, engine.values[0])
    for inputs in batches:
        inputs["old_per_token_logps"] = trl_logprobs(trainer, inputs)
        with trainer.model.disable_adapter():
            inputs["ref_per_token_logps"] = trl_logprobs(trainer, inputs)
    losses = []
    for inputs, values, gradients in zip(
        batches * (updates // mini_batches), engine.values, engine.gradients, strict=True
    ):
        load_into_peft(trainer, values)
        loss = trainer._compute_loss(trainer.model, inputs)
        loss.backward()
        losses.append(loss.item())
        for name, factors in gradients.items():
            for factor in "ab":
                assert relative_error(factors.factor(factor), peft_factor(trainer, name, factor).grad) < 1e-4
    assert metrics["loss"] == pytest.approx(fmean(losses), abs=2e-6)
    assert (metrics["clip_fraction"] > 0.02) == (updates > 1)
    if mini_batches == 1 and form != "gspo":  # TRL counts GSPO's clipping by sequences
        name = "cispo_clip_ratio" if form == "cispo" else "clip_ratio/region_mean"
        assert metrics["clip_fraction"] == pytest.approx(fmean(trainer._metrics["eval"][name]))
