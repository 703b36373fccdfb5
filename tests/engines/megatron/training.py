"""Runs on every rank: trains a layout for three steps beside the one-process transformers engine."""

import tempfile
from contextlib import contextmanager

import torch
import torch.distributed as dist

from lora_bridge import LoraSpec, inject
from lora_bridge.adapters.layout import FACTORS
from lora_bridge.distributed import collective_device, gather_objects
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.megatron.engine import MegatronEngine
from lora_bridge.engines.megatron.loading import load_chunks
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import EngineSettings, ModelSource, Scoring
from lora_bridge.families import family_named
from lora_bridge.models.adapted import adapters_of
from tests.engines.megatron.by_hand import build_chunks
from tests.support.ranks import HAS_BRIDGE
from tests.tiny_models import ragged_samples, randomise_b, relative_error, sft_loss, tiny_model, worst_error


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield gather_objects(folder)[0]
        dist.barrier()


def reference_model(layout):
    model = tiny_model(layout.family, **{"num_hidden_layers": 4 if layout.parallel.get("pp") else 2, **layout.model})
    if family_named(layout.family).delta_net_inputs:
        # These norms add 1 to their weights. At a gain of 2, one rounding error moves stock gradients by 7e-5.
        for name, parameter in model.named_parameters():
            if "norm" in name and "linear_attn" not in name:
                parameter.data -= 1
    if layout.starve:
        for layer in model.model.layers:
            layer.mlp.router.bias.data[:2] += 50
    return model


def engine_settings(layout):
    # Adam divides by the gradient's size, so with its usual epsilon it turns rounding noise into whole steps.
    return EngineSettings(
        micro_batch_size=2, recompute=layout.recompute, eps=1e-5, weight_decay=0.1, max_grad_norm=0.1, b_lr_ratio=2
    )


def with_adapter(model, layout, **changes):
    randomise_b(inject(model, LoraSpec(**{"rank": 3, "alpha": 5, **layout.lora, **changes})))
    return model


def megatron_chunks(layout):
    settings, megatron = engine_settings(layout), MegatronSettings(**layout.parallel)
    if layout.layers == "bridge" and HAS_BRIDGE:
        with shared_folder() as folder:
            reference_model(layout).save_pretrained(folder)  # rank 0 writes
            dist.barrier()
            return load_chunks(ModelSource(folder, torch.float32), settings, megatron)
    return build_chunks(reference_model(layout), settings, megatron, layout.layers.replace("bridge", "te"))


def megatron_engine(layout, chunks=None):
    chunks = chunks or megatron_chunks(layout)
    return MegatronEngine(with_adapter(chunks, layout), engine_settings(layout), MegatronSettings(**layout.parallel))


def oracle_engine(layout):
    model = reference_model(layout).to(collective_device())
    return TransformersEngine(with_adapter(model, layout, backend="loop"), engine_settings(layout))


def train_step(engine, step):
    samples = ragged_samples(5, seed=step)
    scores = engine.forward_backward(samples, sft_loss(samples)).scores
    return -torch.cat([score.logprobs for score in scores]).mean(), torch.tensor(engine.optim_step(1e-2))


def compare_with_one_process(layout, chunks=None):
    chunks = chunks or megatron_chunks(layout)
    return compare_engines(megatron_engine(layout, chunks), oracle_engine(layout), chunks)


def compare_engines(ours, oracle, chunks):
    """Returns the worst relative errors over three steps and all factors, and the number of replicas that differ."""
    base = {name: value.clone() for name, value in _base_state(chunks)}
    errors = {"start": worst_error(ours.weights(), oracle.weights()), "loss": 0.0, "grad_norm": 0.0}
    for step in range(3):
        for name, *pair in zip(("loss", "grad_norm"), train_step(ours, step), train_step(oracle, step), strict=True):
            errors[name] = max(errors[name], relative_error(*pair))
    scoring = Scoring(temperature=0.7, entropy=True)
    scores = [engine.forward(ragged_samples(3), scoring) for engine in (ours, oracle)]
    for name in ("logprobs", "entropy"):
        errors[name] = relative_error(*(torch.cat([getattr(s, name) for s in each]) for each in scores))
    errors["adapter"] = worst_error(ours.weights(), oracle.weights())
    errors["gradients"] = worst_error(ours.optimizer_state().first_moments, oracle.optimizer_state().first_moments)
    changed = [name for name, value in _base_state(chunks) if not torch.equal(value, base[name])]
    return {"errors": errors, "unequal_replicas": unequal_replicas(chunks), "changed_base": changed}


def unequal_replicas(chunks):
    local = {
        adapter.layout.part_key(factor): adapter.factor(factor).detach().cpu().numpy().tobytes()
        for adapter in adapters_of(chunks)
        for factor in FACTORS
    }
    return sum(theirs.get(key, value) != value for theirs in gather_objects(local) for key, value in local.items())


def _base_state(chunks):
    for index, chunk in enumerate(chunks):
        for name, value in chunk.state_dict().items():
            if "adapter" not in name and "_extra_state" not in name:
                yield f"{index}.{name}", value
