import numpy as np
import pytest
import torch
from transformers import BertConfig, BertLMHeadModel

from lora_bridge import LoraSpec, UserError, inject
from lora_bridge.data.sample import Sample
from lora_bridge.distributed import ALONE, World
from lora_bridge.engines.huggingface import loading
from lora_bridge.engines.huggingface.engine import PACKING, TransformersEngine
from lora_bridge.engines.huggingface.packing import pack_samples
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.models.huggingface import activation, attention
from lora_bridge.models.huggingface.norms import use_fused_norms
from lora_bridge.ops import dispatch
from tests.devices import DEVICES
from tests.engines.tiny_engines import adapted, gradients
from tests.support.ranks import Ranks
from tests.tiny_models import (
    VOCABULARY,
    plain_logprobs,
    ragged_samples,
    randomise_b,
    relative_error,
    sft_loss,
    tiny_model,
    worst_error,
)


def make_engine(family="gpt_oss", device="cpu", dtype=torch.float32, dropout=0.0, world=ALONE, **settings):
    model = adapted(tiny_model(family).to(device, dtype), LoraSpec(rank=3, alpha=5, dropout=dropout))
    return TransformersEngine(model, EngineSettings(eps=1e-5, **settings), world)


def run(engine, samples):
    scores = engine.forward_backward(samples, sft_loss(samples)).scores
    return torch.cat([score.logprobs for score in scores]), gradients(engine.model)


def plain_run(family, samples):
    """One sample at a time, on the CPU, through eager attention, full logits and the loop."""
    model = inject(tiny_model(family), LoraSpec(rank=3, alpha=5, backend="loop"))
    randomise_b(model)
    logprobs = torch.cat([plain_logprobs(model, sample) for sample in samples])
    (-logprobs.mean()).backward()
    return logprobs.detach(), gradients(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "granitemoe"])
@pytest.mark.parametrize(("micro_batch_size", "recompute"), [(1, False), (4, True), (7, False)])
def test_results_do_not_depend_on_packing_or_recompute(family, micro_batch_size, recompute, device, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 7)
    samples = ragged_samples(7)
    logprobs, ours = run(make_engine(family, device, micro_batch_size=micro_batch_size, recompute=recompute), samples)
    expected_logprobs, expected = plain_run(family, samples)
    assert relative_error(logprobs, expected_logprobs) < 1e-6
    assert worst_error(ours, expected) < 1e-4


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_spare_rows_and_activation_in_blocks_change_nothing(family, monkeypatch):
    samples = ragged_samples(7)
    with monkeypatch.context() as patch:
        patch.setattr(activation, "_is_frozen", lambda *_: False)  # plain autograd
        expected_logprobs, expected = plain_run(family, samples)
    monkeypatch.setattr(dispatch, "matmul_dtype", lambda *_: torch.bfloat16)  # spare rows, though it runs in fp32
    monkeypatch.setattr(activation, "_BLOCK_ELEMENTS", 1000)
    assert dispatch.Dispatch.of(torch.tensor([[0, 2]] * 5), torch.ones(5, 2), 3, torch.float32).groups.counts == [
        8,
        0,
        8,
    ]
    logprobs, ours = run(make_engine(family, micro_batch_size=4), samples)
    assert relative_error(logprobs, expected_logprobs) < 1e-6
    assert worst_error(ours, expected) < 1e-4


@Ranks(2)
def test_results_do_not_depend_on_the_number_of_processes():
    """In the second step, one rank has no sample."""
    shared = make_engine(world=World.current(), micro_batch_size=2)
    alone = make_engine(micro_batch_size=5)
    for step, count in enumerate((7, 1, 4)):
        logprobs, expected = (run(engine, ragged_samples(count, step))[0] for engine in (shared, alone))
        assert relative_error(logprobs, expected) < 1e-5
        assert abs(shared.optim_step(1e-2) / alone.optim_step(1e-2) - 1) < 1e-5
        assert worst_error(gradients(shared.model), gradients(alone.model)) < 1e-4  # The step sums them over the ranks.
    assert shared.world.size == 2
    assert worst_error(shared.weights(), alone.weights()) < 1e-4


def test_recompute_really_runs_each_layer_again_with_the_same_dropout():
    results = []
    for recompute in (False, True):
        engine, calls = make_engine(dropout=0.3, recompute=recompute, micro_batch_size=3), []
        engine.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        results.append(run(engine, ragged_samples(3))[1])
        assert len(calls) == 1 + recompute
    assert worst_error(*results) == 0
    assert worst_error(results[0], run(make_engine(micro_batch_size=3), ragged_samples(3))[1]) > 0.1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3"])
def test_a_bfloat16_base_follows_fp32_and_keeps_updates_too_small_for_bfloat16(family, device):
    engine, samples = make_engine(family, device, torch.bfloat16, micro_batch_size=4), ragged_samples(6)
    base = {name: value.clone() for name, value in engine.model.state_dict().items() if "adapter" not in name}
    before = engine.weights()
    assert relative_error(run(engine, samples)[0], plain_run(family, samples)[0]) < 2e-2
    engine.optim_step(1e-6)
    name = "model.layers.0.self_attn.v_proj"
    assert (engine.weights()[name].a != before[name].a).float().mean() > 0.9
    assert all(torch.equal(engine.model.state_dict()[name], value) for name, value in base.items())


def test_a_gradient_that_is_not_finite_changes_nothing():
    engine, samples = make_engine(), ragged_samples(2)
    before = engine.weights()
    engine.forward_backward(samples, lambda _, logprobs: logprobs.sum() * torch.inf)
    assert not np.isfinite(engine.optim_step(1.0))
    assert worst_error(engine.weights(), before) == 0


def test_a_pack_holds_no_padding_and_nothing_past_the_last_prediction():
    samples = ragged_samples(6)
    pack = pack_samples(samples, torch.device("cpu"))
    assert len(pack.token_ids_T) == sum(np.flatnonzero(sample.supervised)[-1] for sample in samples)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_samples_leak_into_each_other_however_little_is_not_packed(dtype, monkeypatch):
    monkeypatch.setattr(PACKING, "_warned", set())
    monkeypatch.setattr(loading, "matmul_dtype", lambda device, dtype: dtype)
    model = tiny_model("llama").to(dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1e-6 * output.cumsum(1))
    with pytest.warns(UserWarning, match="one sample changes another's result when packed"):
        TransformersEngine(model, EngineSettings())


def test_a_bfloat16_model_with_no_adapter_yet_is_packed():
    """Experts that still need a gradient would multiply in bf16, and fail the check of a model widened to fp32."""
    engine = TransformersEngine(tiny_model("granitemoe").bfloat16(), EngineSettings())
    assert engine._padded is None
    assert not any(parameter.requires_grad for parameter in engine.model.parameters())


def test_a_model_that_sees_later_tokens_is_refused():
    config = BertConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    with pytest.raises(UserError, match="BertLMHeadModel is not a causal language model"):
        TransformersEngine(BertLMHeadModel(config), EngineSettings())


def test_no_logits_are_kept_for_backward():
    engine, kept = make_engine("llama"), []
    sample = Sample(np.arange(40), np.arange(40) > 0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        run(engine, [sample])
    assert kept
    assert not [shape for shape in kept if VOCABULARY in shape]


@pytest.mark.parametrize("is_plain", [True, False])
def test_only_a_plain_norm_is_replaced(is_plain):
    model = tiny_model("qwen3")
    norm = model.model.norm

    class OffsetRMSNorm(type(norm)):
        def forward(self, hidden):
            return super().forward(hidden) * (1 + 1 / self.weight)

    if not is_plain:
        norm.__class__ = OffsetRMSNorm
    hidden = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    expected = norm(hidden)
    use_fused_norms(model)
    assert ("forward" in vars(norm)) == is_plain
    torch.testing.assert_close(norm(hidden), expected)
