"""Loads a checkpoint one parameter at a time, so that experts are packed, or stay packed, on their way to the device.

The host holds one projection of one layer's experts at a time, and the device never holds an unpacked stack.
Shapes: E experts; O output features; I input features.
"""

import math
import re

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_bridge.engines.huggingface.stored_names import StoredParameter, stored_parameters
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.base_checkpoint import BaseCheckpoint
from lora_bridge.models.huggingface.stacks import StackSlot, stack_slots
from lora_bridge.ops.frozen import PackedStack
from lora_bridge.quant.fp8 import Fp8Stack
from lora_bridge.quant.methods import METHODS
from lora_bridge.quant.mxfp4 import Mxfp4Stack


def stream_weights(
    model: PreTrainedModel, checkpoint: BaseCheckpoint, source: ModelSource, device: torch.device
) -> None:
    """Fills a model whose parameters are on the meta device, and leaves it on `device`."""
    loader = _Loader(model, checkpoint, source, device)
    try:
        for stored in stored_parameters(model, checkpoint.tensors):
            loader.load(stored)
    finally:
        checkpoint.close_files()
    loader.finish()


class _Loader:
    def __init__(
        self, model: PreTrainedModel, checkpoint: BaseCheckpoint, source: ModelSource, device: torch.device
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._source = source
        self._device = device
        self._slots = stack_slots(model)
        self._unloaded = dict(model.state_dict())
        self._values: dict[str, Tensor] = {}

    def load(self, stored: StoredParameter) -> None:
        slot = self._slots.get(stored.name)
        if slot is not None:
            self._check_size(stored, slot)
            if self._stays_packed(stored):
                self._keep_stack(stored.name, slot, self._read_packed(stored, slot))
                return
        dtype = self._dtype_of(stored.name)
        for name, value in stored.assemble(self._model, lambda key: self._checkpoint.read(key, dtype)).items():
            self._check_shape(name, value.shape, self._unloaded[name].shape)
            if self._source.quantize and (slot := self._slots.get(name)):
                quantize = METHODS[self._source.quantize].quantize
                self._keep_stack(name, slot, quantize(slot.oriented(value), dtype, self._device, slot.part_rows))
            else:
                self._keep(name, value)

    def finish(self) -> None:
        """Hands the weights to the model, and refuses a checkpoint that lacks some."""
        self._model.load_state_dict(self._values, strict=False, assign=True)
        # Told what is missing, transformers ties in either direction, and takes what it has tied out of the set.
        missing = set(self._unloaded)
        self._model.tie_weights(missing_keys=missing)
        if missing:
            raise UserError(f"{self._source.path} lacks {len(missing)} of the model's weights, such as {min(missing)}.")
        self._model.to(self._device)

    def _stays_packed(self, stored: StoredParameter) -> bool:
        is_packed = all(self._checkpoint.is_packed(key) for key in stored.patterns)
        return is_packed and self._source.keep_packed and stored.keeps_blocks_whole

    def _read_packed(self, stored: StoredParameter, slot: StackSlot) -> PackedStack:
        checkpoint = self._checkpoint
        first_key = next(iter(stored.patterns))
        if checkpoint.is_mxfp4:
            return Mxfp4Stack(checkpoint.read_codes(first_key), checkpoint.read_scales(first_key), self._source.dtype)
        if checkpoint.tensors[first_key].shape == self._unloaded[stored.name].shape:
            # transformers transposes some stacks unless they have the parameter's shape, which scales never have.
            stored = stored.without_optional_transposes()
        values_EOI, scales = (
            slot.oriented(stored.assemble(self._model, read)[stored.name])
            for read in (checkpoint.read_codes, checkpoint.read_scales)
        )
        return Fp8Stack.of(values_EOI, scales, self._source.dtype)

    def _keep_stack(self, name: str, slot: StackSlot, stack: PackedStack) -> None:
        self._check_shape(name, stack.shape, slot.shape)
        if self._source.keep_packed:
            slot.hold(stack.to(self._device))
            del self._unloaded[name]
        else:
            self._keep(name, slot.oriented(stack.unpack(slice(None), stack.dtype)).contiguous())

    def _keep(self, name: str, value: Tensor) -> None:
        self._values[name] = value.to(self._device, self._dtype_of(name))
        del self._unloaded[name]

    def _dtype_of(self, name: str) -> torch.dtype:
        """Returns the dtype that `from_pretrained` gives. It keeps some in fp32, such as DeepSeek's routing bias."""
        patterns = self._model._keep_in_fp32_modules_strict or ()
        is_kept_wide = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
        return torch.float32 if is_kept_wide else self._unloaded[name].dtype

    def _check_size(self, stored: StoredParameter, slot: StackSlot) -> None:
        """Refuses a stack with a missing expert, which the conversion would fail on with no word of the cause."""
        found = sum(math.prod(self._checkpoint.tensors[key].shape) for key in stored.patterns)
        if found < slot.shape.numel():
            raise UserError(
                f"{self._source.path} holds {found:,} of the {slot.shape.numel():,} values of {stored.name}. "
                "Is it a whole copy, with its own config?"
            )

    def _check_shape(self, name: str, found: torch.Size, expected: torch.Size) -> None:
        if found != expected:
            raise UserError(f"{name} in {self._source.path} is {list(found)}, but its config gives {list(expected)}.")
