import copy
import subprocess
import sys
from dataclasses import replace
from types import MethodType

import pytest
import torch
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec, UserError, adapters_disabled, inject, load_adapter, save_adapter
from lora_bridge.models.adapted import get_weights, plans_of
from lora_bridge.spec import layer_pattern
from tests.tiny_models import VOCABULARY, randomise_b, tiny_model, worst_error

IDS = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
ATTENTION = {f"self_attn.{x}_proj" for x in "qkvo"}
EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
SHARED = {f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")}


def adapted(family="qwen2_moe", **spec):
    names = plans_of(inject(tiny_model(family), LoraSpec(**spec)))
    return {layer_pattern(name).removeprefix("model.layers.*.") for name in names}


@pytest.mark.parametrize(
    ("targets", "exclude", "expected"),
    [
        ("all-linear", [], ATTENTION | EXPERTS | SHARED),
        (["attention", "mlp"], ["o_proj"], ATTENTION - {"self_attn.o_proj"} | SHARED),
        (["experts"], [], EXPERTS),
        (["mlp.gate"], [], {"mlp.gate"}),
        (["router"], ["shared_expert_gate"], {"mlp.gate"}),
        (["mlp.*"], [], EXPERTS | SHARED),
        (["gate_proj", "up_proj"], ["shared_expert.*"], {"mlp.experts.gate_up_proj"}),
        (["linear_qkv", "linear_proj"], [], ATTENTION),
        (
            ["*.mlp.experts.linear_fc2", "shared_experts.linear_fc1_up"],
            [],
            {"mlp.experts.down_proj", "mlp.shared_expert.up_proj"},
        ),
        (["decoder.layers.1.self_attention.linear_k"], [], {"self_attn.k_proj"}),
    ],
)
def test_targets(targets, exclude, expected):
    assert adapted(targets=targets, exclude=exclude) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"targets": ["attention", "q_prj"]}, "'q_prj' matches nothing.*Did you mean 'q_proj'"),
        ({"targets": ["layers.7.self_attn.q_proj"]}, "matches nothing.*Did you mean"),
        ({"targets": ["mlp"]}, "'mlp' matches nothing.*groups attention, embeddings, experts, head, router"),
        ({"exclude": ["expert"]}, "exclusion 'expert' matches nothing.*'experts'"),
        ({"targets": ["q_proj", "experts"], "exclude": ["attention"]}, "'q_proj' conflicts.*attention.*q_proj"),
        ({"targets": ["up_proj"]}, "takes half of"),
        ({"exclude": ["gate_proj"]}, "takes half of"),
        ({"targets": ["attention"], "experts": "shared"}, "select no experts"),
        ({"rank": 0}, "rank must be"),
        ({"alpha": 0}, "alpha must be"),
        ({"experts": "all"}, "per_expert, shared, shared_outer"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(UserError, match=message):
        adapted("qwen3_moe", **spec)


def test_ranks_scales_and_sharing():
    spec = LoraSpec(rank=9, alpha=6, expert_rank="top_k", experts="shared_outer", rslora=True)
    weights = get_weights(inject(tiny_model("qwen3_moe"), spec))
    query, up, down = (
        weights[f"model.layers.1.{x}_proj"] for x in ("self_attn.q", "mlp.experts.gate_up", "mlp.experts.down")
    )
    assert (query.plan.scale, up.plan.scale) == (2, 3)
    assert [list(x.shape) for x in (up.a, up.b, down.a, down.b)] == [[1, 4, 32], [4, 40, 4], [4, 4, 20], [1, 32, 4]]


def test_initial_values_depend_on_the_seed_and_the_name_alone():
    name = "model.layers.1.self_attn.v_proj"
    specs = (LoraSpec(), LoraSpec(targets=[name]), LoraSpec(seed=1))
    models = [tiny_model("llama") for _ in specs]
    state = torch.get_rng_state()
    first, alone, reseeded = (get_weights(inject(m, spec))[name].a for m, spec in zip(models, specs, strict=True))
    assert torch.equal(first, alone)
    assert not torch.equal(first, reseeded)
    assert torch.equal(state, torch.get_rng_state())


def test_only_the_factors_train_and_base_weights_keep_their_names():
    model = inject(tiny_model("gpt_oss"), LoraSpec(targets=["all-linear", "router"]))
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    assert frozen == dict(tiny_model("gpt_oss").named_parameters()).keys()
    with pytest.raises(UserError, match="already has adapters"):
        inject(model, LoraSpec())


def test_adapters_disabled_nests_and_survives_an_error():
    model = inject(tiny_model("gpt_oss"), LoraSpec(targets=["all-linear", "router"]))
    base = model(IDS).logits
    randomise_b(model)
    adapted_logits = model(IDS).logits
    with adapters_disabled(model):
        with pytest.raises(KeyError), adapters_disabled(model):
            raise KeyError
        assert torch.equal(model(IDS).logits, base)
    assert torch.equal(model(IDS).logits, adapted_logits)
    assert not torch.allclose(base, adapted_logits)


def test_adapters_stay_on_in_generate_in_a_copy_and_after_a_change_of_implementation():
    model = inject(tiny_model("qwen3_moe"), LoraSpec(targets=["experts", "router"]))
    randomise_b(model)
    expected = model(IDS).logits
    model.set_experts_implementation("batched_mm")
    generated = model.generate(
        IDS[:, :-1], max_new_tokens=2, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(generated.logits[1], model(generated.sequences[:, :-1]).logits[:, -1])
    twin = copy.deepcopy(model)
    with adapters_disabled(model):
        assert torch.equal(twin(IDS).logits, expected)


def test_reentrant_recompute_turned_on_before_injection_still_trains_the_first_layer():
    model = tiny_model("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    inject(model, LoraSpec())(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].self_attn.q_proj.adapter.lora_b.grad.any()


def test_loading_into_existing_adapters_keeps_the_update_or_changes_nothing(tmp_path):
    spec = LoraSpec(rank=3, alpha=5)
    source = inject(tiny_model("mixtral"), spec)
    randomise_b(source)
    save_adapter(source, tmp_path)
    rescaled = load_adapter(inject(tiny_model("mixtral"), replace(spec, alpha=1)), tmp_path)
    torch.testing.assert_close(rescaled(IDS).logits, source(IDS).logits)
    for change, message in (
        ({"expert_rank": 2}, "rank 3"),
        ({"experts": "shared"}, "shared"),
        ({"exclude": "q_proj"}, "q_proj"),
    ):
        model = inject(tiny_model("mixtral"), replace(spec, **change))
        before = randomise_b(model, seed=2)
        with pytest.raises(UserError, match=message):
            load_adapter(model, tmp_path)
        assert worst_error(get_weights(model), before) == 0


def test_a_block_that_a_hub_kernel_replaces_is_refused():
    model = tiny_model("gpt_oss")
    block = model.model.layers[1].mlp
    block.kernel_layer_name, block.forward = "MegaBlocksMoeMLP", MethodType(lambda self, hidden: hidden, block)
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.experts.*use_kernels=False"):
        inject(model, LoraSpec())
    assert plans_of(inject(model, LoraSpec(targets="attention")))


def test_a_model_loaded_with_default_options_is_accepted(tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path)
    assert plans_of(inject(AutoModelForCausalLM.from_pretrained(tmp_path), LoraSpec()))


def test_the_public_functions_import_no_optional_package():
    code = "import sys; from lora_bridge import inject; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "torch" in imported
    assert not imported & {"megatron", "transformer_engine", "triton", "peft", "pydantic"}
