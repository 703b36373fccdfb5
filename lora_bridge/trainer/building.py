"""Builds a recipe's tokenizer, task and engine."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from lora_bridge.adapters.precision import matmul_dtype
from lora_bridge.console import log, show_adapters
from lora_bridge.data.template import Template
from lora_bridge.data.template_source import read_template_file
from lora_bridge.distributed import World, launch_rank
from lora_bridge.engines.base import Engine
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton
from lora_bridge.engines.processes import EngineName, process_device
from lora_bridge.engines.protocol import DEFAULT_ADAPTER
from lora_bridge.errors import UserError
from lora_bridge.formats.files import TEMPLATE_FILE, read_files, read_template
from lora_bridge.formats.reading import decode_adapter
from lora_bridge.models import adapted
from lora_bridge.models.sites import AdapterInit
from lora_bridge.ops.backends import choose_backend
from lora_bridge.planning.settings import engine_settings, megatron_settings, model_source
from lora_bridge.recipe.schema import Recipe
from lora_bridge.run_dir.metrics import append_samples
from lora_bridge.spec import Projection
from lora_bridge.tasks import task_of
from lora_bridge.tasks.protocol import Task, TaskContext


def load_tokenizer(recipe: Recipe) -> tuple[PreTrainedTokenizerBase, frozenset[int]]:
    """Returns the tokenizer, and every token at which the model's config or its chat template ends an answer."""
    model = recipe.model
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of model.path={model.path}: {error}") from None
    _warn_of_unused_template(recipe, tokenizer.chat_template)
    stop_token_ids = {tokenizer.eos_token_id, *Template(recipe.data, tokenizer).turn_end_ids()}
    with suppress(OSError):  # Many models have no generation config.
        more = GenerationConfig.from_pretrained(model.path, revision=model.revision).eos_token_id
        stop_token_ids.update(more if isinstance(more, list) else [more])
    return tokenizer, frozenset(stop_token_ids - {None})


def load_chat_template(recipe: Recipe) -> str | None:
    """Returns the text of `data.chat_template`, to be saved with the adapter. Call it once: the file may change."""
    return read_template_file(recipe.data.chat_template) if recipe.data.chat_template else None


def _warn_of_unused_template(recipe: Recipe, tokenizer_template: object) -> None:
    """Warns if `lora.init_from` was trained with a chat template that this run leaves unused."""
    if recipe.lora.init_from is None or recipe.data.chat_template:
        return
    folder = Path(recipe.lora.init_from)
    if read_template(folder) not in (None, tokenizer_template):
        override = shlex.quote(f"data.chat_template={folder / TEMPLATE_FILE}")
        log(f"warning: lora.init_from has its own chat template, and this run uses the model's. To keep it: {override}")


def build_task(recipe: Recipe) -> Task:
    """Returns the recipe's task, with its data read."""
    world = World.current()
    log_samples = partial(append_samples, world, Path(recipe.output_dir))
    context = TaskContext(model_source(recipe.model), *load_tokenizer(recipe), world, log_samples)
    return task_of(recipe).build(recipe, context)


def build_engine(recipe: Recipe, name: EngineName, resumed: Path | None = None) -> Engine:
    """Loads the recipe's model, and gives it the recipe's adapter as the default one.

    `resumed` is the folder of the checkpoint that the caller will restore, if any.
    """
    return engine_with(_plan_default_adapter(recipe, resumed), recipe, name)


def engine_with(init: AdapterInit, recipe: Recipe, name: EngineName) -> Engine:
    """Loads the recipe's model, and starts its default adapter from `init`."""
    engine = load_engine(recipe, name)
    engine.add_adapter(DEFAULT_ADAPTER, init)
    if any(projection.num_experts and projection.name in init.plans for projection in engine.projections):
        dtype = matmul_dtype(engine.device, model_source(recipe.model).dtype)
        log(f"Grouped GEMM for the experts' adapters: {choose_backend(init.backend, engine.device, dtype)}")
    return engine


def projections_of(recipe: Recipe) -> list[Projection]:
    """Returns the projections of the recipe's model, without reading its weights."""
    return adapted.find_sites(load_skeleton(model_source(recipe.model))).projections


def init_from_saved(source: str | PathLike[str], recipe: Recipe, projections: Sequence[Projection]) -> AdapterInit:
    """Starts an adapter from a saved one, with that one's targets and ranks and the recipe's dropout and backend."""
    stored = read_files(source)
    weights = decode_adapter(stored, projections)
    if stored.quantize != recipe.model.quantize:
        trained, now = (f"model.quantize={method or 'null'}" for method in (stored.quantize, recipe.model.quantize))
        log(f"warning: {source} was trained with {trained}. With {now} it meets other values of the experts.")
    return AdapterInit.from_weights(weights, recipe.lora.backend).with_dropout(recipe.lora.dropout)


def _plan_default_adapter(recipe: Recipe, resumed: Path | None) -> AdapterInit:
    """Plans on a model without weights, so that a bad target or adapter is refused before any download."""
    lora = recipe.lora
    projections = projections_of(recipe)
    if lora.init_from is None:
        init = AdapterInit.from_spec(recipe.lora_spec(), projections)
        if resumed and resumed.is_dir() and any(p.was_in_all_linear for p in projections):
            saved = init_from_saved(resumed, recipe, projections)
            init = saved if saved.plans.keys() > init.plans.keys() else init
    else:
        init = init_from_saved(lora.init_from, recipe, projections)
        log(f"Targets, ranks and scales are those of lora.init_from, {lora.init_from}.")
    show_adapters(projections, init.plans)
    return init


def load_engine(recipe: Recipe, name: EngineName) -> Engine:
    settings = engine_settings(recipe)
    source = model_source(recipe.model)
    if launch_rank() != 0 or not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    if name == "transformers":
        model = World.current().on_each(lambda: load_model(source, process_device()))
        return TransformersEngine(model, settings, World.current())

    from lora_bridge.engines.megatron.engine import MegatronEngine
    from lora_bridge.engines.megatron.loading import load_chunks

    megatron = megatron_settings(recipe)
    return MegatronEngine(load_chunks(source, settings, megatron), settings, megatron, source)
