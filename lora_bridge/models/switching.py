"""Several named adapters on one base model, of which one at a time is in the model's layers.

A layer is wrapped once, by the first adapter that targets it. Switching then only replaces the layer's child module,
so it copies no tensor and leaves nothing to decide during a forward pass.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter, find_adapters
from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.errors import UserError
from lora_bridge.models.sites import AdapterInit, ModelSites, build_adapters


class NoAdapter(nn.Module):
    """Takes an adapter's place in a wrapped layer that the active adapter does not target."""

    enabled = False

    def forward(self, x: Tensor, output: Tensor, groups: object = None) -> Tensor:
        return output


@dataclass(frozen=True)
class _Slot:
    """The place where a wrapped layer keeps its adapter: the child `key` of `parent`."""

    parent: nn.Module
    key: str

    def fill(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self.parent.add_module(self.key, adapter)
        elif not isinstance(self.parent, nn.ModuleDict):
            self.parent.add_module(self.key, NoAdapter())
        elif self.key in self.parent:  # Experts keep their adapters by projection, and skip those that are absent.
            del self.parent[self.key]


class AdapterSwitch:
    """Puts one set of per-layer adapters at a time into a model. `active` is the set that is in it now."""

    def __init__(self, model: ModelSites) -> None:
        self._model = model
        self._slots = self._find_slots()
        self.active = find_adapters(model.modules)

    def build(self, init: AdapterInit) -> list[Adapter]:
        """Returns this rank's part of a new adapter, and leaves it active. An error leaves the model as it was."""
        if missing := init.plans.keys() - {projection.name for projection in self._model.projections}:
            raise UserError(f"This engine cannot adapt {min(missing)}. Add it to lora.exclude.")
        built = build_adapters(self._model, init)
        self.activate([])
        for module in self._model.modules:
            module.requires_grad_(False)
        for site, adapter in built:
            if site.layout not in self._slots:
                site.attach(adapter)
        self._slots |= self._find_slots()
        adapters = [adapter for _, adapter in built]
        self.activate(adapters)
        self._model.finish()
        return adapters

    def activate(self, adapters: list[Adapter]) -> None:
        """Makes the model compute with `adapters` and no others. With none, it computes what its base does."""
        if adapters is self.active:
            return
        by_layer = {adapter.layout.layer: adapter for adapter in adapters}
        for layer, slot in self._slots.items():
            slot.fill(by_layer.get(layer))
        self.active = adapters

    def _find_slots(self) -> dict[LayerLayout, _Slot]:
        return {
            child.layout.layer: _Slot(parent, key)
            for root in self._model.modules
            for parent in root.modules()
            for key, child in parent.named_children()
            if isinstance(child, Adapter)
        }
