"""Sampling under the Megatron engine, from a whole transformers copy of the model on every rank."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.distributed import World
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton, loaded_bytes
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.errors import UserError
from lora_bridge.models.sites import AdapterInit
from lora_bridge.sampling.protocol import Completion, Decoding, Request


class SamplingCopy:
    """Holds the copy, with the adapters that have been sampled from. It loads on first use; MXFP4 stays packed."""

    def __init__(
        self, source: ModelSource | None, settings: EngineSettings, device: torch.device, world: World
    ) -> None:
        self._source = source
        self._settings = replace(settings, recompute=False)
        self._device = device
        self._world = world
        self._engine: TransformersEngine | None = None
        self._versions: dict[str, int] = {}

    def unsupported_reason(self) -> str | None:
        """Returns a sentence on why the copy cannot be loaded, as when some rank's accelerator has no room for it."""
        if self._source is None:
            return "This Megatron model has no transformers checkpoint to sample from."
        if self._engine is not None or self._device.type == "cpu":
            return None
        needed = loaded_bytes(load_skeleton(self._source), self._source)
        free = min(self._world.gather(_free_bytes(self._device)))
        if needed < free:
            return None
        return (
            f"To sample in the same process, the Megatron engine needs a whole copy of the model on every GPU: "
            f"{needed / 1e9:.0f} GB, where {free / 1e9:.0f} GB are free."
        )

    def holds(self, adapter: str, version: int) -> bool:
        return self._versions.get(adapter) == version

    def update(self, adapter: str, version: int, weights: AdapterWeights) -> None:
        """Gives the copy's `adapter` these weights, and adds that adapter first if it is new."""
        engine = self._loaded()
        if adapter in engine.adapter_names:
            engine.load_weights(weights, adapter)
        else:
            engine.add_adapter(adapter, AdapterInit.from_weights(weights))
        self._versions[adapter] = version

    def sample(self, requests: Sequence[Request], decoding: Decoding, adapter: str | None) -> list[list[Completion]]:
        return self._loaded().sample(requests, decoding, adapter=adapter)

    def release(self) -> None:
        self._engine = None
        self._versions.clear()
        gc.collect()  # A wrapped model refers to itself, so it is not freed as soon as it is dropped.

    def _loaded(self) -> TransformersEngine:
        if self._engine is None:
            if reason := self.unsupported_reason():
                raise UserError(reason)
            assert self._source is not None
            model = self._world.on_each(partial(load_model, self._source, self._device))
            self._engine = TransformersEngine(model, self._settings, self._world)
        return self._engine


def _free_bytes(device: torch.device) -> int:
    torch.accelerator.empty_cache()
    return torch.get_device_module(device).mem_get_info(device)[0]
