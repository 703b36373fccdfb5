"""Checks the recipe keys that save memory on the transformers engine, before any weights are downloaded."""

from transformers import PretrainedConfig

from lora_bridge.console import log
from lora_bridge.engines.huggingface.loading import build_skeleton
from lora_bridge.engines.huggingface.quantization import planned_stacks
from lora_bridge.models.huggingface.stacks import chunk_experts
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe.schema import Recipe


def memory_keys(recipe: Recipe) -> list[str]:
    """Returns the keys that the recipe sets and that only the transformers engine has."""
    values = {
        "model.quantize": recipe.model.quantize,
        "train.offload_activations": recipe.train.offload_activations,
        "train.expert_chunk_tokens": recipe.train.expert_chunk_tokens,
    }
    return [key for key, value in values.items() if value]


def check_memory_keys(recipe: Recipe, config: PretrainedConfig, rollouts: str | None) -> None:
    """Refuses a key that this model cannot honour. `rollouts` is where the task samples, if it does."""
    if not memory_keys(recipe):
        return
    # Trying them on a model without weights meets every refusal that the real model would.
    source = model_source(recipe.model)
    skeleton = build_skeleton(config, source)
    planned_stacks(skeleton, source)
    if recipe.train.expert_chunk_tokens:
        chunk_experts(skeleton, recipe.train.expert_chunk_tokens)
    if source.quantize and rollouts not in (None, "local"):
        log(
            f"warning: The trainer's experts are rounded to {source.quantize}, and the {rollouts} server's are not. "
            "That shows as logprob_gap. With rollout.backend=local, the same weights train and sample."
        )
