"""Runs on every rank: what is checked besides the layouts. Each check returns plain data for a test to judge."""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from peft import PeftModel

from lora_bridge import UserError, inject, load_adapter, save_adapter
from lora_bridge.adapters import adapter as adapter_module
from lora_bridge.adapters import sharding
from lora_bridge.cpu_runtime import cpu_runtime_enabled
from lora_bridge.distributed import gather_objects
from lora_bridge.engines.megatron.engine import MegatronEngine
from lora_bridge.engines.megatron.loading import load_chunks
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.models.adapted import adapters_of, get_weights
from lora_bridge.models.megatron import sites
from lora_bridge.spec import LoraSpec
from tests.engines.megatron import mindspeed, training
from tests.engines.megatron.by_hand import build_chunks, build_hybrid
from tests.engines.megatron.layouts import SHARED, Layout
from tests.tiny_models import plain_logprobs, ragged_samples, relative_error, worst_error


def with_one_reduction_removed(what, layout):
    kind, *which = what
    if kind == "activation":
        forward, _ = sharding._ACTIVATION_COLLECTIVES[tuple(which)]
        keep_own = lambda x, group: x if which[1] == "replicated" else x.chunk(group.size())[group.rank()]  # noqa: E731
        patch = mock.patch.dict(sharding._ACTIVATION_COLLECTIVES, {tuple(which): (forward, keep_own)})
    elif kind == "sum":
        patch = mock.patch.object(sharding.Sharding, "with_summed_gradient", _without_sum(*which))
    else:
        patch = mock.patch.object(sites, "_tag_for_megatron", partial(_without_tag, sites._tag_for_megatron, *which))
    with patch:
        return training.compare_with_one_process(layout)


def _without_sum(which_factor, exchange, group):
    original = sharding.Sharding.with_summed_gradient

    def with_summed_gradient(self, weight, factor, shared):
        is_hit = (factor, self.exchange) == (which_factor, exchange)
        return original(replace(self, **{group: None}) if is_hit else self, weight, factor, shared)

    return with_summed_gradient


def _without_tag(tag, name, adapter):
    tag(adapter)
    for parameter in adapter.parameters():
        setattr(parameter, name, name == "allreduce")  # what Megatron assumes of an untagged parameter


def on_mindspeed(layout):
    chunks = [mindspeed.swap_in(chunk) for chunk in training.megatron_chunks(layout)]
    return {**training.compare_with_one_process(layout, chunks), "repr": repr(chunks[0])}


def dropout():
    """Reports whether ranks with the same input drop the same entries, and recompute repeats the masks."""
    result = {}
    layouts = {
        "tp": Layout(2, "qwen3", {"tp": 2, "sequence_parallel": False}, {"dropout": 0.3}, "te"),
        "etp": Layout(2, "qwen3_moe", {"etp": 2}, {"dropout": 0.3}, "te"),
    }
    for name, layout in layouts.items():
        masks, finals = [], []

        def recording(x, probability, group, masks=masks, original=adapter_module.dropout):
            dropped = original(x, probability, group)
            masks.append((group is not None, (dropped == 0).flatten().tolist()))
            return dropped

        for recompute in (False, True):
            variant = replace(layout, recompute=recompute)
            chunks = training.megatron_chunks(variant)
            engine = training.megatron_engine(variant, chunks)
            torch.manual_seed(dist.get_rank())  # the ranks' own streams differ
            with mock.patch.object(adapter_module, "dropout", recording):
                for step in range(3):
                    training.train_step(engine, step)
            finals.append(engine.weights())
        mine, theirs = gather_objects(masks)
        shared = [a == b for (is_shared, a), (_, b) in zip(mine, theirs, strict=True) if is_shared]
        result[name] = {
            "shared_masks_agree": bool(shared) and all(shared),
            "own_masks_differ": any(
                a != b for (is_shared, a), (_, b) in zip(mine, theirs, strict=True) if not is_shared
            ),
            "dropped": sum(sum(mask) for _, mask in masks) / sum(len(mask) for _, mask in masks),
            "recompute_error": worst_error(*finals),
            "unequal_replicas": training.unequal_replicas(chunks),
        }
    return result


def save_and_load():
    """Saves at one layout, and returns the errors of loading at others and in PEFT."""
    source = Layout(
        2, "gpt_oss", {"tp": 2, "ep": 2}, {"experts": "shared_outer", "targets": ["all-linear", "router"]}, "te"
    )
    source = replace(source, model={"num_hidden_layers": 4})
    chunks = training.megatron_chunks(source)
    engine, samples = training.megatron_engine(source, chunks), ragged_samples(3)
    training.train_step(engine, 0)
    expected = torch.cat([score.logprobs for score in engine.forward(samples)])
    weights, errors = engine.weights(), {}
    with training.shared_folder() as folder:
        save_adapter(engine._optimizer("default").ddp_chunks, folder)
        peft_model = PeftModel.from_pretrained(training.reference_model(source), folder)
        errors["peft"] = relative_error(torch.cat([plain_logprobs(peft_model, s).detach() for s in samples]), expected)
        for parallel in ({"pp": 2, "vpp": 2}, {"cp": 2} if cpu_runtime_enabled() else {"ep": 2}):
            target = replace(source, parallel=parallel)
            chunks, settings = training.megatron_chunks(target), training.engine_settings(target)
            loaded = MegatronEngine(load_adapter(chunks, folder), settings, MegatronSettings(**parallel))
            logprobs = torch.cat([score.logprobs for score in loaded.forward(samples)])
            errors[str(parallel)] = max(
                relative_error(logprobs, expected), 1e6 * worst_error(loaded.weights(), weights)
            )
    return errors


def collectives_of_a_gather():
    counts = {}
    for experts in (4, 32):
        layout = Layout(2, "qwen3_moe", {"tp": 2, "ep": 2}, layers="te", model={"num_experts": experts})
        chunks = inject(training.megatron_chunks(layout), LoraSpec(rank=2))
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            weights = get_weights(chunks)
        counts[experts] = (broadcast.call_count, len(weights["model.layers.1.mlp.experts.down_proj"].a))
    return counts


def bfloat16():
    layout = Layout(2, "gpt_oss", {"tp": 2, "ep": 2}, SHARED, "te")
    settings, megatron = training.engine_settings(layout), MegatronSettings(**layout.parallel)
    chunks = build_chunks(training.reference_model(layout).bfloat16(), settings, megatron, "te")
    engine, oracle = training.megatron_engine(layout, chunks), training.oracle_engine(layout)
    losses = [[float(training.train_step(each, 0)[0]) for _ in range(3)] for each in (engine, oracle)]
    dtypes = {str(parameter.dtype) for adapter in adapters_of(chunks) for parameter in adapter.parameters()}
    return {"losses": losses, "dtypes": sorted(dtypes), "unequal_replicas": training.unequal_replicas(chunks)}


def bypassing_settings():
    chunks, refusals = training.megatron_chunks(Layout(1, "qwen3_moe", layers="te")), {}
    settings = {"cuda_graph_impl": "local", "moe_megakernel_backend": "mok", "use_grouped_gemm_for_shared_expert": True}
    for setting, value in settings.items():
        with mock.patch.object(chunks[0].decoder.layers[0].config, setting, value, create=True):
            try:
                inject(chunks, LoraSpec())
            except UserError as error:
                refusals[setting] = str(error)
    return refusals


def with_the_activation_of_gpt_oss():
    """MiniMax-M3 has this activation too, but does not interleave gate and up."""
    chunks = training.megatron_chunks(Layout(1, "qwen3_moe", layers="te"))
    before = [site.layout for site in sites.find_sites(chunks).sites]
    chunks[0].decoder.layers[0].config.glu_linear_offset = 1.0
    return {"same_layouts": [site.layout for site in sites.find_sites(chunks).sites] == before}


def hybrid_model():
    layout = Layout(1, "qwen3_moe")
    settings = training.engine_settings(layout)
    return training.compare_with_one_process(layout, build_hybrid(training.reference_model(layout), settings))


def provider_settings():
    """Returns what `megatron.provider` sets on the built model, or the error that it gives."""
    layout, result = Layout(1, "qwen3_moe"), {}
    requests = {
        "none": {},
        "set": {"moe_router_dtype": "fp64", "attention_backend": "auto", "moe_aux_loss_coeff": 0.5},
        "unknown": {"moe_router_dtyp": "fp32"},
        "ours": {"tensor_model_parallel_size": 2},
        "impossible": {"moe_token_dispatcher_type": "allgather"},
    }
    with training.shared_folder() as folder:
        training.reference_model(layout).save_pretrained(folder)
        for name, provider in requests.items():
            source, megatron = ModelSource(folder, torch.float32), MegatronSettings(provider=provider)
            try:
                config = load_chunks(source, training.engine_settings(layout), megatron)[0].decoder.layers[0].config
                result[name] = [config.moe_router_dtype, config.attention_backend.name, config.moe_aux_loss_coeff]
            except UserError as error:
                result[name] = str(error)
    return result
