"""Builds a megatron-core model from a transformers one without Megatron-Bridge, with any layer classes."""

import re
from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.activations import quick_gelu
from megatron.core.extensions.transformer_engine import TEDotProductAttention, TENorm
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from lora_bridge.cpu_runtime import CPU_PROVIDER_SETTINGS
from lora_bridge.engines.megatron.loading import engine_config, start_parallel_state
from lora_bridge.engines.megatron.settings import MegatronSettings, ModelShape


def build_chunks(reference, settings, megatron, layers):
    """`layers` is "te" (grouped experts), "te_sequential" or "local"."""
    start_parallel_state(megatron)
    config = _config(reference.config, reference.dtype, settings, megatron)
    config.moe_grouped_gemm = layers == "te"
    stage, last_stage = parallel_state.get_pipeline_model_parallel_rank(), megatron.pp - 1
    chunks = []
    for index in range(megatron.vpp):
        chunk = GPTModel(
            config,
            _layer_spec(config, layers),
            reference.config.vocab_size,
            max_sequence_length=64,
            pre_process=stage == 0 and index == 0,
            post_process=stage == last_stage and index == megatron.vpp - 1,
            share_embeddings_and_output_weights=reference.config.tie_word_embeddings,
            position_embedding_type="yarn" if reference.config.model_type == "gpt_oss" else "rope",
            rotary_base=reference.config.rope_parameters["rope_theta"],
            vp_stage=index if megatron.vpp > 1 else None,
        )
        chunks.append(chunk.to(torch.cuda.current_device() if torch.cuda.is_available() else "cpu"))
        copy_weights(reference, chunk)
    return chunks


def build_hybrid(reference, settings):
    """The same MoE model as a HybridModel, where attention and experts are layers of their own."""
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    hf = reference.config
    (gpt,) = build_chunks(reference, settings, MegatronSettings(), "te")
    model = HybridModel(
        replace(gpt.config, num_layers=2 * hf.num_hidden_layers),
        hybrid_stack_spec,
        hf.vocab_size,
        max_sequence_length=64,
        hybrid_layer_pattern="*E" * hf.num_hidden_layers,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
    )
    values = dict(gpt.named_parameters())
    for name, parameter in model.named_parameters():
        in_gpt = re.sub(r"layers\.(\d+)", lambda found: f"layers.{int(found[1]) // 2}", name)
        parameter.data = values[in_gpt.replace("final_norm", "final_layernorm")].data
    return [model]


def _config(hf, dtype, settings, megatron):
    experts = getattr(hf, "num_local_experts", None) or getattr(hf, "num_experts", None)
    fields = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": hf.head_dim,
        "ffn_hidden_size": hf.intermediate_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "add_qkv_bias": hf.model_type.startswith("qwen2"),
        "qk_layernorm": hf.model_type.startswith("qwen3"),
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "perform_initialization": False,
        "moe_token_dispatcher_type": "alltoall",
    }
    if experts:
        fields |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", hf.intermediate_size),
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_load_balancing_type": "none",
            "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
        }
    if hf.model_type == "qwen2_moe":
        fields |= {"moe_shared_expert_intermediate_size": hf.shared_expert_intermediate_size}
        fields |= {"moe_shared_expert_gate": True}
    if hf.model_type == "gpt_oss":
        fields |= {"add_bias_linear": True, "activation_func": quick_gelu, "glu_linear_offset": 1.0}
        fields |= {"activation_func_clamp_value": 7.0, "softmax_type": "learnable"}
        fields |= {"window_size": (hf.sliding_window - 1, 0), "window_attn_skip_freq": 2}
    fields |= (
        CPU_PROVIDER_SETTINGS
        | engine_config(dtype, settings, megatron, ModelShape.from_config(hf))
        | dict(megatron.provider)
    )
    config = TransformerConfig(**fields)
    if hf.model_type == "gpt_oss":
        rope = hf.rope_parameters
        config.yarn_rotary_scaling_factor = rope["factor"]
        config.yarn_original_max_position_embeddings = rope["original_max_position_embeddings"]
        config.yarn_beta_fast, config.yarn_beta_slow = rope["beta_fast"], rope["beta_slow"]
        config.yarn_correction_range_round_to_int = rope["truncate"]
        config.yarn_mscale = config.yarn_mscale_all_dim = None
    return config


def _layer_spec(config, layers):
    options = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    if layers != "local":
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(moe_grouped_gemm=layers == "te", **options)
    # Local linears around TE's attention and norms: the local ones take neither packed nor sequence-parallel input.
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    attention = spec.submodules.self_attention.submodules
    assert attention.linear_qkv is LocalSpecProvider().column_parallel_linear()
    attention.core_attention = TEDotProductAttention
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = TENorm
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = TENorm
    return spec


def _part(whole, dim, group):
    return whole.chunk(group.size(), dim)[group.rank()]


@torch.no_grad()
def copy_weights(reference, chunk):
    tp = parallel_state.get_tensor_model_parallel_group()
    values = {
        "embedding.word_embeddings.weight": _part(reference.model.embed_tokens.weight, 0, tp),
        "output_layer.weight": _part(reference.lm_head.weight, 0, tp),
        "decoder.final_layernorm.weight": reference.model.norm.weight,
    }
    for index, layer in enumerate(chunk.decoder.layers):
        theirs = _layer_values(reference.model.layers[layer.layer_number - 1], reference.config, tp)
        values |= {f"decoder.layers.{index}.{name}": value for name, value in theirs.items()}
    for name, parameter in chunk.named_parameters():
        parameter.copy_(values[name])


def _layer_values(layer, hf, tp):
    attention = layer.self_attn

    def fused_qkv(kind):
        parts = [getattr(getattr(attention, f"{name}_proj"), kind) for name in "qkv"]
        by_group = torch.cat([part.unflatten(0, (hf.num_key_value_heads, -1)) for part in parts], dim=1)
        return _part(by_group.flatten(0, 1), 0, tp)

    def mlp_values(prefix, mlp):
        fc1 = torch.cat([_part(mlp.gate_proj.weight, 0, tp), _part(mlp.up_proj.weight, 0, tp)])
        return {f"{prefix}.linear_fc1.weight": fc1, f"{prefix}.linear_fc2.weight": _part(mlp.down_proj.weight, 1, tp)}

    values = {
        "input_layernorm.weight": layer.input_layernorm.weight,
        "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
        "pre_mlp_layernorm.weight": layer.post_attention_layernorm.weight,
        "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
        "self_attention.linear_qkv.weight": fused_qkv("weight"),
        "self_attention.linear_proj.weight": _part(attention.o_proj.weight, 1, tp),
        "self_attention.linear_proj.bias": attention.o_proj.bias,
    }
    if attention.q_proj.bias is not None:
        values["self_attention.linear_qkv.bias"] = fused_qkv("bias")
    if hasattr(attention, "q_norm"):
        values |= {f"self_attention.{x}_layernorm.weight": getattr(attention, f"{x}_norm").weight for x in "qk"}
    if hasattr(attention, "sinks"):
        values["self_attention.core_attention.softmax_offset"] = _part(attention.sinks, 0, tp)
    if not hasattr(layer.mlp, "experts"):
        return values | mlp_values("mlp", layer.mlp)
    if hasattr(layer.mlp, "shared_expert"):
        values |= mlp_values("mlp.shared_experts", layer.mlp.shared_expert)
        values["mlp.shared_experts.gate_weight"] = layer.mlp.shared_expert_gate.weight
    router = getattr(layer.mlp, "router", None) or layer.mlp.gate
    values |= {f"mlp.router.{name}": value for name, value in router.named_parameters()}
    return values | _expert_values(layer.mlp.experts)


def _expert_values(experts):
    ep, etp = parallel_state.get_expert_model_parallel_group(), parallel_state.get_expert_tensor_parallel_group()

    def gate_then_up(fused):
        halves = (fused[:, ::2], fused[:, 1::2]) if experts.is_transposed else fused.chunk(2, dim=1)
        return torch.cat([_part(half, 1, etp) for half in halves], dim=1)

    gate_up, down = (w.mT if experts.is_transposed else w for w in (experts.gate_up_proj, experts.down_proj))
    stacks = {("linear_fc1", "weight"): gate_then_up(gate_up), ("linear_fc2", "weight"): _part(down, 2, etp)}
    if experts.has_bias:
        stacks[("linear_fc1", "bias")] = gate_then_up(experts.gate_up_proj_bias)
        stacks[("linear_fc2", "bias")] = experts.down_proj_bias
    values = {}
    for (leaf, kind), stack in stacks.items():
        values[f"mlp.experts.{leaf}.{kind}"] = local = _part(stack, 0, ep)
        for index, value in enumerate(local):
            values[f"mlp.experts.{leaf}.{kind}{index}"] = value
            values[f"mlp.experts.local_experts.{index}.{leaf}.{kind}"] = value
    return values
