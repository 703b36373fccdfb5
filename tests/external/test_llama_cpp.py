"""llama.cpp's logits with our GGUF export, on bases from its own converter. `make test-gguf` runs this."""

from dataclasses import replace

import pytest
import torch

from lora_bridge import LoraSpec, adapters_disabled, export_adapter, inject, save_adapter
from lora_bridge.cli import main
from lora_bridge.families import all_families, family_named
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.external import llama_cpp
from tests.tiny_models import randomise_b, tiny_model

FAMILIES = [name for name, family in all_families().items() if family.gguf]
PROMPTS = ["Two lighthouses, one keeper.", "Why?"]
# llama.cpp takes only the head sizes that the real Qwen2 and OLMoE have. It also rounds the ends of YaRN's ramp, which
# gpt-oss's config does not: that alone moves the base's logits by 2e-3, and would hide a small fault.
YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 4096}
CHANGES = {
    "gpt_oss": {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}},
    "qwen2": {"head_dim": 4},
    "olmoe": {"num_key_value_heads": 8},
}


def untied_model(family):
    """Only untied embeddings can take an adapter in llama.cpp."""
    return tiny_model(family, tie_word_embeddings=False, **CHANGES.get(family, {}))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for family in FAMILIES:
        untied_model(family).save_pretrained(root / family)
        byte_tokenizer().save_pretrained(root / family)
    llama_cpp.convert([root / family for family in FAMILIES])
    return root


@torch.no_grad()
def gap(model, base, adapter=None):
    """Returns the largest difference between our logits and llama.cpp's, relative to the largest logit."""
    gaps = []
    for prompt in PROMPTS:
        token_ids, theirs = llama_cpp.last_logits(base, prompt, adapter)
        ours = model(input_ids=torch.from_numpy(token_ids).long()[None]).logits[0, -1]
        gaps.append(float((ours - torch.from_numpy(theirs)).abs().max() / ours.abs().max()))
    return max(gaps)


def spec_for(family, model, experts):
    """Adapts every kind of projection, and gives the experts another rank and scale than the rest."""
    spec = LoraSpec(rank=3, alpha=5, rslora=True, targets=["all-linear", "embeddings", "head"])
    if not family_named(family).num_experts(model.config):
        return spec
    return replace(spec, targets=[*spec.targets, "router"], expert_rank=2, experts=experts)


@pytest.mark.parametrize(
    ("family", "experts"), [*((family, "per_expert") for family in FAMILIES), ("gpt_oss", "shared_outer")]
)
def test_logits_with_the_adapter_match_as_closely_as_the_bases(family, experts, bases, tmp_path):
    base = bases / family / "base.gguf"
    model = untied_model(family)
    inject(model, spec_for(family, model, experts))
    with torch.no_grad():  # The embeddings' adapter starts with A at zero.
        model.get_input_embeddings().adapter.lora_a.normal_(generator=torch.Generator().manual_seed(0))
    weights = randomise_b(model)
    save_adapter(model, tmp_path / "adapter", base_model=str(bases / family))
    assert main(["export", str(tmp_path / "adapter"), "--format", "gguf", "--out", str(tmp_path / "gguf")]) == 0

    with adapters_disabled(model):
        base_gap = gap(model, base)
    adapter_gap = gap(model, base, tmp_path / "gguf" / "adapter.gguf")
    # The control has one projection's rows in another order, as a mistaken layout would.
    name = next(name for name in reversed(weights) if name.endswith(("gate_up_proj", "k_proj")))
    wrong = weights | {name: replace(weights[name], b=weights[name].b.flip(-2))}
    export_adapter(wrong, tmp_path / "wrong", "gguf", config=model.config)
    control_gap = gap(model, base, tmp_path / "wrong" / "adapter.gguf")

    print(f"\n{family}, {experts}: base {base_gap:.1e}, adapter {adapter_gap:.1e}, control {control_gap:.1e}")
    limit = 3 * base_gap
    assert base_gap < 1e-4
    assert adapter_gap < limit
    assert control_gap > 100 * limit
