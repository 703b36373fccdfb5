"""Each family of the table in tests/tiny_models.py, through everything that a user does with a model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from torch.func import functional_call
from transformers import AutoConfig

from lora_bridge import LoraSpec, UserError, inject, load_adapter, save_adapter
from lora_bridge.cli import main
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.families import family_named, family_of
from lora_bridge.formats.consumers import consumer_for
from lora_bridge.formats.export import export_adapter
from lora_bridge.formats.files import read_files
from lora_bridge.formats.verification import verify_adapter
from lora_bridge.models.adapted import find_sites, get_weights
from lora_bridge.models.huggingface.scaled_inputs import group_scaled_experts, scales_expert_inputs
from lora_bridge.rehearsal.miniature import miniature_config
from lora_bridge.sampling.protocol import Decoding, Request
from lora_bridge.spec import layer_pattern
from tests.formats.adapters import IDS, assert_same_logits, logits
from tests.tiny_models import (
    EVERY_FAMILY,
    FAMILIES,
    MULTIMODAL_FAMILIES,
    VOCABULARY,
    auto_class,
    ragged_samples,
    randomise_b,
    relative_error,
    sft_loss,
    tiny_model,
)

plain_families = pytest.mark.parametrize("name", FAMILIES)
# Of the families that are not plain, these have the most special layouts and names. The others are marked slow.
QUICK = {*FAMILIES, "qwen3_5_moe", "llama4"}
every_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in EVERY_FAMILY]
)

PUBLISHED_FEATURES = {
    "gemma4": {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"num_kv_shared_layers": 12},
    "llama4": {"interleave_moe_layer_step": 2},
    "nemotron_h": {"hybrid_override_pattern": "MEMEM*EME-", "moe_latent_size": 1024},
    "glm4_moe": {"head_dim": 128},
    "glm_moe_dsa": {"index_topk_freq": 4},
}
SPEC = LoraSpec(rank=3, alpha=5)
ADAM = {"betas": (0.9, 0.99), "eps": 1e-5, "weight_decay": 0.1}


class StockModel:
    """The oracle: an untouched transformers model that is called with W + s * B @ A in place of each adapted W."""

    def __init__(self, name, weights):
        self.model = tiny_model(name).requires_grad_(False)
        self.factors = {key: [f.a.clone().requires_grad_(), f.b.clone().requires_grad_()] for key, f in weights.items()}

    def merged_weights(self):
        merged = {}
        for name, (a, b) in self.factors.items():
            update = SPEC.alpha / SPEC.rank * b @ a
            if update.dim() == 2:
                name += ".weight"
            elif family_of(self.model.config).transposes_experts:
                update = update.mT
            merged[name] = self.model.get_parameter(name) + update
        return merged

    def logprobs(self, token_ids):
        """Returns the log-probability of each token but the first."""
        ids = torch.from_numpy(token_ids)
        logits = functional_call(self.model, self.merged_weights(), kwargs={"input_ids": ids[None]}).logits[0, :-1]
        return logits.log_softmax(1).gather(1, ids[1:, None]).squeeze(1)


def adapted(name):
    model = inject(tiny_model(name), SPEC)
    return model, randomise_b(model)


@plain_families
def test_three_packed_steps_equal_stock_transformers(name):
    model, start = adapted(name)
    stock = StockModel(name, start)
    optimizer = torch.optim.AdamW([factor for pair in stock.factors.values() for factor in pair], lr=1e-2, **ADAM)
    engine = TransformersEngine(model, EngineSettings(micro_batch_size=4, max_grad_norm=None, **ADAM))
    for step in range(3):
        samples = ragged_samples(6, seed=step)
        loss = engine.forward_backward(samples, sft_loss(samples)).loss
        engine.optim_step(1e-2)
        expected = -torch.cat([stock.logprobs(s.token_ids)[torch.from_numpy(s.supervised[1:])] for s in samples]).mean()
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss == pytest.approx(expected.item(), rel=1e-5)
    for key, factors in get_weights(model).items():
        for ours, theirs in zip((factors.a, factors.b), stock.factors[key], strict=True):
            assert relative_error(ours, theirs.detach()) < 1e-4, key


@plain_families
@torch.no_grad()
def test_sampled_tokens_have_the_logprobs_of_stock_transformers(name):
    model, weights = adapted(name)
    stock = StockModel(name, weights)
    random = np.random.default_rng(0)
    requests = [Request(random.integers(VOCABULARY, size=length), range(length, length + 2)) for length in (1, 4, 9)]
    decoding = Decoding(max_new_tokens=8, stop_token_ids=frozenset(), temperature=1.0)
    groups = TransformersEngine(model, EngineSettings()).sample(requests, decoding)
    assert [[len(completion.token_ids) for completion in group] for group in groups] == [[8, 8]] * 3
    for request, group in zip(requests, groups, strict=True):
        for completion in group:
            expected = stock.logprobs(np.concatenate([request.token_ids, completion.token_ids]))[-8:]
            np.testing.assert_allclose(completion.logprobs, expected, atol=2e-5)


@every_family
def test_the_adapter_computes_the_plain_update(name):
    model, weights = adapted(name)
    stock = StockModel(name, weights)
    expected = functional_call(stock.model, stock.merged_weights(), kwargs={"input_ids": IDS}).logits
    assert relative_error(logits(model), expected.detach()) < 1e-5


@every_family
def test_peft_loads_the_saved_adapter(name, tmp_path):
    model, _ = adapted(name)
    save_adapter(model, tmp_path)
    assert_same_logits(PeftModel.from_pretrained(tiny_model(name), tmp_path), model)


@every_family
def test_transformers_loads_the_merged_checkpoint(name, tmp_path):
    model, _ = adapted(name)
    tiny_model(name).save_pretrained(tmp_path / "base")
    save_adapter(model, tmp_path / "adapter", base_model=str(tmp_path / "base"))
    assert main(["merge", str(tmp_path / "adapter"), "--out", str(tmp_path / "merged")]) == 0
    merged, report = auto_class(name).from_pretrained(
        tmp_path / "merged", attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    if name in FAMILIES:
        assert_same_logits(merged, model)
    else:  # Their logits are larger, and so is the rounding.
        assert relative_error(logits(merged), logits(model)) < 1e-5
        assert main(["verify", str(tmp_path / "adapter")]) == 0


@every_family
@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_an_export_keeps_the_update_unless_the_record_refuses_it(name, server, tmp_path):
    """`make test-consumers` has the servers' own code load the exports that the records allow."""
    model, weights = adapted(name)
    family, consumer = family_named(name), consumer_for(server)
    served = [key for key, f in weights.items() if not consumer.unsupported_reason(f.projection, model.config)]
    if family.num_experts(model.config) and not getattr(family, server).moe_blocks:
        assert not any(weights[key].projection.in_moe_block for key in served)
    if len(served) < len(weights):
        with pytest.raises(UserError, match="Cannot export"):
            export_adapter(weights, tmp_path, server, config=model.config)
        if not served:
            return
        model = inject(tiny_model(name), replace(SPEC, targets=served))
        weights = randomise_b(model)
    export_adapter(weights, tmp_path, server, config=model.config)
    assert_same_logits(load_adapter(tiny_model(name), tmp_path), model)
    projections = find_sites(tiny_model(name)).projections
    assert verify_adapter(read_files(tmp_path), server, projections, model.config).problems == []


@every_family
def test_the_record_agrees_with_the_transformers_model(name):
    model, family = tiny_model(name), family_named(name)
    assert family.peft_swaps_experts == any(scales_expert_inputs(module, family) for module in model.modules())
    group_scaled_experts(model)
    parameters = {key.rpartition(".")[2] for key, _ in model.named_parameters()}
    assert family.has_attention_sinks == ("sinks" in parameters)
    assert family.has_expert_bias == ("down_proj_bias" in parameters)
    stacks = [module for key, module in model.named_modules() if key.endswith(".experts")]
    assert bool(stacks) == bool(family.num_experts(model.config))
    for experts in stacks:
        assert family.num_experts(model.config) == len(experts.down_proj)
        assert 0 < family.top_k(model.config) < len(experts.down_proj)
        assert family.has_gated_mlps == experts.has_gate
        assert family.transposes_experts == experts.is_transposed
        assert family.interleaves_gate_up != experts.is_concatenated


def skeleton(config):
    with torch.device("meta"):
        return auto_class(config.model_type).from_config(config)


def layer_kinds(projections):
    return {layer_pattern(projection.name) for projection in projections if projection.role != "towers"}


def full_size_config(name):
    """Returns transformers' default config, with the features that published models have and it lacks."""
    values = PUBLISHED_FEATURES.get(name.removesuffix("_text"), {})
    return AutoConfig.for_model(name, **{"text_config": values} if values and name in MULTIMODAL_FAMILIES else values)


@every_family
def test_the_miniature_of_the_full_size_model_has_its_layers_and_divides(name):
    config = full_size_config(name)
    small = miniature_config(config, layers=2, tp=2, cp=2, ep=4, etp=2)
    assert skeleton(small).num_parameters() < 1e6
    full, miniature = (find_sites(skeleton(each)).projections for each in (config, small))
    assert layer_kinds(miniature) == layer_kinds(full)
    assert small.get_text_config().to_dict()["num_key_value_heads"] % 4 == 0
    assert all(p.num_experts % 4 == 0 and p.top_k < p.num_experts for p in miniature if p.num_experts)


@every_family
def test_the_full_size_model_rehearses_from_its_config_alone(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # a rehearsal sets it, and this puts it back
    full_size_config(name).save_pretrained(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text("engine: transformers\nlora: {rank: 2}\ndata: {path: 'generated:mixed'}\n")
    overrides = [f"model.path={tmp_path / 'model'}", f"output_dir={tmp_path / 'out'}", "train.batch_size=2"]
    assert main(["train", "--recipe", str(tmp_path / "recipe.yaml"), "--rehearse", *overrides]) == 0
    assert "Rehearsal passed" in "".join(capsys.readouterr())
