"""Stock PEFT is the oracle: it loads what we save, and trains as we do."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from lora_bridge import LoraSpec, UserError, inject, load_adapter, save_adapter
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models.adapted import find_sites, get_weights, plans_of
from tests.engines.tiny_engines import adapted, gradients
from tests.tiny_models import (
    DENSE_FAMILIES,
    MOE_FAMILIES,
    VOCABULARY,
    plain_logprobs,
    ragged_samples,
    randomise_b,
    sft_loss,
    tiny_model,
    worst_error,
)

IDS = torch.randint(VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(0))
SPECS = {
    "default": LoraSpec(rank=3, alpha=5),
    "shared": LoraSpec(rank=3, alpha=5, experts="shared"),
    "shared_outer": LoraSpec(rank=5, alpha=3, experts="shared_outer", expert_rank=1),
    "rslora_top_k_router": LoraSpec(
        rank=6, alpha=4, expert_rank="top_k", rslora=True, targets=["all-linear", "router"]
    ),
    "gate_up_only": LoraSpec(rank=2, alpha=5, targets=["gate_up_proj"]),
    "down_of_one_layer": LoraSpec(rank=2, alpha=5, targets=["layers.1.*.experts.down_proj", "k_proj"], dropout=0.1),
}
CASES = [(family, name) for family in (*MOE_FAMILIES, "qwen2_moe") for name in SPECS]
CASES += [(family, "default") for family in DENSE_FAMILIES]


@pytest.mark.parametrize(("family", "spec"), CASES)
def test_peft_and_a_fresh_model_give_our_logits(family, spec, tmp_path):
    ours = inject(tiny_model(family), SPECS[spec])
    base_logits = tiny_model(family)(IDS).logits
    torch.testing.assert_close(ours(IDS).logits, base_logits, atol=1e-5, rtol=0)
    randomise_b(ours)
    logits = ours(IDS).logits
    assert (logits - base_logits).abs().max() > 1e-2
    save_adapter(ours, tmp_path)

    theirs = PeftModel.from_pretrained(tiny_model(family), tmp_path)
    torch.testing.assert_close(theirs(IDS).logits, logits, atol=1e-5, rtol=0)
    reloaded = load_adapter(tiny_model(family), tmp_path)
    torch.testing.assert_close(reloaded(IDS).logits, logits, atol=1e-6, rtol=0)
    assert [p.shape for p in reloaded.parameters()] == [p.shape for p in ours.parameters()]


@pytest.mark.parametrize("family", MOE_FAMILIES + DENSE_FAMILIES)
def test_three_steps_match_peft(family, tmp_path):
    targets = ["all-linear", "router"] if family in MOE_FAMILIES else ["all-linear"]
    model = adapted(tiny_model(family), LoraSpec(rank=3, alpha=5, targets=targets))
    settings = EngineSettings(micro_batch_size=4, weight_decay=0.1, eps=1e-5, max_grad_norm=0.1, b_lr_ratio=3)
    engine = TransformersEngine(model, settings)
    save_adapter(engine.model, tmp_path / "start")
    theirs = PeftModel.from_pretrained(tiny_model(family), tmp_path / "start", is_trainable=True).eval()
    trained = {name: p for name, p in theirs.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for name, p in trained.items() if factor in name], "lr": lr}
        for factor, lr in (("lora_A", 1e-2), ("lora_B", 3e-2))
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1, eps=1e-5)

    def peft_values(pick):
        theirs.save_pretrained(tmp_path / "peft", state_dict={name: pick(p) for name, p in trained.items()})
        return read_adapter(tmp_path / "peft", find_sites(tiny_model(family)).projections)

    for step in range(3):
        samples = ragged_samples(6, seed=step)
        expected = -torch.cat([plain_logprobs(theirs, sample) for sample in samples]).mean()
        optimizer.zero_grad()
        expected.backward()
        scores = engine.forward_backward(samples, sft_loss(samples)).scores
        assert -torch.cat([s.logprobs for s in scores]).mean().item() == pytest.approx(expected.item(), rel=1e-5)
        assert worst_error(gradients(model), peft_values(lambda p: p.grad)) < 1e-4
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.1).item()
        assert norm > 0.1
        assert engine.optim_step(1e-2) == pytest.approx(norm, rel=1e-5)
        optimizer.step()
    assert worst_error(engine.weights(), peft_values(torch.detach)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.*q_proj": 3},
        },
        {"target_modules": r".*\.1\.self_attn\.[ko]_proj", "use_rslora": True},
        {
            "target_modules": ["q_proj", "o_proj"],
            "layers_to_transform": [0],
            "exclude_modules": ["layers.1.self_attn.o_proj"],
        },
        {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.router.weight"]},
    ],
)
def test_a_lora_config_means_what_it_means_to_peft(options, tmp_path):
    ours = inject(tiny_model("gpt_oss"), LoraConfig(r=4, lora_alpha=6, **options))
    theirs = get_peft_model(tiny_model("gpt_oss"), LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options))
    theirs.save_pretrained(tmp_path)
    assert plans_of(ours) == plans_of(load_adapter(tiny_model("gpt_oss"), tmp_path))
    torch.testing.assert_close(load_adapter(ours, tmp_path)(IDS).logits, theirs(IDS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "option", [{"use_dora": True}, {"bias": "all"}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}]
)
def test_options_that_we_cannot_honour_are_refused_by_name(option):
    model = tiny_model("llama")
    with pytest.raises(UserError, match=next(iter(option))):
        inject(model, LoraConfig(target_modules=["q_proj"], **option))
    with pytest.raises(UserError, match="no adapters"):
        get_weights(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
