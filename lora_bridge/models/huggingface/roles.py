"""Works out what each linear layer of a transformers model is for, which decides the targets that select it."""

import re
from typing import Any

from torch import nn

from lora_bridge.families import Family
from lora_bridge.spec import Role

_MODALITY = re.compile("vision|visual|image|video|audio|speech")
# The classes of the blocks that mix tokens. Some models call every block `mixer`, so its name may not tell.
_TOKEN_MIXER = re.compile("(Attention|DeltaNet|Mamba2?(Mixer|Layer))$")
# Mamba's fused training kernel takes these layers' weights, and never calls the layers.
_READ_BY_MAMBA_KERNEL = ("out_proj", "x_proj", "dt_proj")


class LayerRoles:
    """Tells the role of a layer from its name and from the modules around it. `modules` is all of them, by name."""

    def __init__(self, modules: dict[str, nn.Module], family: Family) -> None:
        self._modules = modules
        self._router_names = family.router_names
        self._towers = _tower_modules(modules)

    def role(self, name: str) -> Role:
        path = name.split(".")
        if name in self._towers:
            return "towers"
        if "experts" in path[:-1]:
            return "experts"
        # A router may be one layer, or a module that holds one, or a small MLP of its own.
        if any(part in self._router_names for part in path[-3:]):
            return "router"
        is_named_attention = any("attn" in part or "attention" in part for part in path[:-1])
        return "attention" if is_named_attention or _TOKEN_MIXER.search(self._parent_class(name)) else "mlp"

    def needs_naming(self, name: str) -> bool:
        """Says whether an adapter on this layer would do nothing in some or all training on text.

        Text never reaches a tower, no gradient passes a sparse attention's choice of keys, and Mamba's kernel skips it.
        """
        *parents, leaf = name.split(".")
        is_skipped = leaf in _READ_BY_MAMBA_KERNEL and "Mamba" in self._parent_class(name)
        return name in self._towers or "indexer" in parents or is_skipped

    def is_never_called(self, name: str) -> bool:
        """Says whether the model is known to multiply by this layer's weight itself, with or without a kernel."""
        return name.endswith(".dt_proj") and "Mamba" in self._parent_class(name)

    def _parent_class(self, name: str) -> str:
        return type(self._modules[name.rpartition(".")[0]]).__name__


def _tower_modules(modules: dict[str, nn.Module]) -> set[str]:
    """Returns the names of the modules that only images or sound pass through: encoders and their projectors."""
    model: Any = next((module for module in modules.values() if hasattr(module, "get_decoder")), None)
    if model is None or not any(map(_MODALITY.search, getattr(model.config, "sub_configs", ()))):
        return set()
    # A few models keep their towers inside the decoder.
    text = {module for name, module in model.get_decoder().named_modules() if not _MODALITY.search(name)}
    text |= {model.get_output_embeddings(), getattr(model, "score", None)}
    towers = set(model.modules()) - text
    return {name for name, module in modules.items() if module in towers}
