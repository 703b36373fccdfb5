"""Translates a recipe's sections into the settings that engines take, which know nothing of recipes."""

import torch

from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.recipe.schema import ModelSection, Recipe


def model_source(model: ModelSection) -> ModelSource:
    dtype = getattr(torch, model.dtype)
    return ModelSource(model.path, dtype, model.revision, model.trust_remote_code, model.keep_packed, model.quantize)


def engine_settings(recipe: Recipe) -> EngineSettings:
    train = recipe.train
    return EngineSettings(
        micro_batch_size=train.micro_batch_size,
        recompute=train.recompute,
        offload_activations=train.offload_activations,
        expert_chunk_tokens=train.expert_chunk_tokens,
        betas=train.betas,
        eps=train.eps,
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
        b_lr_ratio=recipe.lora.b_lr_ratio,
        sampling_batch_size=recipe.rollout.batch_size,
        cuda_graphs=recipe.rollout.cuda_graphs,
    )


def megatron_settings(recipe: Recipe) -> MegatronSettings:
    return MegatronSettings(**recipe.parallel.model_dump(), **recipe.megatron.model_dump())
