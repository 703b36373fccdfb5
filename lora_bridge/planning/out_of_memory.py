"""Says which settings to change when memory runs out."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import Recipe

# The CPU allocator, NCCL and cuBLAS raise a plain RuntimeError.
_SYMPTOMS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_alloc_failed")


@contextmanager
def explain_out_of_memory(recipe: Recipe, rollout_backend: str | None, *, loading: bool) -> Iterator[None]:
    """Turns an out-of-memory error in the block into a UserError that lists the settings to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_named and not any(symptom in str(error).lower() for symptom in _SYMPTOMS):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the step's activations, and saving needs some room.
        remedies = (
            _smaller_model(recipe) if loading else _smaller_step(recipe, rollout_backend) + _smaller_model(recipe)
        )
        heading = f"Out of memory while {'loading the model' if loading else 'training'}. Try, in this order:"
        raise UserError("\n  ".join([heading, *remedies]) + f"\n{type(error).__name__}: {error}") from None


def _smaller_step(recipe: Recipe, rollout_backend: str | None) -> list[str]:
    train = recipe.train
    rollout = recipe.rollout
    samples_here = rollout_backend == "local"
    remedies = {
        f"lower train.micro_batch_size (now {train.micro_batch_size})": train.micro_batch_size > 1,
        f"lower rollout.batch_size (now {rollout.batch_size})": samples_here and rollout.batch_size > 1,
        "set train.recompute=true": train.recompute is not True,
        "on engine=transformers, set train.offload_activations=true": not train.offload_activations,
        "on engine=transformers, set train.expert_chunk_tokens=8192, if it has experts": not train.expert_chunk_tokens,
        f"lower data.max_length (now {recipe.data.max_length})": True,
        "lower rollout.max_new_tokens": rollout_backend is not None,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


def _smaller_model(recipe: Recipe) -> list[str]:
    remedies = {
        "set model.dtype=bfloat16": recipe.model.dtype == "float32",
        "set model.keep_packed=true, if the experts are quantised": not recipe.model.keep_packed,
        "on engine=transformers, set model.quantize=nf4, if it has bf16 experts": recipe.model.quantize != "nf4",
        "split the model over more devices: raise parallel.ep, parallel.tp or parallel.pp, on engine=megatron": True,
        f"lower lora.rank (now {recipe.lora.rank}) or lora.expert_rank, or set lora.experts=shared_outer": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
