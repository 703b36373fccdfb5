"""Turning a recipe into a task and an engine."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.adapters.weights import initial_factors
from lora_bridge.console import is_first_rank, log, show_adapters
from lora_bridge.data.template import Template
from lora_bridge.engines.huggingface.engine import TransformersEngine, process_state
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton
from lora_bridge.engines.protocol import Engine, EngineSettings, Injector
from lora_bridge.errors import UserError
from lora_bridge.formats.reading import read_adapter
from lora_bridge.models import adapted
from lora_bridge.models.sites import attach_adapters
from lora_bridge.ops.backends import choose_backend
from lora_bridge.planning.capacity import model_source
from lora_bridge.planning.engine_choice import EngineName, megatron_settings
from lora_bridge.recipe.schema import ModelSection, Recipe
from lora_bridge.spec import FactorPlan, Projection, plan_adapters
from lora_bridge.tasks.grpo.task import GrpoTask
from lora_bridge.tasks.protocol import Task
from lora_bridge.tasks.sft import SftTask


def load_tokenizer(model: ModelSection) -> tuple[Any, set[int]]:
    """The tokenizer, and all of the model's stop tokens."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of model.path={model.path}: {error}") from None
    stop_token_ids = {tokenizer.eos_token_id}
    with suppress(OSError):  # many models have no generation config
        more = GenerationConfig.from_pretrained(model.path, revision=model.revision).eos_token_id
        stop_token_ids.update(more if isinstance(more, list) else [more])
    return tokenizer, stop_token_ids - {None}


def build_task(recipe: Recipe) -> Task:
    task = GrpoTask if recipe.task == "grpo" else SftTask
    tokenizer, stop_token_ids = load_tokenizer(recipe.model)
    stop_token_ids |= Template(recipe.data, tokenizer).turn_end_ids()
    return task(recipe, model_source(recipe.model), tokenizer, stop_token_ids)


def plan_recipe(recipe: Recipe, projections: list[Projection]) -> tuple[dict[str, FactorPlan], Any]:
    """The plans, and a function from a projection to its initial factors."""
    if recipe.lora.init_from is None:
        plans = plan_adapters(recipe.lora_spec(), projections)
        return plans, lambda projection: initial_factors(projection, plans[projection.name], recipe.train.seed)
    weights = read_adapter(recipe.lora.init_from, projections)
    plans = {name: replace(factors.plan, dropout=recipe.lora.dropout) for name, factors in weights.items()}
    return plans, lambda projection: weights[projection.name]


def engine_settings(recipe: Recipe) -> EngineSettings:
    train = recipe.train
    return EngineSettings(
        micro_batch_size=train.micro_batch_size,
        recompute=train.recompute,
        betas=train.betas,
        eps=train.eps,
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
        b_lr_ratio=recipe.lora.b_lr_ratio,
    )


def recipe_injector(recipe: Recipe, *, show: bool) -> Injector:
    """Plans on a model without weights, so that a bad target or adapter is refused before any download."""
    projections = adapted.find_sites(load_skeleton(model_source(recipe.model))).projections
    plans, factors_of = plan_recipe(recipe, projections)
    if show:
        if recipe.lora.init_from:
            log(f"Targets, ranks and scales are those of lora.init_from, {recipe.lora.init_from}.")
        show_adapters(projections, plans)

    def inject(chunks: list[nn.Module]) -> None:
        sites = adapted.find_sites(chunks)
        if missing := plans.keys() - {projection.name for projection in sites.projections}:
            raise UserError(f"This engine cannot adapt {min(missing)}. Add it to lora.exclude.")
        attach_adapters(sites, plans, factors_of, recipe.lora.backend)
        experts = next((site for site in sites.sites if site.layout.experts), None)
        if show and experts and any(projection.num_experts and projection.name in plans for projection in projections):
            dtype = matmul_dtype(experts.device, experts.dtype)
            log(f"Expert product: {choose_backend(recipe.lora.backend, experts.device, dtype)}")

    return inject


def build_engine(recipe: Recipe, name: EngineName) -> Engine:
    settings, source, inject = engine_settings(recipe), model_source(recipe.model), recipe_injector(recipe, show=True)
    if not (is_first_rank() and sys.stderr.isatty()):
        transformers_logging.disable_progress_bar()
    if name == "transformers":
        return TransformersEngine(load_model(source, process_state().device), inject, settings)

    from lora_bridge.engines.megatron.engine import MegatronEngine
    from lora_bridge.engines.megatron.loading import load_chunks

    megatron = megatron_settings(recipe)
    return MegatronEngine(load_chunks(source, settings, megatron), inject, settings, megatron)
