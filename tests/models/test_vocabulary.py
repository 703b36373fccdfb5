"""Adapters of the embeddings and the output head, against PEFT."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from lora_bridge import LoraSpec, UserError, inject, load_adapter, save_adapter
from lora_bridge.adapters.transfer import assign_weights
from lora_bridge.cli import main
from lora_bridge.engines import logprobs
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.protocol import EngineSettings, Scoring
from lora_bridge.models.adapted import adapters_of, get_weights
from lora_bridge.models.sites import AdapterInit
from lora_bridge.sampling.protocol import Decoding, Request, as_sample
from tests.engines.tiny_engines import full_logits, gradients
from tests.tiny_models import VOCABULARY, plain_logprobs, ragged_samples, relative_error, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.arange(3, 24).view(3, 7) * 5 % VOCABULARY
BOTH = ["embed_tokens", "lm_head"]


def scaled_and_capped():
    """Gemma 2 has tied embeddings that scale their rows, and a soft cap."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 20, "head_dim": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attn_logit_softcapping": None}
    others = {"vocab_size": VOCABULARY, "final_logit_softcapping": 0.7, "initializer_range": 0.1, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma2", **sizes, **heads, **others)).eval()


MODELS = {
    "untied": lambda: tiny_model("qwen3"),
    "tied and multiplied": lambda: tiny_model("granitemoe"),
    "scaled and capped": scaled_and_capped,
}


def with_random_adapter(model, targets):
    weights = get_weights(inject(model, LoraSpec(rank=3, alpha=5, targets=targets)))
    generator = torch.Generator().manual_seed(1)
    for factors in weights.values():
        factors.a.normal_(std=0.1, generator=generator)
        factors.b.normal_(std=0.1, generator=generator)
    assign_weights(adapters_of(model), weights)
    return model


def trained_by_peft(model, folder, targets, **options):
    theirs = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=targets, **options))
    torch.manual_seed(2)
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("targets", [["embeddings", "q_proj", "head"], ["head"], ["embeddings"]], ids="+".join)
def test_three_steps_have_the_gradients_of_peft(name, targets, tmp_path, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 5 * VOCABULARY)
    model = with_random_adapter(MODELS[name](), targets)
    engine = TransformersEngine(model, EngineSettings(micro_batch_size=3, recompute=True))
    for step in range(3):
        save_adapter(model, tmp_path)
        theirs = PeftModel.from_pretrained(MODELS[name](), tmp_path, is_trainable=True).eval()
        samples = ragged_samples(5, seed=step)

        def loss(index, logprobs):
            return (logprobs * torch.linspace(-1, 2 + index, len(logprobs))).sum()

        def their_logprobs(sample, theirs=theirs):
            chosen = torch.from_numpy(sample.token_ids[sample.supervised])[:, None]
            return (full_logits(theirs, sample) / 0.8).log_softmax(1).gather(1, chosen)[:, 0]

        expected = sum(loss(index, their_logprobs(sample)) for index, sample in enumerate(samples))
        expected.backward()
        assert engine.forward_backward(samples, loss, Scoring(0.8)).loss == pytest.approx(expected.item(), rel=1e-5)
        for projection, ours in gradients(model).items():
            a, b = (p.grad for key, p in theirs.named_parameters() if f"{projection}.lora_" in key)
            assert max(relative_error(ours.a, a), relative_error(ours.b, b)) < 1e-4, projection
        engine.optim_step(0.01)


def test_the_sampler_follows_whichever_adapter_is_asked_for(tmp_path):
    model = with_random_adapter(scaled_and_capped(), ["embeddings", "head"])
    save_adapter(model, tmp_path)
    engine = TransformersEngine(model, EngineSettings())
    engine.add_adapter("untrained", AdapterInit.from_spec(LoraSpec(targets=["head"]), engine.projections))
    request = Request(np.arange(3, 9), seeds=[0, 1])
    base = scaled_and_capped()
    references = {"default": PeftModel.from_pretrained(scaled_and_capped(), tmp_path), None: base, "untrained": base}
    for adapter, reference in references.items():
        for completion in engine.sample([request], Decoding(6, frozenset()), adapter=adapter)[0]:
            expected = plain_logprobs(reference, as_sample(request.token_ids, completion)).detach()
            assert np.allclose(completion.logprobs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("untied", BOTH, {}),
        ("tied and multiplied", ["lm_head"], {}),
        ("scaled and capped", ["embed_tokens", "v_proj"], {}),
        ("scaled and capped", BOTH, {"ensure_weight_tying": True}),
    ],
)
def test_peft_adapters_load_and_merge(name, targets, options, tmp_path):
    MODELS[name]().save_pretrained(tmp_path / "base")
    expected = trained_by_peft(MODELS[name](), tmp_path / "adapter", targets, **options)(TOKENS).logits.detach()
    assert relative_error(MODELS[name]()(TOKENS).logits.detach(), expected) > 1e-2
    assert relative_error(load_adapter(MODELS[name](), tmp_path / "adapter")(TOKENS).logits.detach(), expected) < 1e-5

    files = [str(tmp_path / "adapter"), "--base-model", str(tmp_path / "base"), "--out", str(tmp_path / "merged")]
    assert main(["merge", *files]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert relative_error(merged(TOKENS).logits.detach(), expected) < 1e-5


def test_an_adapter_that_was_saved_with_other_embeddings_is_refused(tmp_path, capsys):
    changed = tiny_model("qwen3")
    changed.get_input_embeddings().weight.data[-1] = 0
    trained_by_peft(changed, tmp_path / "changed", BOTH)
    spec = LoraSpec(rank=3, targets=["embeddings", "head"])
    for model in (tiny_model("qwen3"), inject(tiny_model("qwen3"), spec)):
        with pytest.raises(UserError, match=r"other weights in model\.embed_tokens"):
            load_adapter(model, tmp_path / "changed")
    tiny_model("qwen3").save_pretrained(tmp_path / "base")
    files = [str(tmp_path / "changed"), "--base-model", str(tmp_path / "base"), "--out", str(tmp_path / "merged")]
    assert main(["merge", *files]) == 2
    assert "other weights" in capsys.readouterr().err

    trained_by_peft(tiny_model("qwen3", vocab_size=VOCABULARY + 2), tmp_path / "grown", BOTH)
    with pytest.raises(UserError, match="but this model"):
        load_adapter(tiny_model("qwen3"), tmp_path / "grown")


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["all-linear"], []),
        (["*"], []),
        (["model.*"], []),
        (["lm_head", "*.embed_tokens"], ["embeddings", "head"]),
        (["output_layer", "word_embeddings"], ["embeddings", "head"]),
    ],
)
def test_they_must_be_asked_for_by_name_and_start_as_the_base(targets, expected):
    model = inject(tiny_model("llama"), LoraSpec(targets=targets))
    assert [f.projection.role for f in get_weights(model).values() if f.projection.spans_vocabulary] == expected
    assert torch.equal(model(TOKENS).logits, tiny_model("llama")(TOKENS).logits)
