"""Small random models with awkward shapes: grouped queries, heads x head size != hidden, a short sliding window."""

import copy

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lora_bridge.adapters.transfer import assign_weights
from lora_bridge.data.sample import Sample
from lora_bridge.families import family_named
from lora_bridge.models.adapted import adapters_of, get_weights

VOCABULARY = 272
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# Each family here goes through all of tests/families. A line holds what its config needs beyond `_COMMON`.
FAMILIES = {
    # Square experts, where a transposed factor fits without complaint.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 5}
    | {"max_position_embeddings": 131072},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 4, "logits_scaling": 2.0}
    | {
        "attention_multiplier": 0.3,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.7,
        "tie_word_embeddings": True,
    },
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    | {"shared_expert_intermediate_size": 16},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 4},
    "qwen2": {},
    "qwen3": {},
    "llama": {"tie_word_embeddings": True},
}
# The families whose experts export to both servers.
MOE_FAMILIES = [
    name for name in FAMILIES if family_named(name).vllm.moe_blocks and family_named(name).sglang.moe_blocks
]
DENSE_FAMILIES = [name for name, values in FAMILIES.items() if not family_named(name).num_experts(values)]

_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "head_dim": 16,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}
_GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
_DEEPSEEK_EXPERTS = _GROUPED_EXPERTS | {"moe_intermediate_size": 20, "first_k_dense_replace": 1}
_LATENT_ATTENTION = {
    "num_key_value_heads": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
}
_GEMMA = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": True}
# Hybrids, latent attention and the like. They are apart from `FAMILIES` because most tests gain nothing from them.
SPECIAL_FAMILIES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT,
    "deepseek_v3": _LATENT_ATTENTION | _DEEPSEEK_EXPERTS,
    "glm4_moe": _DEEPSEEK_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT_ATTENTION | _DEEPSEEK_EXPERTS,
    # The indexer keeps fewer keys than the longer samples have, and enough heads that its scores do not tie at 0.
    "glm_moe_dsa": _LATENT_ATTENTION | _DEEPSEEK_EXPERTS | {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 32},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 20}
    | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 30.0},
    "nemotron_h": _GROUPED_EXPERTS
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8}
    | {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 16, "moe_latent_size": 12},
    # One layer with RoPE, chunks and a dense MLP; one with experts, and a temperature in place of RoPE.
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 40}
    | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 8, "floor_scale": 4},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
# Models with a vision tower, in the class that their checkpoints are published in.
MULTIMODAL_FAMILIES = {
    "qwen3_5": {"text_config": SPECIAL_FAMILIES["qwen3_5_text"], "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": SPECIAL_FAMILIES["qwen3_5_moe_text"], "vision_config": _QWEN_TOWER},
    "qwen3_vl_moe": {
        "text_config": _QWEN_EXPERTS | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "kimi_k25": {
        "text_config": SPECIAL_FAMILIES["deepseek_v3"] | {"model_type": "deepseek_v3"},
        "vision_config": _TOWER | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 16,
    },
    "gemma3": {"text_config": _GEMMA, "vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": SPECIAL_FAMILIES["gemma4_text"] | {"pad_token_id": 0},
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": _TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
    },
    "llama4": {
        "text_config": SPECIAL_FAMILIES["llama4_text"],
        "vision_config": _TOWER | _PATCHES | dict.fromkeys(("projector_input_dim", "projector_output_dim"), 16),
    },
    "mistral3": {
        "text_config": {"model_type": "mistral"},
        "vision_config": _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 8},
    },
}
EVERY_FAMILY = FAMILIES | SPECIAL_FAMILIES | MULTIMODAL_FAMILIES


def tiny_config(family, **changes):
    """`changes` go to the language model. A family that is in no table gets the common sizes and `changes` alone."""
    values = copy.deepcopy(EVERY_FAMILY.get(family, {}))
    if family not in MULTIMODAL_FAMILIES:
        return AutoConfig.for_model(family, **_COMMON | values | changes)
    text = values["text_config"] = _COMMON | values["text_config"] | changes
    return AutoConfig.for_model(family, **values, tie_word_embeddings=text["tie_word_embeddings"])


def auto_class(family):
    """The class of transformers that builds and loads the whole model, with its towers."""
    return AutoModelForImageTextToText if family in MULTIMODAL_FAMILIES else AutoModelForCausalLM


def tiny_model(family, **changes):
    """The same weights at every call. Biases, sinks and norms are random too, so that none can be dropped unseen."""
    config = tiny_config(family, **changes)
    model = auto_class(family).from_config(config, attn_implementation="eager", experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 1.0 if "sinks" in name or ("embed" in name and not config.tie_word_embeddings) else 0.15
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread + ("norm" in name))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1, generator=generator)
    return model.eval()


def randomise_b(model, seed=1):
    """Zero B hides every fault in A. The values depend on the names alone, so any layout gets the same."""
    weights = get_weights(model)
    generator = torch.Generator().manual_seed(seed)
    for name in sorted(weights):
        starts_at_zero = "a" if weights[name].projection.role == "embeddings" else "b"
        weights[name].factor(starts_at_zero).normal_(std=0.05, generator=generator)
    assign_weights(adapters_of(model), weights)
    return weights


def ragged_samples(count, seed=0):
    """Unequal lengths on both sides of the sliding window, with unsupervised stretches."""
    random = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        length = (4, 17, 6, 11, 5, 23)[index % 6]
        supervised = random.random(length) < 0.6
        supervised[0], supervised[-1 - index % 2] = False, True
        samples.append(Sample(random.integers(VOCABULARY, size=length), supervised))
    return samples


def plain_logprobs(model, sample):
    """The supervised tokens' log-probabilities from the model's own forward and full logits."""
    ids = torch.from_numpy(sample.token_ids).to(model.device)
    logprobs = model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(1).gather(1, ids[1:, None]).squeeze(1)
    return logprobs[torch.from_numpy(sample.supervised[1:])]


def sft_loss(samples):
    num_tokens = sum(sample.num_supervised for sample in samples)
    return lambda _, logprobs: -logprobs.sum() / num_tokens


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def worst_error(actual, expected):
    """The largest relative error over the factors of two adapters."""
    assert actual.keys() == expected.keys()
    return max(relative_error(actual[name].factor(f), expected[name].factor(f)) for name in expected for f in "ab")
