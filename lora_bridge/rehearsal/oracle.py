"""The oracle of a rehearsal: stock transformers, with each adapter merged into the weights as W + s·B·A.

It runs one sample at a time, through eager attention, eager experts and full logits. It shares no wrapper, packing or
log-probability code with the engines, so a fault in those cannot cancel out.

Shapes: T a sample's input tokens; S its supervised tokens; V vocabulary; Y routers; K experts per token.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.families import family_of
from lora_bridge.quant.methods import part_rows, round_in_place
from lora_bridge.rehearsal.quantising import load_dequantised
from lora_bridge.spec import Projection


class Oracle:
    """Computes a model's log-probabilities under any adapter, differentiably in that adapter's factors."""

    def __init__(self, source: ModelSource, projections: Sequence[Projection]) -> None:
        self._model = load_dequantised(source, attn_implementation="eager", experts_implementation="eager")
        self._model.eval().requires_grad_(False)
        self._model.get_input_embeddings().padding_idx = None  # It would hide that token's gradient.
        for projection in projections:
            if source.quantize and projection.num_experts:
                stack_EOI = self._oriented(projection.name, self._model.get_parameter(projection.name))
                round_in_place(stack_EOI, source.quantize, part_rows(projection.leaf, projection.out_features))
        self._num_experts = max(projection.num_experts for projection in projections)

    def distributions(self, sample: Sample, weights: AdapterWeights, temperature: float) -> Tensor:
        """Returns [S, V]: the log-probability of every token, at each supervised position."""
        inputs = {"input_ids": torch.from_numpy(sample.token_ids[None, :-1]).long(), "use_cache": False}
        routes_TYK = None if sample.routes is None else torch.from_numpy(sample.routes).long()
        with nullcontext() if routes_TYK is None else _FixedRoutes(routes_TYK, self._num_experts):
            # Tied embeddings and head each have an adapter of their own.
            logits_TV = functional_call(self._model, self._merged(weights), kwargs=inputs, tie_weights=False).logits[0]
        return (logits_TV[torch.from_numpy(sample.supervised[1:])] / temperature).log_softmax(1)

    def logprobs(self, sample: Sample, weights: AdapterWeights, temperature: float) -> Tensor:
        """Returns [S]: the log-probability of each supervised token."""
        targets_S = torch.from_numpy(sample.token_ids[sample.supervised]).long()
        return self.distributions(sample, weights, temperature).gather(1, targets_S[:, None]).squeeze(1)

    def _merged(self, weights: AdapterWeights) -> dict[str, Tensor]:
        merged = {}
        for name, factors in weights.items():
            update = factors.plan.scale * factors.b @ factors.a
            if factors.projection.num_experts:
                merged[name] = self._model.get_parameter(name) + self._oriented(name, update)
            else:
                update = update.T if factors.projection.stores_inputs_first else update
                merged[f"{name}.weight"] = self._model.get_parameter(f"{name}.weight") + update
        return merged

    def _oriented(self, name: str, stack: Tensor) -> Tensor:
        """Transposes `stack` if the model holds the experts called `name` with their input features first."""
        experts = self._model.get_submodule(name.rpartition(".")[0])
        is_transposed = getattr(experts, "is_transposed", family_of(self._model.config).transposes_experts)
        return stack.mT if is_transposed else stack


class _FixedRoutes(TorchFunctionMode):
    """Makes each top-k over the experts, in the order of the layers, return the recorded choice."""

    def __init__(self, routes_TYK: Tensor, num_experts: int) -> None:
        super().__init__()
        self._choices = iter(routes_TYK.unbind(1))
        self._num_experts = num_experts

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (torch.topk, Tensor.topk) and args[0].shape[1:] == (self._num_experts,):
            experts_TK = next(self._choices)
            return torch.return_types.topk((args[0].gather(1, experts_TK), experts_TK))
        return func(*args, **(kwargs or {}))
