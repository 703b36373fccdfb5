"""Readies one injected model for transformers' `Trainer` and TRL's trainers. It changes that model, and no class."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter, find_adapters
from lora_bridge.adapters.layout import FACTORS
from lora_bridge.adapters.transfer import collect_weights
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.wrappers import plain_modules, plain_name, plain_parameters


def ready_for_trainers(model: Any, save_pretrained: Callable[..., None]) -> None:
    """Gives the model `save_pretrained`, which takes it as the first argument, and what else trainers expect of it."""
    for adapter in find_adapters([model]):
        vars(adapter)["_apply"] = partial(_apply_without_narrowing, adapter)
    if not hasattr(model, "save_pretrained"):
        return
    model.save_pretrained = partial(save_pretrained, model)
    # Trainer warns of the weights that a checkpoint lacks, unless they are exactly these.
    tensors = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    model._keys_to_ignore_on_save = (model.state_dict().keys() & tensors.keys()) - trained_parameters(model).keys()
    if getattr(getattr(model, "hf_quantizer", None), "is_trainable", False):
        model._hf_peft_config_loaded = True  # Without it, Trainer refuses a quantised model as having no adapter.


def trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Returns the adapters' factors and the base's unfrozen parameters, by their plain names."""
    factors = _factor_names(model).values()
    parameters = plain_parameters(model)
    return {name: parameters[name] for name in factors} | unfrozen_parameters(model)


def unfrozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters outside the adapters that the user has made trainable again."""
    factors = _factor_names(model)
    parameters = plain_parameters(model).items()
    return {name: each for name, each in parameters if each.requires_grad and id(each) not in factors}


def gathered_values(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Takes the trained parameters from a `state_dict` that a trainer has gathered from FSDP or DeepSpeed."""
    values = {plain_name(name): value for name, value in state_dict.items()}
    names = trained_parameters(model).keys()
    if missing := names - values.keys():
        raise UserError(
            f"The state_dict to save lacks {min(missing)}. Under DeepSpeed's ZeRO-3, set "
            "stage3_gather_16bit_weights_on_model_save."
        )
    return {name: values[name] for name in names}


def weights_from(model: nn.Module, values: Mapping[str, Tensor]) -> AdapterWeights:
    """Returns the model's adapter with the factors in `values`, which has them by their plain names."""
    names = _factor_names(model)
    return collect_weights(find_adapters([model]), sharded=False, value_of=lambda each: values[names[id(each)]])


def frozen_copy(model: nn.Module) -> nn.Module:
    """Returns a copy of the model in which nothing trains, and which shares the tensors of the frozen base."""
    trained = set(map(id, trained_parameters(model).values()))
    shared = {id(each): each for each in chain(model.parameters(), model.buffers()) if id(each) not in trained}
    return copy.deepcopy(model, shared).requires_grad_(False).eval()


def _factor_names(model: nn.Module) -> dict[int, str]:
    """Returns the plain name of each adapter's factors, by the parameter's `id`."""
    adapters = {name: module for name, module in plain_modules(model).items() if isinstance(module, Adapter)}
    return {id(adapter.factor(f)): f"{name}.lora_{f}" for name, adapter in adapters.items() for f in FACTORS}


def _apply_without_narrowing(adapter: Adapter, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Does the adapter's part of `model.to`, but keeps fp32: in 16 bits, rounding would swallow small updates."""

    def moved(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        return tensor.to(result.device) if result.itemsize < min(tensor.itemsize, 4) else result

    return nn.Module._apply(adapter, moved, recurse)
