"""Reads the adapter out of a checkpoint of a whole injected model, as `Trainer` saved one with lora_bridge 0.1.0.

Such a folder has each factor under its parameter's name, and no record of the scale.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.formats.files import CONFIG_FILE
from lora_bridge.formats.names import ProjectionIndex
from lora_bridge.spec import FactorPlan, Projection

# Experts hold an adapter for each projection, which is then named after `adapter`.
_FACTOR_KEY = re.compile(r"(?P<layer>.+)\.adapter(?P<stack>\.[\w.]+)?\.lora_(?P<factor>[ab])")


def stray_factors(source: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Returns the factors in `source` by key, if it is such a folder, and otherwise nothing. No base weight is read."""
    folder = Path(os.path.expanduser(source))
    if not os.path.isdir(folder) or (folder / CONFIG_FILE).exists():
        return {}
    tensors: dict[str, Tensor] = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key).float() for key in filter(_FACTOR_KEY.fullmatch, file.keys())}
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}") from None
    return tensors


def decode_stray_factors(
    tensors: dict[str, Tensor], projections: Sequence[Projection], scale_of: Callable[[Projection, int], float]
) -> AdapterWeights:
    """Returns the adapter that `tensors` hold. `scale_of` gives the scale for a projection and its rank."""
    index = ProjectionIndex(projections, projections[0].family)
    found: dict[Projection, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        match = _FACTOR_KEY.fullmatch(key.replace("_orig_mod.", ""))
        assert match is not None
        projection = index.projection(match["layer"] + (match["stack"] or ""))
        if projection is None:
            raise UserError(f"The adapter does not fit this model: no projection matches {key}. Check the base model.")
        found.setdefault(projection, {})[match["factor"]] = tensor
    weights = {}
    for projection in filter(found.__contains__, projections):
        factors = _checked(projection, found[projection])
        plan = replace(factors.plan, scale=scale_of(projection, factors.plan.rank))
        weights[projection.name] = replace(factors, plan=plan)
    return weights


def _checked(projection: Projection, pair: dict[str, Tensor]) -> Factors:
    """Returns one projection's factors at scale 1, with the rank and the sharing that their shapes show."""
    misfit = UserError(f"The saved factors of {projection.name} do not fit this model. Check the base model.")
    if len(pair) < 2:
        raise misfit
    a, b = pair["a"], pair["b"]
    experts = projection.num_experts
    leading_axes = [(1,), (experts,)] if experts else [()]
    if min(a.dim(), b.dim()) < 2 or a.shape[:-2] not in leading_axes or b.shape[:-2] not in leading_axes:
        raise misfit
    rank = a.shape[-2]
    if a.shape[-1] != projection.in_features or b.shape[-2:] != (projection.out_features, rank):
        raise misfit
    shared_a, shared_b = (experts > 1 and len(factor) == 1 for factor in (a, b))
    return Factors(projection, FactorPlan(rank, 1.0, shared_a=shared_a, shared_b=shared_b), a, b)
