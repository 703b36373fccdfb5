"""Runs on every rank: models that load through Megatron-Bridge, against both one-process references."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_dsa_module_spec_for_backend
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import build_module
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec, UserError, inject
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.cpu_runtime import delta_net
from lora_bridge.distributed import collective_device
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.engines.megatron.loading import load_chunks
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.families import family_named
from lora_bridge.models.adapted import adapters_of
from lora_bridge.models.megatron import naming, sites, vocabulary
from lora_bridge.rehearsal.oracle import Oracle
from lora_bridge.rehearsal.shadow import ShadowedEngine
from tests.engines.megatron import training
from tests.engines.megatron.layouts import Layout
from tests.tiny_models import MULTIMODAL_FAMILIES


@contextmanager
def saved_model(layout):
    with training.shared_folder() as folder:
        # Rank 0 writes. Qwen3.5 is published with its experts fused, as transformers holds them.
        model = training.reference_model(layout)
        model.save_pretrained(folder, save_original_format=layout.family not in MULTIMODAL_FAMILIES or layout.resaved)
        dist.barrier()
        if layout.resaved:
            language_model = AutoModelForCausalLM.from_pretrained(folder)
            folder += "/resaved"
            language_model.save_pretrained(folder)
            dist.barrier()
        yield ModelSource(folder, torch.float32)


def compare_with_both(layout):
    """Trains beside the one-process engine, and checks each step on stock transformers with the adapter merged in."""
    settings = training.engine_settings(layout)
    with saved_model(layout) as source:
        chunks = load_chunks(source, settings, MegatronSettings(**layout.parallel))
        engine = training.megatron_engine(layout, chunks)
        shadow = ShadowedEngine(engine, Oracle(source, engine.projections))
        model = training.with_adapter(load_model(source, collective_device()), layout, backend="loop")
        result = training.compare_engines(shadow, TransformersEngine(model, settings), chunks)
    result["errors"] |= {f"stock {name}": error for name, error in shadow.errors.items()}
    return result


def with_a_fault(fault, layout):
    """Compares a layout after breaking one thing that the comparison must notice."""
    qwen3_next = family_named("qwen3_next").delta_net_inputs
    patches = {
        "inputs_not_by_head": mock.patch.dict(vars(qwen3_next), by_key_head=False),
        "b_and_a_swapped": mock.patch.dict(
            family_named("qwen3_5").delta_net_inputs.projections, in_proj_b="a", in_proj_a="b"
        ),
        "gates_in_order": mock.patch.object(naming, "_qkv_rows", partial(_gates_in_order, naming._qkv_rows)),
        "no_boundaries": mock.patch.multiple(
            delta_net, _one_sequence_a_row=lambda x, _: x, _packed_again=lambda x, _: x
        ),
        "up_before_gate": mock.patch.object(naming, "mlp_layout", partial(_shared_up_before_gate, naming.mlp_layout)),
        "vocabulary_parts_swapped": mock.patch.object(vocabulary, "real_tokens", _other_ranks_tokens),
        "unsummed_latents": mock.patch.object(sites, "Sharding", _whole_layers_see_every_token),
    }
    with patches[fault]:
        return compare_with_both(layout)


def _gates_in_order(qkv_rows, config):
    """Takes `q_proj`'s rows as they come, as if it held no gates."""
    spans = list(qkv_rows(config))
    size = len(spans) // config.num_query_groups
    for start in range(0, len(spans), size):
        yield from sorted(spans[start : start + size], key=lambda span: span.start)


def _shared_up_before_gate(mlp_layout, prefix, *args, **kwargs):
    layout = mlp_layout(prefix, *args, **kwargs)
    return replace(layout, rows=layout.rows[::-1]) if "shared_expert" in prefix else layout


def _other_ranks_tokens(weight, rank, size):
    return range((1 - rank) * len(weight), (2 - rank) * len(weight))


def _whole_layers_see_every_token(split, exchange, *groups):
    return Sharding(split, "replicated" if split == "none" else exchange, *groups)


def absorbed_attention():
    """Returns the projections that real absorbed MLA never calls, and what `inject` says to each projection."""
    layout = Layout(1, "deepseek_v3")
    with saved_model(layout) as source:
        (chunk,) = load_chunks(source, training.engine_settings(layout), MegatronSettings())
    spec = get_dsa_module_spec_for_backend(chunk.config, TESpecProvider())
    spec.submodules.core_attention = IdentityOp
    attention = build_module(spec, config=chunk.config, layer_number=1, pg_collection=chunk.pg_collection)
    chunk.decoder.layers[0].self_attention = attention
    try:
        inject([chunk], LoraSpec(rank=2))
        refusal = None
    except UserError as error:
        refusal = str(error)
    inject([chunk], LoraSpec(rank=2, targets=["layers.0.self_attn.*"], exclude=["kv_b_proj", "o_proj"]))
    called = []
    for name, layer in attention.named_children():
        layer.register_forward_hook(lambda *_, name=name: called.append(name))
    outputs = attention.get_query_key_value_tensors(torch.randn(6, 1, chunk.config.hidden_size))
    sum(output.sum() for output in outputs[:2]).backward()
    trained = [
        adapter.layout.projections[0].leaf for adapter in adapters_of([chunk]) if adapter.lora_b.grad is not None
    ]
    return {"refusal": refusal, "called": called, "trained": sorted(trained)}


def refusal_of(provider):
    """Returns what loading Qwen3-Next with these provider settings raises."""
    layout = Layout(1, "qwen3_next")
    with saved_model(layout) as source, pytest.raises(UserError) as refusal:
        load_chunks(source, training.engine_settings(layout), MegatronSettings(provider=provider))
    return str(refusal.value)


def in_bfloat16(layout):
    """Returns three steps' losses in bf16 and in fp32, and what has become of the routers' bias."""
    settings, megatron = training.engine_settings(layout), MegatronSettings(**layout.parallel)
    losses, biases = [], []
    with saved_model(layout) as source:
        for dtype in (torch.bfloat16, torch.float32):
            chunks = load_chunks(replace(source, dtype=dtype), settings, megatron)
            engine = training.megatron_engine(layout, chunks)
            losses.append([float(training.train_step(engine, 0)[0]) for _ in range(3)])
            biases.append([x.tolist() for name, x in chunks[0].named_buffers() if name.endswith("expert_bias")])
    return {"losses": losses, "biases": biases}
