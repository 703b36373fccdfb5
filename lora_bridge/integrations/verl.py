"""`actor_rollout_ref.model.lora.type=lora_bridge` in verl. Until that is asked for, nothing heavy is imported."""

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
_WHERE = "actor_rollout_ref.model.lora"
# verl reads these itself. The `freeze_` keys say what a vision model keeps frozen, and here the whole base is.
_VERLS_KEYS = ("type", "merge", "adapter_path", "fully_sharded_loras")
_FIXED = {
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
    """Teaches verl the type `lora_bridge`, as soon as it loads the module that makes its PEFT object."""
    if _FACTORY_MODULE in sys.modules:
        _intercept_factory()
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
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
        _logger.warning("%s.type=lora_bridge will not work: %s", _WHERE, error)


def _get_peft_cls(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    block = dict(getattr(call["model_config"], "lora", None) or {})
    if block.get("type") != "lora_bridge":
        return original(**call)
    if call["provider"] is None:
        raise UserError(f"{_WHERE}.type=lora_bridge needs actor_rollout_ref.actor.megatron.vanilla_mbridge=False.")
    if not block.get("rank"):
        raise UserError(f"{_WHERE}.type=lora_bridge needs a rank, or verl trains every weight. Set {_WHERE}.rank.")

    from lora_bridge.integrations.megatron_bridge.lora import HostedLoRA, check_options
    from lora_bridge.integrations.megatron_bridge.stream import Receiver

    for key, allowed in _FIXED.items():
        if block.get(key, allowed[0]) not in allowed:
            raise UserError(f"{_WHERE}.{key}={block[key]} is not supported by lora_bridge. Set it to {allowed[-1]}.")
    options = {key: value for key, value in block.items() if key not in (*_VERLS_KEYS, *_FIXED, "rank")}
    check_options(options, _WHERE, set_by_host={"dim": "rank"})
    lora = HostedLoRA(dim=block["rank"], **options)
    if block.get("merge"):
        lora.receiver = Receiver(lora.export_format, lora.dim, lora.alpha)
    else:
        server = _server(options.get("export_format"))
        lora.receiver = Receiver(server, lora.dim, lora.alpha, served_config=server and call["model_config"].hf_config)
    intercept("verl.workers.engine.megatron.transformer_impl:load_mcore_dist_weights", ["parallel_model"], _load_base)
    print(f"lora_bridge: rank {lora.dim}, alpha {lora.alpha}, {lora.experts} experts, A starts as with kaiming.")
    return lora


def _server(chosen: str | None) -> str | None:
    """The engine that will load the adapter. None in a trainer without rollouts."""
    rollout = _rollout_config()
    backend = getattr(getattr(rollout, "checkpoint_engine", None), "backend", "naive")
    if backend != "naive":
        raise UserError(
            f"With rollout.checkpoint_engine.backend={backend}, verl sends only base weights, so rollouts would never "
            f"see the adapter. Set {_WHERE}.merge=True."
        )
    server = chosen or getattr(rollout, "name", None)
    if server not in (None, "vllm", "sglang"):
        raise UserError(f"lora_bridge sends adapters to vllm or sglang, not to {server}. Set {_WHERE}.merge=True.")
    return server


def _rollout_config() -> Any:
    """verl gives the training engine no rollout settings. The worker that is building the engine has them."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        rollout = getattr(getattr(frame.f_locals.get("self"), "config", None), "rollout", None)
        if getattr(rollout, "name", None):
            return rollout
    return None


def _load_base(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    from lora_bridge.models.megatron.checkpointing import base_only

    with base_only(call["parallel_model"]):
        return original(**call)
