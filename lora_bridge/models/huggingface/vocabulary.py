"""The two layers of a transformers model that have a row for each token: the embeddings and the output head.

Each gets an adapter of its own, also where the two share one weight. That is what PEFT does by default.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.spec import Role


def vocabulary_roles(model: Any) -> dict[nn.Module, Role]:
    """Returns the model's embeddings and head, with their roles. A model of the user's own may have neither."""
    roles: dict[nn.Module, Role] = {}
    with suppress(AttributeError, NotImplementedError):
        roles[model.get_output_embeddings()] = "head"
    with suppress(AttributeError, NotImplementedError):
        if isinstance(embeddings := model.get_input_embeddings(), nn.Embedding):
            roles[embeddings] = "embeddings"
    return roles


def embeddings_unsupported_reason(embeddings: nn.Embedding) -> str | None:
    """Says why an update of this layer's output would not equal an update of its weight, if it would not."""
    is_plain = type(embeddings).forward is nn.Embedding.forward
    only_scales = hasattr(embeddings, "embed_scale") and all(name == "adapter" for name in embeddings._modules)
    if embeddings.max_norm is None and (is_plain or only_scales):
        return None
    return f"{type(embeddings).__name__} does more than look up and scale its rows. Drop the target 'embeddings'."


def attach_to_embeddings(embeddings: nn.Module, adapter: Adapter) -> None:
    embeddings.adapter = adapter
    embeddings.register_forward_hook(_add_adapter, with_kwargs=True, prepend=True)


def _add_adapter(embeddings: Any, args: tuple, kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    token_ids = args[0] if args else next(iter(kwargs.values()))
    if not hasattr(embeddings, "embed_scale"):
        return embeddings.adapter(token_ids, output)
    # Gemma's layer scales its rows, so it must scale their update too.
    scale = embeddings.embed_scale
    update = embeddings.adapter(token_ids, torch.zeros_like(output))
    return output + update * (scale.to(output.dtype) if isinstance(scale, Tensor) else scale)
