"""Estimates the memory that one rank needs for a recipe's largest step, from the model's config alone."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from transformers import PretrainedConfig, PreTrainedModel

from lora_bridge.engines.huggingface.loading import build_skeleton, loaded_bytes
from lora_bridge.engines.huggingface.quantization import planned_stacks
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models.adapted import find_sites
from lora_bridge.planning.activations import Pass, megatron_activations, offloaded_bytes, transformers_activations
from lora_bridge.planning.known_models import model_config
from lora_bridge.planning.layer_sizes import LayerSizes, layer_sizes
from lora_bridge.planning.settings import model_source
from lora_bridge.recipe.schema import ModelSection, Recipe, TrainSection
from lora_bridge.recipe.workload import Workload
from lora_bridge.sampling.cache import PAGE_SIZE
from lora_bridge.sampling.prefill import PREFILL_TOKENS
from lora_bridge.spec import FactorPlan, Projection, plan_adapters

# An allowance for Python, torch and the GPU's libraries.
_PROCESS_BYTES = 4e9
_FP32 = 4


@dataclass(frozen=True)
class Estimate:
    """Bytes for the rank that needs the most. Only tensors count: the CUDA context and allocator slack come on top."""

    weights: int
    adapter: int
    activations: int
    cache: int
    host: int

    @property
    def total(self) -> int:
        """The peak on the GPU. The sampler gives its cache back before the training pass."""
        return self.weights + self.adapter + max(self.activations, self.cache)

    def __str__(self) -> str:
        cache = f", or {gigabytes(self.cache)} while sampling" if self.cache else ""
        return (
            f"{gigabytes(self.total)}: {gigabytes(self.weights)} for weights, {gigabytes(self.adapter)} for adapter "
            f"state, and {gigabytes(self.activations)} for activations{cache}"
        )


def gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB"


class Estimator:
    """Holds a model's shapes, which take a second to find, for estimates of any recipe on that model."""

    def __init__(self, recipe: Recipe, config: PretrainedConfig) -> None:
        self.config = config
        self._skeleton = build_skeleton(config, model_source(recipe.model))
        self._projections = find_sites(self._skeleton).projections
        self._saved_plans = self._initial_plans(recipe) if recipe.lora.init_from else None
        self._has_qk_norm = any(name.endswith("q_norm") for name, _ in self._skeleton.named_modules())
        # A search for overrides asks for the same sizes many times.
        self._loaded_bytes = cache(partial(loaded_bytes, self._skeleton))
        self._stacks = cache(partial(planned_stacks, self._skeleton))
        self._plans = cache(partial(plan_adapters, projections=self._projections))

    def estimate(
        self, recipe: Recipe, workload: Workload, megatron: MegatronSettings | None, world_size: int
    ) -> Estimate:
        """`megatron` is the parallel layout, or None on the transformers engine."""
        source = model_source(recipe.model)
        plans = self._saved_plans
        if plans is None:
            plans = self._plans(recipe.lora_spec())
        adapted = {projection: plans[projection.name] for projection in self._projections if projection.name in plans}
        whole_adapter = _FP32 * sum(plan.num_parameters(projection) for projection, plan in adapted.items())
        samples_here = workload.rollout_backend == "local"
        layout = megatron or MegatronSettings(distributed_optimizer=False)

        weights = _other_model_bytes(recipe.model, workload.other_model) if workload.other_model else 0.0
        adapter = sum(_adapter_bytes(*item, workload, layout, world_size) for item in adapted.items())
        if megatron is not None:
            weights += _sharded_parameters(self._skeleton, self._projections, megatron) * source.dtype.itemsize
            adapter += whole_adapter * samples_here
        if megatron is None or samples_here:  # The Megatron engine samples from a transformers copy.
            weights += self._loaded_bytes(source)

        text = self.config.get_text_config()
        stacks = self._stacks(source).values()
        step = Pass(
            layer_sizes(self.config, self._projections, plans),
            getattr(text, "hidden_size", 0),
            getattr(text, "vocab_size", 1),
            self._has_qk_norm,
            family_of(self.config).has_expert_bias,
            source.dtype.itemsize,
            *_micro_batch(recipe, workload, megatron, world_size),
            unpacked_bytes=max((math.prod(stack.shape) * source.dtype.itemsize for stack in stacks), default=0),
        )
        activations = 0.0
        if step.num_tokens and step.layers:
            train = recipe.train
            activations = (
                megatron_activations(step, train, megatron) if megatron else transformers_activations(step, train)
            )
        sampling = _sampling_bytes(step, recipe, workload, world_size) if samples_here and step.layers else 0

        # Saving holds the whole adapter, its two moments and any frozen copies, and PEFT's layout of it once more.
        saving = whole_adapter * (4 + workload.num_frozen_adapters)
        # Loading holds one stored tensor at a time, or one projection's experts twice while they are quantised.
        sizes = [p.in_features * p.out_features * max(1, 2 * p.num_experts * (not megatron)) for p in self._projections]
        loading = max(sizes, default=0) * source.dtype.itemsize
        host = _PROCESS_BYTES + max(loading, saving + offloaded_bytes(step, recipe.train))
        return Estimate(*map(round, (weights, adapter, activations, sampling, host)))

    def _initial_plans(self, recipe: Recipe) -> dict[str, FactorPlan]:
        """Returns the ranks of `lora.init_from`. If it is not here, as after a resume, the recipe's keys stand in."""
        assert recipe.lora.init_from is not None
        with suppress(UserError):
            if not os.path.isdir(recipe.lora.init_from):
                return plan_adapters(recipe.lora_spec(), self._projections)
            return {
                name: factors.plan for name, factors in read_adapter(recipe.lora.init_from, self._projections).items()
            }
        return {}


@cache
def _other_model_bytes(model: ModelSection, path: str) -> float:
    other = model.model_copy(update={"path": path, "revision": None, "quantize": None})
    try:
        return loaded_bytes(build_skeleton(model_config(other), model_source(other)), model_source(other))
    except UserError:  # It is an adapter, or the task will say what is wrong with it.
        return 0


def _sharded_parameters(skeleton: PreTrainedModel, projections: list[Projection], layout: MegatronSettings) -> float:
    """Returns the parameters on the first or last stage of the pipeline, which have a vocabulary's rows as well."""

    def count(*roles: str) -> int:
        return sum(p.in_features * p.out_features * max(1, p.num_experts) for p in projections if p.role in roles)

    vocabulary = count("embeddings")
    is_tied = skeleton.get_input_embeddings().weight is skeleton.get_output_embeddings().weight
    in_layers = count("attention", "mlp") / layout.tp + count("experts") / (layout.ep * layout.etp) + count("router")
    return in_layers / layout.pp + vocabulary / layout.tp * (1 if is_tied or layout.pp > 1 else 2)


def _adapter_bytes(
    projection: Projection, plan: FactorPlan, workload: Workload, layout: MegatronSettings, world_size: int
) -> float:
    """Counts fp32 factors, their gradients, and two moments that a distributed optimizer spreads over the replicas."""
    tensor_parts = layout.etp if projection.num_experts else layout.tp
    expert_parts = layout.ep if projection.num_experts else 1
    copies = max(1, projection.num_experts) / expert_parts
    a = projection.in_features * (1 if plan.shared_a else copies)
    b = projection.out_features * (1 if plan.shared_b else copies)
    # Tensor parallelism splits the factor on the wide side of a block, and repeats the other.
    leaves_block = projection.leaf in ("o_proj", "out_proj", "down_proj") or projection.role == "embeddings"
    values = plan.rank * (a / tensor_parts + b if leaves_block else a + b / tensor_parts) / layout.pp
    replicas = max(1, world_size // (tensor_parts * expert_parts * layout.pp)) if layout.distributed_optimizer else 1
    return values * _FP32 * (2 + 2 / replicas + workload.num_frozen_adapters)


def _micro_batch(
    recipe: Recipe, workload: Workload, megatron: MegatronSettings | None, world_size: int
) -> tuple[int, int, int]:
    """Returns the tokens of the largest micro-batch, how many are supervised, and a rank's number of micro-batches."""
    replicas = max(1, world_size // (megatron.tp * megatron.pp * megatron.cp)) if megatron else world_size
    group = workload.group_size
    of_this_rank = math.ceil(recipe.train.batch_size * group / replicas)
    size = min(recipe.train.micro_batch_size, of_this_rank)
    if workload.keeps_groups_whole:
        size = max(1, size // group) * group
    # The transformers engine computes a prompt once. A micro-batch can hold the end of one group and start the next.
    num_prompts = size if megatron else min(size, math.ceil(size / group) + 1)
    supervised = size * workload.answer_tokens
    return num_prompts * workload.prompt_tokens + supervised, supervised, math.ceil(of_this_rank / size)


def _sampling_bytes(step: Pass, recipe: Recipe, workload: Workload, world_size: int) -> float:
    """Counts a cache in which a full batch reaches its limit, and beside it one prefill or one step's logits."""
    num_groups = math.ceil(recipe.train.batch_size / world_size)
    num_slots = min(recipe.rollout.batch_size, num_groups * workload.group_size)
    num_prompts = min(num_groups, num_slots + 1)

    def of_layer(layer: LayerSizes) -> float:
        limit = math.inf if layer.window is None else layer.window + 2 * PAGE_SIZE
        tokens = num_prompts * min(workload.prompt_tokens, limit) + num_slots * min(workload.answer_tokens, limit)
        return tokens * layer.cached * step.value_bytes + num_slots * layer.state * _FP32

    prefill_tokens = max(workload.prompt_tokens, min(PREFILL_TOKENS, num_prompts * workload.prompt_tokens))
    one_layer = replace(step, layers=step.layers[-1:], num_tokens=max(1, prefill_tokens), num_supervised=0)
    prefill = transformers_activations(one_layer, TrainSection())
    logits = 4 * num_slots * step.vocabulary_size * _FP32
    return sum(map(of_layer, step.layers)) + max(prefill, logits)
