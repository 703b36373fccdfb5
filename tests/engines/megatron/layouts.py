"""Lists the layouts that are trained and compared with one process. The tests and their ranks both read it."""

from dataclasses import dataclass, field

from lora_bridge.families import family_named
from tests.support.ranks import HAS_BRIDGE

OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}


@dataclass(frozen=True)
class Layout:
    ranks: int
    family: str
    parallel: dict = field(default_factory=dict)
    lora: dict = field(default_factory=dict)
    # "bridge" loads through Megatron-Bridge where it is installed, and is "te" elsewhere.
    layers: str = "bridge"
    recompute: bool | str = False
    model: dict = field(default_factory=dict)
    starve: bool = False  # the router sends every token to the first two experts
    needs_bridge: bool = False
    resaved: bool = False  # a multimodal checkpoint's language model is loaded, and saved again by itself

    @property
    def runs_on_gpus(self):
        """The comparisons are in fp32, for which TE has no attention under CP, and FLA's matmuls round to TF32."""
        return self.parallel.get("cp", 1) == 1 and family_named(self.family).delta_net_inputs is None


SHARED = {"experts": "shared"}
OUTER = {"experts": "shared_outer"}
ROUTER = {"targets": ["all-linear", "router"]}
LAYOUTS = {
    "gpt_oss": Layout(1, "gpt_oss", lora=ROUTER),
    "qwen3_moe-te_backend": Layout(1, "qwen3_moe", lora={"backend": "te"}, recompute=True),
    "qwen3_moe-local-shared": Layout(1, "qwen3_moe", {"distributed_optimizer": False}, SHARED, "local"),
    "qwen2": Layout(1, "qwen2", recompute="selective"),
    "qwen3-tp2": Layout(2, "qwen3", {"tp": 2, "sequence_parallel": False}),
    "qwen2-tp2-sp-local": Layout(2, "qwen2", {"tp": 2}, {"rank": 1}, "local"),
    "qwen2-tp2-local": Layout(2, "qwen2", {"tp": 2, "sequence_parallel": False}, layers="local", recompute=True),
    "qwen3-tp2-sp-k_and_up": Layout(2, "qwen3", {"tp": 2}, {"targets": ["k_proj", "up_proj"]}),
    "qwen3-tp2-one_kv_head": Layout(2, "qwen3", {"tp": 2}, model={"num_key_value_heads": 1}),
    "qwen3-tp2-odd_vocabulary": Layout(2, "qwen3", {"tp": 2}, model={"vocab_size": 273}, needs_bridge=True),
    "llama-pp2-tied": Layout(2, "llama", {"pp": 2}, recompute=True),
    "llama-pp2-last_stage_only": Layout(2, "llama", {"pp": 2}, {"targets": ["layers.3.*"]}),
    "llama-pp2-uneven": Layout(2, "llama", {"pp": 2, "provider": {"num_layers_in_first_pipeline_stage": 1}}),
    "gpt_oss-tp2-ep2": Layout(2, "gpt_oss", {"tp": 2, "ep": 2}, ROUTER),
    "gpt_oss-cp2-shared": Layout(2, "gpt_oss", {"cp": 2, "provider": {"apply_rope_fusion": False}}, SHARED),
    "gpt_oss-ep2-outer-starved": Layout(2, "gpt_oss", {"ep": 2, **OVERLAP}, OUTER, starve=True),
    "gpt_oss-pp2-vpp2": Layout(2, "gpt_oss", {"pp": 2, "vpp": 2}, {"expert_rank": "top_k"}, recompute=True),
    "qwen3_moe-dp2-overlap": Layout(
        2, "qwen3_moe", {**OVERLAP, "provider": {"gradient_accumulation_fusion": True}}, layers="te"
    ),
    "qwen3_moe-tp2-etp1": Layout(2, "qwen3_moe", {"tp": 2}, OUTER),
    "qwen3_moe-tp2-etp2": Layout(2, "qwen3_moe", {"tp": 2, "etp": 2}, recompute="selective"),
    "qwen3_moe-etp2-sequential": Layout(2, "qwen3_moe", {"etp": 2}, OUTER, "te_sequential"),
    "qwen3_moe-ep2-experts_only": Layout(2, "qwen3_moe", {"ep": 2}, {"targets": ["experts"], **SHARED}, "local"),
    "qwen2_moe-tp2-ep2-shared_expert": Layout(2, "qwen2_moe", {"tp": 2, "ep": 2}, layers="te"),
    "qwen2_moe-tp2-ep2-shared_expert_overlap": Layout(
        2, "qwen2_moe", {"tp": 2, "ep": 2, "provider": {"moe_shared_expert_overlap": True}}, layers="te"
    ),
    "gpt_oss-tp2-ep2-pp2-outer": Layout(4, "gpt_oss", {"tp": 2, "ep": 2, "pp": 2}, OUTER, recompute=True),
    "gpt_oss-tp2-cp2-ep4": Layout(4, "gpt_oss", {"tp": 2, "cp": 2, "ep": 4}, ROUTER, starve=True),
    "qwen3_moe-tp2-ep2-etp2-shared": Layout(4, "qwen3_moe", {"tp": 2, "ep": 2, "etp": 2}, SHARED),
    "qwen3_moe-pp2-cp2-ep2": Layout(4, "qwen3_moe", {"pp": 2, "cp": 2, "ep": 2}, recompute="selective"),
    "qwen3_moe-ep2-dp4-plain": Layout(4, "qwen3_moe", {"ep": 2, "distributed_optimizer": False}, OUTER),
    "qwen3_moe-pp2-vpp2-dp2-overlap": Layout(4, "qwen3_moe", {"pp": 2, "vpp": 2, **OVERLAP}),
    "qwen3-tp4": Layout(4, "qwen3", {"tp": 4}),
}
LAYOUTS = {name: layout for name, layout in LAYOUTS.items() if HAS_BRIDGE or not layout.needs_bridge}

EVERYTHING = {"targets": ["all-linear", "router", "embeddings", "head"]}
_TP_EP = {"tp": 2, "ep": 2}
_FOUR_LAYERS = {"layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"]}
_FOUR_LAYERS |= {"rms_norm_eps": 1e-3}  # DeltaNet normalises outputs near zero, which magnifies rounding at each layer.
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
# These load through Bridge, and are also compared with stock transformers. `qwen3_5_moe` has its vision tower.
FAMILY_LAYOUTS = {
    "qwen3_5_moe-tp2-ep2": Layout(2, "qwen3_5_moe", _TP_EP, EVERYTHING, model={"mtp_num_hidden_layers": 1}),
    "qwen3_5_moe-pp2-vpp2": Layout(
        2, "qwen3_5_moe", {"pp": 2, "vpp": 2}, recompute=True, model=_FOUR_LAYERS, resaved=True
    ),
    "qwen3_5_moe-cp2-ep2-text": Layout(2, "qwen3_5_moe_text", {"cp": 2, "ep": 2}, OUTER, recompute="selective"),
    "qwen3_5-tp2-tied-odd_vocabulary": Layout(
        2,
        "qwen3_5",
        {"tp": 2, "sequence_parallel": False},
        {"targets": ["in_proj_z", "in_proj_a", "q_proj", "embeddings", "head"]},
        model={"tie_word_embeddings": True, "vocab_size": 273},
    ),
    "qwen3_next-tp2-ep2-overlap": Layout(
        2,
        "qwen3_next",
        {**_TP_EP, "provider": {"moe_shared_expert_overlap": True}},
        ROUTER,
        model={"num_key_value_heads": 1},
    ),
    "qwen3_next-pp2": Layout(2, "qwen3_next", {"pp": 2}, recompute=True, model=_FOUR_LAYERS),
    "qwen3_next-cp2-etp2": Layout(2, "qwen3_next", {"cp": 2, "etp": 2}, model={"norm_topk_prob": False}),
    "deepseek_v3-tp2-ep2": Layout(2, "deepseek_v3", _TP_EP, EVERYTHING, model={"vocab_size": 273}),
    "deepseek_v3-pp2-uneven": Layout(
        2, "deepseek_v3", {"pp": 2, "provider": {"num_layers_in_first_pipeline_stage": 1}}, recompute=True
    ),
    "deepseek_v3-cp2-ep2-yarn": Layout(2, "deepseek_v3", {"cp": 2, "ep": 2}, model={"rope_parameters": _YARN}),
    "deepseek_v3-tp2-etp2-plain_query": Layout(2, "deepseek_v3", {"tp": 2, "etp": 2}, model={"q_lora_rank": None}),
    "glm4_moe-tp2-ep2": Layout(
        2, "glm4_moe", {**_TP_EP, "provider": {"moe_router_bias_update_rate": 0.1}}, ROUTER, recompute="selective"
    ),
    "glm4_moe-pp2": Layout(2, "glm4_moe", {"pp": 2}, EVERYTHING, recompute=True),
    "glm4_moe-cp2-ep2": Layout(2, "glm4_moe", {"cp": 2, "ep": 2}, EVERYTHING | SHARED),
    "llama-pp2-vpp2-tied": Layout(2, "llama", {"pp": 2, "vpp": 2}, {"targets": ["embeddings", "head"]}),
    "llama-dp2-overlap-head": Layout(2, "llama", OVERLAP, {"targets": ["head"]}),
    "qwen3_5_moe-tp2-ep2-pp2": Layout(
        4,
        "qwen3_5_moe",
        {**_TP_EP, "pp": 2, "provider": {"num_layers_in_first_pipeline_stage": 2}},
        EVERYTHING,
        model=_FOUR_LAYERS,
    ),
    "qwen3_next-tp2-cp2-ep4": Layout(4, "qwen3_next", {"tp": 2, "cp": 2, "ep": 4}),
}
# What is broken on purpose, each with a layout that must then differ.
FAULTS = {
    "inputs_not_by_head": Layout(1, "qwen3_next"),
    "b_and_a_swapped": Layout(1, "qwen3_5_moe"),
    "gates_in_order": Layout(1, "qwen3_5_moe"),
    "no_boundaries": Layout(1, "qwen3_next"),
    "up_before_gate": Layout(1, "glm4_moe"),
    "unsummed_latents": Layout(2, "deepseek_v3", _TP_EP, {"targets": ["q_a_proj", "kv_a_proj_with_mqa"]}),
    "vocabulary_parts_swapped": Layout(2, "llama", {"tp": 2}, {"targets": ["embeddings", "head"]}),
}

MINDSPEED_LAYOUTS = {
    "mindspeed-tp2": Layout(2, "qwen2", {"tp": 2, "sequence_parallel": False}, layers="te"),
    "mindspeed-tp2-ep2": Layout(2, "qwen3_moe", {"tp": 2, "ep": 2}, layers="te"),
    "mindspeed-tp2-etp2": Layout(2, "qwen3_moe", {"tp": 2, "etp": 2}, OUTER, "te"),
}

# Every gradient reduction that the adapters add or ask for, each with a layout that needs it.
_TP = Layout(2, "qwen3", {"tp": 2, "sequence_parallel": False}, layers="te")
_SP = Layout(2, "qwen3", {"tp": 2}, layers="te")
_ETP = Layout(2, "qwen3_moe", {"tp": 2, "etp": 2}, layers="te")
_EP = Layout(2, "qwen3_moe", {"ep": 2}, OUTER, "te")
REMOVALS = {
    "without-activation_all_reduce": (("activation", "out", "replicated"), _TP),
    "without-activation_reduce_scatter": (("activation", "out", "sequence"), _SP),
    "without-a_over_tp": (("sum", "a", "sequence", "group"), _SP),
    "without-b_over_tp": (("sum", "b", "sequence", "group"), _SP),
    "without-a_over_etp": (("sum", "a", "deferred", "group"), _ETP),
    "without-b_over_etp": (("sum", "b", "deferred", "group"), _ETP),
    "without-a_over_ep": (("sum", "a", "deferred", "expert_group"), _EP),
    "without-b_over_ep": (("sum", "b", "deferred", "expert_group"), _EP),
    "without-expert_data_parallel_group": (("tag", "allreduce"), _EP),
    "without-one_replica_in_the_norm": (("tag", "shared"), _SP),
}
