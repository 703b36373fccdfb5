"""vLLM's and SGLang's own code loads our exports, on the CPU.

Two things must hold: an export gives every layer the update s * B @ A, and `verify` passes exactly the files that do.
The official wheels and the plain-Python packages that they import go into the cache folder, never into the environment.
"""

import copy
import json
from contextlib import closing, nullcontext, suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_bridge import LoraSpec, UserError, inject
from lora_bridge.cli import main
from lora_bridge.formats.consumers import CONSUMERS, consumer_for
from lora_bridge.formats.export import consumer_tensors, export_adapter
from lora_bridge.models.adapted import find_sites
from tests.external.server_packages import VERSIONS, server_environment
from tests.external.server_readers import MAX_RANK, read_adapters, update_key
from tests.support.ranks import Ranks
from tests.tiny_models import DENSE_FAMILIES, MOE_FAMILIES, randomise_b, tiny_model

TOLERANCE = 1e-6

# Both servers refuse very small heads.
SIZES = {"hidden_size": 256, "head_dim": 32}
MODELS = {
    **{family: (family, {}) for family in (*MOE_FAMILIES, *DENSE_FAMILIES)},
    "gpt_oss_square": ("gpt_oss", {"intermediate_size": 256}),
    "qwen3_moe_dense_layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
}
# The servers read these settings, which published configs have and transformers does not need.
SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 2048}
LATENT = SIGMOID_ROUTING | {"head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"kv_lora_rank": 512, "rope_parameters": YARN, "moe_layer_freq": 1}
DELTA_NET = {"full_attention_interval": 2, "norm_topk_prob": True}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}
# Each of these gets an adapter on all that its record says the server takes, and a few partial ones.
SPECIAL_MODELS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN3_5),
    "qwen3_next": DELTA_NET,
    "qwen3_vl_moe": {"rope_parameters": MROPE, "norm_topk_prob": True},
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa"), LATENT),
    "minimax_m2": SIGMOID_ROUTING | {"use_routing_bias": True, "rotary_dim": 32},
    "gemma4": {"global_head_dim": 64},
    **{name: {} for name in ("glm4_moe", "gemma3", "gemma3_text", "nemotron_h", "llama4", "llama4_text")},
}
# Layers that a server fuses with others, each alone.
PARTIAL_TARGETS = ["k_proj", "kv_a_proj_with_mqa", "in_proj_z", "experts.down_proj"]
DENSE_SPECS = {
    "default": {},
    "rslora": {"rslora": True},
    "k_only": {"targets": ["k_proj"]},
    "down_only": {"targets": ["layers.1.*.down_proj"]},
}
MOE_SPECS = {
    "shared": {"experts": "shared"},
    "shared_outer": {"experts": "shared_outer"},
    "top_k_rslora": {"expert_rank": "top_k", "rslora": True},
    "gate_up_only": {"targets": ["experts.gate_up_proj"]},
    "router": {"targets": ["all-linear", "router"]},
}


@pytest.fixture(scope="module", params=VERSIONS)
def server(request):
    return request.param


@pytest.fixture(scope="module")
def servers_process(server):
    with closing(Ranks(prepare=None, join=False, env=server_environment(server))) as process:
        yield process


@pytest.mark.parametrize("model", MODELS)
def test_exports_act_as_trained_and_verify_knows_which_files_do(server, servers_process, model, tmp_path):
    check_adapters(server, servers_process, write_adapters(server, *MODELS[model], tmp_path), tmp_path)


@pytest.mark.parametrize("family", SPECIAL_MODELS)
def test_all_that_a_record_promises_acts_as_trained(server, servers_process, family, tmp_path):
    if (server, family) == ("vllm", "glm_moe_dsa"):
        pytest.skip("vLLM builds sparse attention only on a GPU.")
    base = tiny_model(family, **SIZES | SPECIAL_MODELS[family])
    base.save_pretrained(tmp_path)
    if family == "qwen3_vl_moe":  # It is published with its experts transposed, and vLLM takes no other.
        tensors = load_file(tmp_path / "model.safetensors")
        tensors = {key: (x.mT if ".experts." in key else x).contiguous().clone() for key, x in tensors.items()}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    projections = find_sites(base).projections
    consumer = consumer_for(server)
    served = [p.name for p in projections if not (p.needs_naming or consumer.unsupported_reason(p, base.config))]
    if not served:
        pytest.skip(f"The record refuses all of {family}.")
    partial = [name for name in served if name.endswith(tuple(f".{target}" for target in PARTIAL_TARGETS))]
    expected = {}
    for name, targets in (("whole", served), ("partial", partial or served[:1])):
        weights = randomise_b(inject(copy.deepcopy(base), LoraSpec(rank=5, alpha=3, targets=targets)))
        for format in CONSUMERS:
            with nullcontext() if format == server else suppress(UserError):
                export_adapter(weights, tmp_path / name / format, format, config=base.config)
        expected |= dict.fromkeys(sorted((tmp_path / name).iterdir()), our_updates(weights, projections))
    check_adapters(server, servers_process, expected, tmp_path)


def check_adapters(server, servers_process, expected, tmp_path):
    (results,) = servers_process.run(read_adapters, server, tmp_path, list(expected))
    for (path, updates), result in zip(expected.items(), results, strict=True):
        outcome = result if isinstance(result, str) else difference(result, updates)
        acts = not isinstance(outcome, str) and outcome < TOLERANCE
        if path.name in (server, "forced"):
            assert acts, (path, outcome)
        status = main(["verify", str(path), "--base-model", str(tmp_path), "--format", server])
        assert status == (0 if acts else 1), (path, outcome)


def write_adapters(server, family, changes, folder):
    """Writes the base model, and each adapter in each format. Returns the true updates by adapter folder."""
    expected = {}
    for name, options in (DENSE_SPECS | (MOE_SPECS if family in MOE_FAMILIES else {})).items():
        model = tiny_model(family, **SIZES, **changes)
        config = model.config
        model.save_pretrained(folder)
        projections = find_sites(model).projections
        weights = randomise_b(inject(model, LoraSpec(rank=5, alpha=3, **options)))
        sglang = consumer_for("sglang")
        sglang_refuses = any(sglang.unsupported_reason(factors.projection, config) for factors in weights.values())
        formats = ("peft", "vllm") if sglang_refuses else ("peft", "vllm", "sglang")
        for format in formats:
            export_adapter(weights, folder / name / format, format, config=config)
        if server in formats:
            shared_outer = server == "sglang" and name == "shared_outer"
            write_at_a_forced_rank(weights, server, config, shared_outer, folder / name / "forced")
        expected |= dict.fromkeys(sorted((folder / name).iterdir()), our_updates(weights, projections))
    return expected


def write_at_a_forced_rank(weights, server, config, shared_outer, folder):
    """Writes the tensors that verl and miles ask for, which all have the rank that the server was started with."""
    tensors, adapter_config = consumer_tensors(
        weights, server, config, rank=MAX_RANK, alpha=7, shared_outer=shared_outer
    )
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(adapter_config))


def our_updates(weights, projections):
    """Computes the updates in transformers' row order, which both servers' fused base weights keep."""
    parts = {}
    names = {p.name for p in projections}
    for p in projections:
        if p.spans_vocabulary or p.role == "towers":
            continue
        update = torch.zeros(*[p.num_experts] * bool(p.num_experts), p.out_features, p.in_features)
        if factors := weights.get(p.name):
            update += factors.plan.scale * factors.b @ factors.a
        parts.setdefault(update_key(p.name), []).append(update)
        if p.leaf == "k_proj" and p.name.replace("k_proj", "v_proj") not in names:  # The keys are also the values.
            parts[update_key(p.name)].append(update)
    return {key: torch.cat(updates, -2) for key, updates in parts.items()}


def difference(served, expected):
    """Returns the worst relative error of any one matrix. A layer that is not adapted must get nothing."""
    worst = float(any(update.any() for key, update in served.items() if key not in expected))
    for key, update in expected.items():
        gap = (served.get(key, 0) - update).norm(dim=(-2, -1)) / update.norm(dim=(-2, -1)).clamp_min(1e-30)
        worst = max(worst, gap.max().item())
    return worst
