"""The fused decode layers against transformers' own. The plain operations stand where a GPU has kernels."""

import pytest
import torch

from lora_bridge import LoraSpec
from lora_bridge.models.huggingface import decode_layers
from lora_bridge.sampling.protocol import Decoding
from tests.engines.tiny_engines import adapted
from tests.sampling.policies import STOP_TOKENS, assert_sampled_from, requests_of, sampler_of
from tests.tiny_models import DENSE_FAMILIES, MOE_FAMILIES, tiny_model


@pytest.fixture(autouse=True)
def fused_calls(monkeypatch):
    calls, forward = [], decode_layers._fused_forward
    monkeypatch.setattr(decode_layers.FUSED_LAYERS, "unsupported_reason", lambda device: None)
    monkeypatch.setattr(decode_layers.FUSED_LAYERS, "_warned", set())
    monkeypatch.setattr(decode_layers, "_fused_forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    return calls


def assert_samples_as_stock(build):
    requests, spec = requests_of(), LoraSpec(rank=3, alpha=6)
    groups = sampler_of(adapted(build(), spec)).sample(requests, Decoding(8, STOP_TOKENS))
    assert_sampled_from(adapted(build(), spec), requests, groups, 1.0)


@pytest.mark.filterwarnings("error:The fast path")
@pytest.mark.parametrize("family", [*MOE_FAMILIES, *DENSE_FAMILIES, "qwen2_moe"])
def test_the_usual_families_are_fused(family, fused_calls):
    assert_samples_as_stock(lambda: tiny_model(family))
    assert len(fused_calls) > 10


@pytest.mark.filterwarnings("error:The fast path")
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "granitemoe"])
def test_rounding_in_bf16_does_not_fail_the_check(family, monkeypatch):
    monkeypatch.setattr("lora_bridge.engines.huggingface.loading.matmul_dtype", lambda device, dtype: dtype)
    with torch.no_grad():
        assert sampler_of(adapted(tiny_model(family).bfloat16()))._policy._can_fuse


def interleave_rope(model, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(
        modeling_llama, "rotate_half", lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    )


def add_a_part(model, monkeypatch):
    model.model.layers[1].post_mlp_layernorm = torch.nn.Identity()


def scale_the_attention_output(model, monkeypatch):
    model.model.layers[1].self_attn.register_forward_hook(lambda module, args, output: (1.01 * output[0], None))


@pytest.mark.parametrize("change", [interleave_rope, add_a_part, scale_the_attention_output])
def test_any_other_layer_runs_its_own_code_with_a_warning(change, fused_calls, monkeypatch):
    def build():
        model = tiny_model("llama")
        change(model, monkeypatch)
        return model

    with pytest.warns(UserWarning, match="'fused decode layers' is off"):
        assert_samples_as_stock(build)
    assert len(fused_calls) <= 2
