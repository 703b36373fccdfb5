"""Searches for a few overrides with which a recipe fits a GPU, and prefers those that change the least."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from lora_bridge.recipe.schema import Recipe

Overrides = dict[str, Any]
# Returns the bytes that a recipe needs on a GPU, or infinity if it cannot run.
Need = Callable[[Recipe], float]

_SHORTEST = 256


def suggest(recipe: Recipe, world_size: int, capacity: float, need: Need) -> list[str]:
    """Returns `key=value` overrides that fit into `capacity`, or none if it finds none.

    It tries what leaves the result as it is before what changes it, and then drops every override that is not needed.
    """

    def needed(overrides: Overrides) -> float:
        return need(_with(recipe, overrides))

    steps: list[Overrides] = []
    chosen: Overrides = {}
    for alternatives in _remedies(recipe, world_size):
        if needed(chosen) <= capacity:
            break
        sizes = [needed(chosen | step) for step in alternatives]
        fitting = (step for step, size in zip(alternatives, sizes, strict=True) if size <= capacity)
        # A step that only ties is kept too: the cache and the activations may both have to shrink before the peak does.
        if sizes and min(sizes) <= needed(chosen):
            steps.append(next(fitting, alternatives[len(sizes) - 1 - sizes[::-1].index(min(sizes))]))
            chosen |= steps[-1]
    if needed(chosen) > capacity:
        return []
    for step in reversed(steps):
        without = {key: value for key, value in chosen.items() if key not in step}
        if needed(without) <= capacity:
            chosen = without
    return [f"{key}={str(value).lower()}" for key, value in chosen.items()]


def _remedies(recipe: Recipe, world_size: int) -> Iterator[list[Overrides]]:
    """Yields each kind of remedy as its alternatives, the mildest first."""
    train = recipe.train
    yield [{"train.recompute": True}] * (train.recompute is not True)
    yield _halved("train.micro_batch_size", train.micro_batch_size, 1)
    yield _halved("rollout.batch_size", recipe.rollout.batch_size, 8)
    yield [{"model.keep_packed": True}] * (not recipe.model.keep_packed)
    yield list(_layouts(recipe, world_size))
    yield [{"train.offload_activations": True}] * (not train.offload_activations)
    yield [{"train.expert_chunk_tokens": size} for size in (16384, 4096) if size < (train.expert_chunk_tokens or 2**60)]
    # The rest change what is learnt.
    yield [{"model.dtype": "bfloat16"}] * (recipe.model.dtype == "float32")
    yield [{"model.quantize": kind} for kind in ("fp8", "nf4") if recipe.model.quantize not in (kind, "nf4")]
    yield [{"lora.expert_rank": "top_k"}] * (recipe.lora.expert_rank is None)
    yield _halved("lora.rank", recipe.lora.rank, 4)
    yield _halved("data.max_length", recipe.data.max_length, _SHORTEST)
    yield _halved("rollout.max_new_tokens", recipe.rollout.max_new_tokens, _SHORTEST)


def _halved(key: str, value: int, least: int) -> list[Overrides]:
    return [{key: value >> shift} for shift in range(1, value.bit_length()) if value >> shift >= least]


def _layouts(recipe: Recipe, world_size: int) -> Iterator[Overrides]:
    """Yields the layouts that use all the GPUs, those with the least traffic between them first."""
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    within_a_node = [size for size in divisors if size <= 8]
    for pp, tp, ep in product([size for size in divisors if size <= 32], within_a_node, divisors):
        if world_size % (tp * pp) == 0 and world_size % (ep * pp) == 0 and pp * tp * ep > 1:
            sizes = {"ep": ep, "tp": tp, "pp": pp}
            changes = {f"parallel.{key}": size for key, size in sizes.items() if size != getattr(recipe.parallel, key)}
            yield changes | ({"engine": "megatron"} if recipe.engine == "transformers" else {})


def _with(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    for name, value in overrides.items():
        section, _, key = name.partition(".")
        changed = getattr(recipe, section).model_copy(update={key: value}) if key else value
        recipe = recipe.model_copy(update={section: changed})
    return recipe
