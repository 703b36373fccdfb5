"""Bridge's exports, for a model with our adapters. For any other model each hook calls Bridge's own code."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron.bridge.models.conversion import model_bridge
from megatron.bridge.utils import instantiate_utils
from torch import Tensor, nn

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.api import save_adapter
from lora_bridge.distributed import collective_device
from lora_bridge.errors import UserError
from lora_bridge.integrations.hooks import intercept
from lora_bridge.integrations.megatron_bridge.merging import Merger
from lora_bridge.integrations.megatron_bridge.optimizer import leave_out_stub_optimizers
from lora_bridge.integrations.megatron_bridge.stream import adapter_tensors, megatron_name, receiver_of
from lora_bridge.models.adapted import chunks_of, get_weights
from lora_bridge.models.megatron.checkpointing import is_adapted, unwrapped

_AUTO_BRIDGE = "megatron.bridge.models.conversion.auto_bridge:AutoBridge"
_MODEL_BRIDGE = "megatron.bridge.models.conversion.model_bridge:MegatronModelBridge"


def install() -> None:
    """Hooks Bridge's exports and checkpoints. Applying a `LoRA` calls it; after a plain `inject`, call it once."""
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
    if not is_adapted(chunks := chunks_of(call["model"])):
        return original(**call)
    _refuse_options(call)
    receiver, pretrained = receiver_of(chunks), call["self"].hf_pretrained
    if receiver.format is None:
        raise UserError("The rollout engine is not known, and each reads its own layout. Set lora.export_format.")
    # Read now: the host may offload or swap the parameters before it draws the tensors.
    weights = _current_weights(chunks)
    _merger(weights, pretrained)  # checks the names
    device, dtype = "cpu" if call["cpu"] else collective_device(), unwrapped(chunks[0]).config.params_dtype

    def item(key: str, tensor: Tensor) -> tuple:
        if call.get("with_megatron_names"):
            return model_bridge.HFSourcedWeightTuple(key, tensor, (megatron_name(key),))
        if len(model_bridge.HFWeightTuple._fields) == 3:  # miles' fork
            return model_bridge.HFWeightTuple(key, tensor, megatron_name(key))
        return (key, tensor, megatron_name(key)) if receiver.wants_triples else model_bridge.HFWeightTuple(key, tensor)

    tensors = adapter_tensors(weights, receiver, _config(pretrained))
    return (item(key, tensor.to(device, dtype)) for key, tensor in tensors)


def _export_hf_weights(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    """miles' fork of Bridge adds Megatron's name to each pair. On Bridge itself, it is that of the task in hand."""
    is_unnamed = len(model_bridge.HFWeightTuple._fields) == 2 and not call.get("with_megatron_names")
    if not (is_unnamed and receiver_of(chunks_of(call["model"])).wants_triples):
        return original(**call)
    tasks = _WatchedTasks(call["conversion_tasks"] or call["self"].get_conversion_tasks(call["model"]))
    return ((key, tensor, tasks.current.param_name) for key, tensor in original(**call | {"conversion_tasks": tasks}))


class _WatchedTasks:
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
    if not (call["merge_adapter_weights"] and is_adapted(chunks := chunks_of(call["megatron_model"]))):
        return original(**call)
    merger = _merger(_current_weights(chunks), call["hf_pretrained"])
    base: Iterator[Any] = original(**call | {"merge_adapter_weights": False})
    return (item._replace(weight=merger.merged(item.param_name, item.weight)) for item in base)


def _save_hf_adapter(original: Callable[..., Any], call: dict[str, Any]) -> Any:
    if not is_adapted(chunks := chunks_of(call["model"])):
        return original(**call)
    _refuse_options(call)
    base_model = call["base_model_name_or_path"] or getattr(call["self"].hf_pretrained, "model_name_or_path", None)
    _merger(_current_weights(chunks), call["self"].hf_pretrained)  # checks the names
    return save_adapter(chunks, call["path"], base_model=str(base_model) if base_model else None)


def _refuse_options(call: dict[str, Any]) -> None:
    if call.get("stack_3d_moe"):
        raise UserError("stack_3d_moe is not supported. Set the LoRA's export_format to vllm or sglang.")
    # Multi-token-prediction layers, which this option is for, never get our adapters.
    if any(not prefix.startswith("mtp") for prefix in call.get("exclude_adapter_base_prefixes") or ()):
        raise UserError("exclude_adapter_base_prefixes is not supported. Leave layers out with exclude_modules.")


def _config(pretrained: Any) -> Any:
    return getattr(pretrained, "config", pretrained)


def _merger(weights: AdapterWeights, pretrained: Any) -> Merger:
    merger = Merger(weights, _config(pretrained).model_type)
    if source := getattr(getattr(pretrained, "state", None), "source", None):  # a bridge made from a config has none
        merger.require_names_in(source.get_all_keys())
    return merger


def _current_weights(chunks: Sequence[nn.Module]) -> AdapterWeights:
    _finish_parameter_gather(chunks)
    return get_weights(chunks)


def _finish_parameter_gather(chunks: Sequence[Any]) -> None:
    """With an overlapped gather, other ranks' updates arrive only during the next forward pass."""
    for chunk in chunks:
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)
