"""The two layers of a Megatron model that have a row for each token: the embeddings and the output head.

Tensor parallelism splits their tokens, after Megatron has padded the vocabulary to divide. An adapter has no entries
for that padding, so the last ranks' parts of it are shorter, or empty.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.adapters.layout import LayerLayout
from lora_bridge.adapters.sharding import Sharding
from lora_bridge.errors import UserError
from lora_bridge.families import family_of_megatron
from lora_bridge.models.megatron import layers
from lora_bridge.models.megatron.wrapping import extend
from lora_bridge.models.sites import Site
from lora_bridge.spec import Projection


def is_language_model(module: nn.Module) -> bool:
    """Says whether the module is one pipeline chunk of a language model, of whichever class."""
    return all(hasattr(module, name) for name in ("pre_process", "post_process", "vocab_size", "decoder"))


def vocabulary_size(model: Any, owners: Sequence[nn.Module] = ()) -> int:
    """Returns the number of real tokens. Only Bridge's provider or model config has it; the model's own is padded."""
    configs = [model.config, *(getattr(module, "model_config", None) for module in (model, *owners))]
    return next((size for config in configs if (size := getattr(config, "vocab_size", None))), model.vocab_size)


def head_weight(model: Any) -> Tensor:
    """Returns this rank's rows of the head, which may be the embeddings'."""
    is_tied = model.share_embeddings_and_output_weights
    return model.shared_embedding_or_output_weight() if is_tied else model.output_layer.weight


def real_tokens(weight: Tensor, rank: int, size: int) -> range:
    """Returns the tokens, of a vocabulary of `size`, that have a row in this tensor-parallel rank's `weight`."""
    return range(size)[rank * len(weight) : (rank + 1) * len(weight)]


def vocabulary_sites(model: Any, owners: Sequence[nn.Module]) -> Iterator[Site]:
    """Yields the sites of the embeddings and the head, if this chunk computes them. Tied layers are adapted apart."""
    size = vocabulary_size(model, owners)
    hidden = model.config.hidden_size
    new_projection = partial(Projection, model_type=family_of_megatron(model.config).model_type)
    if model.pre_process:
        layer = model.embedding.word_embeddings
        weight = layer.weight
        group = layers.tensor_parallel_group(layer, [model], is_expert=False)
        tokens = real_tokens(weight, group.rank() if group else 0, size)
        projection = new_projection("model.embed_tokens", "embeddings", size, hidden)
        layout = LayerLayout((projection,), (range(hidden),), tokens)
        sharding = Sharding("in", "sequence" if layer.reduce_scatter_embeddings else "replicated", group)
        attach = partial(_attach_to_embeddings, layer)
        yield Site(layout, weight.device, weight.dtype, attach, sharding, vocabulary_weight=weight)
    # A host's critic has a layer with one output in the head's place.
    if model.post_process and getattr(model.output_layer, "output_size", None) == model.vocab_size:
        weight = head_weight(model)
        group = layers.tensor_parallel_group(model.output_layer, [model], is_expert=False)
        tokens = real_tokens(weight, group.rank() if group else 0, size)
        layout = LayerLayout((new_projection("lm_head", "head", hidden, size),), (tokens,), range(hidden))
        sharding = Sharding("out", "replicated", group)
        attach = partial(_attach_to_head, model)
        yield Site(layout, weight.device, weight.dtype, attach, sharding, vocabulary_weight=weight)


def _attach_to_embeddings(layer: Any, adapter: Adapter) -> None:
    layer.adapter = adapter
    extend(layer, _Embeddings)


def _attach_to_head(model: Any, adapter: Adapter) -> None:
    model.output_layer.adapter = adapter
    extend(model.output_layer, _Head)
    model.register_forward_hook(_refuse_skipped_head)


class _Embeddings:
    """For `VocabParallelEmbedding`. If it scatters its output over the ranks, it also puts the sequence axis first."""

    adapter: Adapter
    base_class: Any
    reduce_scatter_embeddings: bool

    def forward(self, input_: Tensor) -> Tensor:
        token_ids = input_.transpose(0, 1) if self.reduce_scatter_embeddings else input_
        return self.adapter(token_ids, self.base_class.forward(self, input_))


class _Head:
    """For the output layer, as a host calls it. Our engine leaves the adapter to the chunked loss instead."""

    def forward(
        self: Any,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        from megatron.core import tensor_parallel

        self.has_run = True
        if not self.adapter.enabled:
            return self.base_class.forward(self, input_, weight, runtime_gather_output, **kwargs)
        logits, bias = self.base_class.forward(self, input_, weight, False, **kwargs)
        group = self.adapter.sharding.group
        if self.sequence_parallel:
            # The adapter hands back a whole gradient on every rank, so backward has only to split it.
            input_ = tensor_parallel.gather_from_sequence_parallel_region(input_, False, group)
        num_real = len(self.adapter.lora_b)
        adapted = self.adapter(input_, logits[..., :num_real])
        logits = adapted if num_real == logits.shape[-1] else torch.cat([adapted, logits[..., num_real:]], -1)
        if self.gather_output if runtime_gather_output is None else runtime_gather_output:
            logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits, group)
        return logits, bias


def _refuse_skipped_head(model: Any, args: tuple, output: Any) -> None:
    """Stops a host whose forward pass multiplies by the head's weight itself, as a fused cross-entropy does."""
    layer = model.output_layer
    has_run = vars(layer).pop("has_run", False)
    if model.post_process and layer.adapter.enabled and not has_run:
        raise UserError(
            "This forward pass never called the output layer, so it skipped the adapter of the head. "
            "Turn off the trainer's fused cross-entropy, or drop the target 'head'."
        )
