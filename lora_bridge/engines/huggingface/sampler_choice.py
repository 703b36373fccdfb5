"""Chooses the fastest sampler that is shown to agree with the model's own forward pass."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from lora_bridge.engines.huggingface.forward_check import check_sampler
from lora_bridge.engines.protocol import EngineSettings
from lora_bridge.models.huggingface.packed import short_windows
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.ops.registry import FastPath, runs_anywhere
from lora_bridge.sampling.protocol import Sampler
from lora_bridge.sampling.sampler import LocalSampler
from lora_bridge.sampling.stock import StockSampler

PAGED_SAMPLER = FastPath(
    "paged sampler",
    unsupported_reason=runs_anywhere,
    fallback="sampling uses the model's own cache, with no CUDA graphs, and each batch waits for its longest answer",
)
PADDED_PROMPTS = FastPath(
    "padded prompts", unsupported_reason=runs_anywhere, fallback="only prompts of one length are sampled together"
)
OWN_CACHE = FastPath(
    "the model's own cache", unsupported_reason=runs_anywhere, fallback="each new token recomputes all those before it"
)


def paged_sampler(
    model: PreTrainedModel, rope: RopeByLength, logits: Callable[[Tensor], Tensor], settings: EngineSettings
) -> Sampler | None:
    """Returns our sampler for a model that takes attention patterns, or None if it fails its check."""

    def check() -> None:
        with short_windows(model):
            check_sampler(model, rope, LocalSampler(model, logits, batch_size=3, cuda_graphs=False))

    if not PAGED_SAMPLER.accepts(model.device, check):
        return None
    return LocalSampler(model, logits, settings.sampling_batch_size, cuda_graphs=settings.cuda_graphs)


def stock_sampler(model: PreTrainedModel, rope: RopeByLength, settings: EngineSettings) -> Sampler:
    """Returns a sampler on the model's own code. Not every model's cache is right, or ignores padding."""
    sampler = partial(StockSampler, model, settings.sampling_batch_size)
    for path, candidate in ((PADDED_PROMPTS, sampler()), (OWN_CACHE, sampler(pads=False))):
        if path.accepts(model.device, partial(check_sampler, model, rope, candidate)):
            return candidate
    return sampler(pads=False, uses_cache=False)
