"""Makes Megatron's routers choose the experts that the samples name.

Shapes: T the tokens that this rank's routers see; Y routers of the whole model; K experts per token.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from lora_bridge.data.sample import Sample
from lora_bridge.distributed import World
from lora_bridge.engines.megatron.packing import PackedBatch
from lora_bridge.models.routing import choosing_experts


class RouteReplay:
    """Replays the samples' routes during one run of the pipeline schedule. It does nothing if they have none."""

    def __init__(self, chunks: Sequence[Any], samples: Sequence[Sample], world: World) -> None:
        self._chunks = chunks
        self._config = chunks[0].config
        self._world = world
        self._shape_YK = next((sample.routes.shape[1:] for sample in samples if sample.routes is not None), None)
        self._routes_TYK: Tensor | None = None
        # A router that runs outside a forward step is being recomputed. Micro-batches go back in the order they came.
        self._awaiting_recompute: defaultdict[int, deque[Tensor]] = defaultdict(deque)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Overrides the routers' choices for the block, which must include the backward passes."""
        if self._shape_YK is None:
            yield
            return
        routers = [module for chunk in self._chunks for module in chunk.modules() if isinstance(module, TopKRouter)]
        layers_by_rank = self._world.gather([router.layer_number for router in routers])
        layers = sorted({layer for theirs in layers_by_rank for layer in theirs})
        columns = [layers.index(router.layer_number) for router in routers]
        sized = [(router, self._config.num_moe_experts) for router in routers]
        # The fused kernel calls no topk that could be intercepted. In a hybrid model, each layer has its own config.
        fused = [router.config for router in routers if router.config.moe_router_fusion]
        for config in fused:
            config.moe_router_fusion = False
        try:
            with choosing_experts(sized, "routing", lambda index, _: self._choice(columns[index])):
                yield
        finally:
            for config in fused:
                config.moe_router_fusion = True

    @contextmanager
    def forward_step(self, samples: Sequence[Sample], packed: PackedBatch) -> Iterator[None]:
        """Supplies one micro-batch's routes for the block."""
        self._routes_TYK = None if self._shape_YK is None else self._local_routes(samples, packed, self._shape_YK)
        try:
            yield
        finally:
            self._routes_TYK = None

    def _choice(self, column: int) -> Tensor:
        if self._routes_TYK is None:
            return self._awaiting_recompute[column].popleft().long()
        self._awaiting_recompute[column].append(self._routes_TYK[:, column])
        return self._routes_TYK[:, column].long()

    def _local_routes(self, samples: Sequence[Sample], packed: PackedBatch, shape_YK: tuple[int, ...]) -> Tensor:
        """Returns the routes of the tokens that this rank's routers see, after the CP and sequence-parallel cuts."""
        starts = packed.boundaries.cpu().numpy()
        # Padding, and a sample's last token, predict nothing: any K different experts will do.
        routes = np.tile(np.arange(shape_YK[1], dtype=np.int16), (starts[-1], shape_YK[0], 1))
        for start, sample in zip(starts, samples, strict=False):
            assert sample.routes is not None
            routes[start : start + len(sample.routes)] = sample.routes
        local_lengths = np.diff(starts) // self._config.context_parallel_size
        routes = routes[np.repeat(starts[:-1], local_lengths) + packed.positions_T.cpu().numpy()]
        if self._config.sequence_parallel:
            parts = np.split(routes, self._config.tensor_model_parallel_size)
            routes = parts[parallel_state.get_tensor_model_parallel_rank()]
        return torch.from_numpy(routes).to(packed.positions_T.device)
