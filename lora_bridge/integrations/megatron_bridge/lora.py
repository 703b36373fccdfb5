"""The object that Megatron-Bridge, and every trainer built on it, takes as its PEFT method."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from megatron.bridge.peft.base import PEFT
from torch import nn

from lora_bridge.api import adapters_disabled, inject, load_adapter
from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.integrations.megatron_bridge.exports import install
from lora_bridge.integrations.megatron_bridge.stream import ExportTarget, StreamFormat, set_export_target
from lora_bridge.models.adapted import adapters_of, chunks_of
from lora_bridge.spec import LoraSpec
from lora_bridge.vendors import install_rocm_fallback

# Settings of Bridge's own LoRA, and ours that do the same.
_BRIDGE_EQUIVALENTS = {
    "share_expert_adapters": "experts=shared or experts=per_expert",
    "experts_shared_outer_loras": "experts=shared_outer",
    "normalize_moe_lora": "expert_rank=top_k",
}


@dataclass
class LoRA(PEFT):
    """Our adapters as a PEFT method, for use wherever Bridge's `LoRA` goes. docs/megatron-bridge.md lists the fields.

    The fields are read when it is applied to a model, since Bridge's recipes change them after making the object.
    Bridge writes this class's import path into each checkpoint's run_config.yaml, so the class cannot move.
    """

    target_modules: list[str] = field(default_factory=lambda: ["all-linear"])
    exclude_modules: list[str] = field(default_factory=list)
    dim: int = 32
    alpha: float = 32
    dropout: float = 0.0
    experts: str = "per_expert"
    expert_rank: int | str | None = None
    rslora: bool = False
    seed: int = 0
    backend: str = "auto"
    init_from: str | None = None
    export_format: str = "bridge"

    def __post_init__(self) -> None:
        self._spec()  # refuses bad values before a model is built

    def __call__(self, model: Any, training: bool = True) -> Any:
        """Adds the adapters. Every rank must call it before DDP wraps the model; base weights may load later."""
        spec = self._spec()
        chunks = chunks_of(model)
        if any(parameter.is_meta for chunk in chunks for parameter in chunk.parameters()):
            raise UserError("The model is on the meta device. Build it with init_model_with_meta_device=False.")
        install()
        install_rocm_fallback()
        inject(chunks, spec)
        if self.init_from:
            load_adapter(chunks, self.init_from)
        set_export_target(chunks, self._export_target())
        for chunk in chunks:
            _unfuse_clamped_activation(chunk)
            chunk.train(training)
            if not training:
                chunk.requires_grad_(False)
        return model

    def transform(self, module: nn.Module, name: str | None = None, prefix: str | None = None) -> nn.Module:
        raise UserError("This LoRA adapts a whole model at once, not module by module. Call it: lora(model).")

    def disable_adapter(self, model: Any) -> AbstractContextManager[None]:
        return adapters_disabled(model)

    def enable_adapter_layers(self, model: Any) -> None:
        for adapter in adapters_of(model):
            adapter.enabled = True

    def disable_adapter_layers(self, model: Any) -> None:
        for adapter in adapters_of(model):
            adapter.enabled = False

    def _export_target(self) -> ExportTarget:
        return ExportTarget(self.export_format, self.dim, self.alpha)

    def _spec(self) -> LoraSpec:
        if self.export_format not in (formats := get_args(StreamFormat)):
            raise UserError(f"export_format must be one of {', '.join(formats)}, not {self.export_format!r}.")
        shared = ("alpha", "dropout", "experts", "expert_rank", "rslora", "seed", "backend")
        values = {name: getattr(self, name) for name in shared}
        return LoraSpec(rank=self.dim, targets=self.target_modules, exclude=self.exclude_modules or (), **values)


@dataclass
class HostedLoRA(LoRA):
    """A `LoRA` whose export target is set by the host, verl or miles, which knows what server will load the adapter."""

    export_target: ExportTarget = field(default_factory=ExportTarget)

    def _export_target(self) -> ExportTarget:
        return self.export_target


def _unfuse_clamped_activation(chunk: nn.Module) -> None:
    """Turns off Megatron's fused bias and activation in a model that clamps its activation, as gpt-oss does.

    The fused kernel clamps before it adds the bias, but the model clamps after. Layers read the setting on each call.
    """
    for module in chunk.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "activation_func_clamp_value", None) is not None and config.add_bias_linear:
            config.bias_activation_fusion = False


def check_options(options: Mapping[str, Any], where: str, *, set_by_host: Mapping[str, str]) -> None:
    """Refuses a key that is no field of `LoRA`, or for which the host has a setting of its own."""
    known = {each.name for each in fields(LoRA) if each.init} - set_by_host.keys()
    for key in options.keys() - known:
        instead = {**_BRIDGE_EQUIVALENTS, **set_by_host}.get(key)
        advice = f" Use {instead}." if instead else did_you_mean(key, known)
        raise UserError(f"{where}.{key} is not a setting of lora_bridge.{advice}")
