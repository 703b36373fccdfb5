"""Adds `actor_rollout_ref.model.lora.type=lora_bridge` to verl. It imports nothing heavy until a run asks for it."""

import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from lora_bridge.errors import UserError
from lora_bridge.integrations.hooks import intercept

_FACTORY_MODULE = "verl.workers.config.megatron_peft"
_LORA_KEY = "actor_rollout_ref.model.lora"
_READ_BY_VERL = ("type", "merge", "adapter_path", "fully_sharded_loras")
# Settings that we cannot vary. The `freeze_` keys say what a vision model keeps frozen, and here the whole base is.
_ALLOWED_VALUES = {
    "a2a_experimental": (False,),
    "dropout_position": ("pre",),
    "dtype": (None,),
    "freeze_language_model": (True,),
    "freeze_vision_model": (True,),
    "freeze_vision_projection": (True,),
    "lora_A_init_method": ("xavier", "kaiming"),
    "lora_B_init_method": ("zero",),
}

_logger = logging.getLogger(__name__)


def install() -> None:
    """Hooks verl's `get_peft_cls`, now if its module is loaded, and otherwise as soon as verl imports it."""
    if _FACTORY_MODULE in sys.modules:
        _intercept_factory()
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    """Installs the hook right after verl imports `_FACTORY_MODULE`, which is too heavy for us to import early."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _FACTORY_MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _intercept_factory()

            spec.loader.exec_module = exec_module
        return spec


def _intercept_factory() -> None:
    try:
        intercept(f"{_FACTORY_MODULE}:get_peft_cls", ["model_config", "provider"], _get_peft_cls)
    except UserError as error:
        # Runs that do not use us must go on. One that does is stopped by Bridge, which does not know the type.
        _logger.warning("%s.type=lora_bridge will not work: %s", _LORA_KEY, error)


def _get_peft_cls(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Builds our LoRA from verl's `model.lora` settings if their type is ours, and otherwise calls verl's own."""
    block = dict(getattr(call["model_config"], "lora", None) or {})
    if block.get("type") != "lora_bridge":
        return original(**call)
    if call["provider"] is None:
        raise UserError(f"{_LORA_KEY}.type=lora_bridge needs actor_rollout_ref.actor.megatron.vanilla_mbridge=False.")
    if not block.get("rank"):
        raise UserError(
            f"{_LORA_KEY}.type=lora_bridge needs a rank, or verl trains every weight. Set {_LORA_KEY}.rank."
        )

    from lora_bridge.integrations.megatron_bridge.lora import HostedLoRA, check_options
    from lora_bridge.integrations.megatron_bridge.stream import ExportTarget

    for key, allowed in _ALLOWED_VALUES.items():
        if block.get(key, allowed[0]) not in allowed:
            raise UserError(f"{_LORA_KEY}.{key}={block[key]} is not supported by lora_bridge. Set it to {allowed[-1]}.")
    options = {key: value for key, value in block.items() if key not in (*_READ_BY_VERL, *_ALLOWED_VALUES, "rank")}
    check_options(options, _LORA_KEY, set_by_host={"dim": "rank"})
    lora = HostedLoRA(dim=block["rank"], **options)
    if block.get("merge"):
        lora.export_target = ExportTarget(lora.export_format, lora.dim, lora.alpha)
    else:
        server = _rollout_server(options.get("export_format"))
        lora.export_target = ExportTarget(
            server, lora.dim, lora.alpha, served_config=server and call["model_config"].hf_config
        )
    intercept("verl.workers.engine.megatron.transformer_impl:load_mcore_dist_weights", ["parallel_model"], _load_base)
    print(f"lora_bridge: rank {lora.dim}, alpha {lora.alpha}, {lora.experts} experts, A starts as with kaiming.")
    return lora


def _rollout_server(export_format: str | None) -> str | None:
    """Returns the name of the server that will load the adapter, and refuses settings under which it never would.

    The result is None in a trainer without rollouts, such as verl's SFT trainer.
    """
    rollout = _find_rollout_config()
    backend = getattr(getattr(rollout, "checkpoint_engine", None), "backend", None)
    if backend is None:
        _logger.warning(
            "lora_bridge cannot find rollout.checkpoint_engine.backend in the worker that builds this model. Without "
            "rollouts, as in SFT, that is expected. With rollouts, check that it is naive, since the others never send "
            "the adapter, and set +%s.export_format to vllm or sglang.",
            _LORA_KEY,
        )
    elif backend != "naive":
        raise UserError(
            f"With rollout.checkpoint_engine.backend={backend}, verl sends only base weights, so rollouts would never "
            f"see the adapter. Set {_LORA_KEY}.merge=True."
        )
    server = export_format or getattr(rollout, "name", None)
    if server not in (None, "vllm", "sglang"):
        raise UserError(f"lora_bridge sends adapters to vllm or sglang, not to {server}. Set {_LORA_KEY}.merge=True.")
    return server


def _find_rollout_config() -> Any:
    """Returns `config.rollout` of the worker that is building the model, by searching the call stack for it.

    verl 0.9.1 offers no other way. It passes neither `get_peft_cls` nor the training engine any rollout setting, and
    its plugins get no callback. A hook on `ActorRolloutRefWorker.init_model` would miss custom workers, and would come
    too late for `model.external_lib`, which verl imports from inside that method. This can go once the engine is told
    its rollout's name and checkpoint backend.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        rollout = getattr(getattr(frame.f_locals.get("self"), "config", None), "rollout", None)
        if getattr(rollout, "name", None):
            return rollout
    return None


def _load_base(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Loads a base model's checkpoint with the adapters hidden, since it has no tensors for them."""
    from lora_bridge.models.megatron.checkpointing import base_only

    with base_only(call["parallel_model"]):
        return original(**call)
