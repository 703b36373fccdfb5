"""Hooks Bridge's exports so that they include our adapters. For any other model, each calls Bridge's own code."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.bridge.models.conversion import model_bridge
from megatron.bridge.utils import instantiate_utils
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.api import save_adapter
from lora_bridge.distributed import collective_device
from lora_bridge.errors import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.merger import Merger
from lora_bridge.formats.names import with_language_prefix
from lora_bridge.integrations.hooks import intercept
from lora_bridge.integrations.megatron_bridge.optimizer import leave_out_stub_optimizers
from lora_bridge.integrations.megatron_bridge.stream import adapter_tensors, export_target_of, megatron_name
from lora_bridge.models.adapted import chunks_of, get_weights
from lora_bridge.models.megatron.checkpointing import is_adapted, unwrapped
from lora_bridge.models.megatron.wrapping import finish_parameter_gather
from lora_bridge.spec import layer_pattern

_AUTO_BRIDGE = "megatron.bridge.models.conversion.auto_bridge:AutoBridge"
_MODEL_BRIDGE = "megatron.bridge.models.conversion.model_bridge:MegatronModelBridge"
_UNQUANTISED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def install() -> None:
    """Hooks Bridge's exports and checkpoints. Applying a `LoRA` calls it; after a plain `inject`, call it once.

    The export hooks act only on models with our adapters. The optimizer hook acts on the whole process.
    """
    leave_out_stub_optimizers()
    intercept(f"{_AUTO_BRIDGE}.export_adapter_weights", ["model", "cpu"], _export_adapter_weights)
    intercept(f"{_AUTO_BRIDGE}.export_hf_weights", ["model", "conversion_tasks"], _export_hf_weights)
    intercept(f"{_AUTO_BRIDGE}.save_hf_adapter", ["model", "path", "base_model_name_or_path"], _save_hf_adapter)
    # `export_hf_weights`, `save_hf_weights` and `save_hf_pretrained` all draw on this stream.
    streamed = ["megatron_model", "hf_pretrained", "merge_adapter_weights"]
    intercept(f"{_MODEL_BRIDGE}.stream_weights_megatron_to_hf", streamed, _stream_weights)
    # A checkpoint's run_config.yaml names our class, and Bridge makes only the classes that it was told to trust.
    if allow := getattr(instantiate_utils, "register_allowed_target_prefix", None):
        allow("lora_bridge.integrations.megatron_bridge.")


def _export_adapter_weights(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Returns the adapter's tensors in the export target's format, in the kind of tuple that the host unpacks."""
    if not is_adapted(chunks := chunks_of(call["model"])):
        return original(**call)
    _refuse_options(call)
    target = export_target_of(chunks)
    pretrained = call["self"].hf_pretrained
    if target.format is None:
        raise UserError("The rollout engine is not known, and each reads its own layout. Set lora.export_format.")
    # Read now: the host may offload or swap the parameters before it draws the tensors.
    weights = _current_weights(chunks)
    _check_names(weights, pretrained)
    if name := _vocabulary_layer(weights):
        raise UserError(
            f"Cannot stream the adapter of {name}: no reader of this stream is known to apply it. Send merged "
            "weights or use save_hf_adapter, or drop the targets 'embeddings' and 'head'."
        )
    family = family_of(_config(pretrained))
    device = "cpu" if call["cpu"] else collective_device()
    dtype = unwrapped(chunks[0]).config.params_dtype

    def item(key: str, tensor: Tensor) -> tuple:
        if call.get("with_megatron_names"):
            return model_bridge.HFSourcedWeightTuple(key, tensor, (megatron_name(key, family),))
        if len(model_bridge.HFWeightTuple._fields) == 3:  # miles' fork
            return model_bridge.HFWeightTuple(key, tensor, megatron_name(key, family))
        if target.wants_triples:
            return key, tensor, megatron_name(key, family)
        return model_bridge.HFWeightTuple(key, tensor)

    tensors = adapter_tensors(weights, target, _config(pretrained))
    if target.format == "bridge":  # Its keys are the checkpoint's. A server's format has the server's own prefix.
        prefix = _language_prefix(pretrained)
        tensors = ((with_language_prefix(key, prefix), tensor) for key, tensor in tensors)
    return (item(key, tensor.to(device, dtype)) for key, tensor in tensors)


def _export_hf_weights(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Adds Megatron's parameter name to each exported pair, when miles runs on upstream Bridge.

    miles expects the triples that its own fork yields. The name is read from Bridge's current conversion task.
    """
    is_unnamed = len(model_bridge.HFWeightTuple._fields) == 2 and not call.get("with_megatron_names")
    if not (is_unnamed and export_target_of(chunks_of(call["model"])).wants_triples):
        return original(**call)
    tasks = _TrackedTasks(call["conversion_tasks"] or call["self"].get_conversion_tasks(call["model"]))
    return ((key, tensor, tasks.current.param_name) for key, tensor in original(**call | {"conversion_tasks": tasks}))


class _TrackedTasks:
    """Bridge's list of conversion tasks, which remembers the task that iteration has reached."""

    def __init__(self, tasks: Any) -> None:
        self.tasks = tasks
        self.current: Any = None

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[Any]:
        for task in self.tasks:
            self.current = task
            yield task


def _stream_weights(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """Returns Bridge's stream of base weights, with the adapter merged into each if the caller asks for that."""
    if not (call["merge_adapter_weights"] and is_adapted(chunks := chunks_of(call["megatron_model"]))):
        return original(**call)
    weights = _current_weights(chunks)
    _check_names(weights, call["hf_pretrained"])
    if _is_tied(call["hf_pretrained"]) and (name := _vocabulary_layer(weights)):
        raise UserError(
            f"Cannot merge the adapter of {name}: this model's embeddings and head share one weight, and each needs "
            "its own update. Use save_hf_adapter, and then `lora-bridge merge`, which unties them."
        )
    merger = Merger(weights, family_of(_config(call["hf_pretrained"])))
    base: Iterator[Any] = original(**call | {"merge_adapter_weights": False})
    return (item._replace(weight=_merged(merger, item.param_name, item.weight)) for item in base)


def _merged(merger: Merger, key: str, tensor: Tensor) -> Tensor:
    """Returns `tensor` with its update added. It may be the base weight itself, so the update goes into a copy."""
    if merger.locate(key) is None:
        return tensor
    if tensor.dtype not in _UNQUANTISED:
        raise UserError(
            f"Cannot merge the adapter into {key}, which Bridge exports as {tensor.dtype}: rounding to that would "
            "erase the update. Export unquantised weights, or send the adapter by itself."
        )
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    merger.add_update(key, result)
    return result


def _save_hf_adapter(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    if not is_adapted(chunks := chunks_of(call["model"])):
        return original(**call)
    _refuse_options(call)
    base_model = call["base_model_name_or_path"] or getattr(call["self"].hf_pretrained, "model_name_or_path", None)
    _check_names(_current_weights(chunks), call["self"].hf_pretrained)
    return save_adapter(chunks, call["path"], base_model=str(base_model) if base_model else None)


def _refuse_options(call: dict[str, Any]) -> None:
    if call.get("stack_3d_moe"):
        raise UserError("stack_3d_moe is not supported. Set the LoRA's export_format to vllm or sglang.")
    # Multi-token-prediction layers, which this option is for, never get our adapters.
    if any(not prefix.startswith("mtp") for prefix in call.get("exclude_adapter_base_prefixes") or ()):
        raise UserError("exclude_adapter_base_prefixes is not supported. Leave layers out with exclude_modules.")


def _config(pretrained: Any) -> PreTrainedConfig:
    """Returns the transformers config of a bridge's `hf_pretrained`, which may be that config itself."""
    return getattr(pretrained, "config", pretrained)


def _checkpoint_keys(pretrained: Any) -> list[str]:
    """Returns the keys of a bridge's checkpoint. A bridge that was made from a config has none."""
    source = getattr(getattr(pretrained, "state", None), "source", None)
    return source.get_all_keys() if source else []


def _language_prefix(pretrained: Any) -> str:
    """Returns what comes before `layers` in the keys of the checkpoint's language model."""
    keys = (key for key in _checkpoint_keys(pretrained) if "language_model." in key and ".layers." in key)
    return next((key.partition("layers.")[0] for key in keys), "model.")


def _is_tied(pretrained: Any) -> bool:
    return getattr(_config(pretrained), "tie_word_embeddings", False)


def _vocabulary_layer(weights: AdapterWeights) -> str | None:
    """Returns the name of the embeddings or the head, if either is adapted."""
    return next((name for name, factors in weights.items() if factors.projection.spans_vocabulary), None)


def _check_names(weights: AdapterWeights, pretrained: Any) -> None:
    """Refuses an adapted projection that the checkpoint does not name, since its update would be lost unnoticed."""
    keys = _checkpoint_keys(pretrained)
    if not keys:
        return
    merger = Merger(weights, family_of(_config(pretrained)))
    found = {location.projection.name for key in keys if (location := merger.locate(key))}
    if _is_tied(pretrained):  # The checkpoint stores the head as the embeddings.
        found |= {name for name, factors in weights.items() if factors.projection.role == "head"}
    if missing := weights.keys() - found:
        raise UserError(
            f"Cannot export {layer_pattern(min(missing))}: this model's checkpoint holds it under another name, "
            "so the update would be lost. Train this model with Bridge's own LoRA."
        )


def _current_weights(chunks: Sequence[nn.Module]) -> AdapterWeights:
    finish_parameter_gather(chunks)
    return get_weights(chunks)
