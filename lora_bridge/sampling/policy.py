"""The model as the sampler calls it: a row of tokens in, hidden states and chosen experts out.

Shapes: T tokens; H hidden; Y routers; K experts per token.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lora_bridge.models.huggingface.attention import AttentionLayer, AttentionPattern, causal_attention
from lora_bridge.models.huggingface.decode_layers import PagedAttention, fused_layers, fused_layers_match
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.models.huggingface.routing import recorded_routes
from lora_bridge.models.routing import wrapped_method
from lora_bridge.ops.paged import LayerCache, PageTable
from lora_bridge.sampling.cache import PAGE_SIZE, CachedLayer

_FEW_ROWS = 128


class Policy:
    """`model` takes attention patterns, and `logits` turns its hidden states into fp32 logits."""

    def __init__(self, model: Any, logits: Callable[[Tensor], Tensor]) -> None:
        self.model, self.logits = model, logits
        self.device: torch.device = model.device
        self.rope = RopeByLength(model)
        self._chosen: list[Tensor] | None = None

    @cached_property
    def layers(self) -> list[CachedLayer]:
        """What each attention layer caches. One token through the model shows that, whatever its config calls it."""
        layers = []

        def probe(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layers.append(CachedLayer(layer, key[0, :, 0].shape, value[0, :, 0].shape, key.dtype))
            return causal_attention(layer, query, key, value).transpose(1, 2)

        zero = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.forward(zero, zero, probe)
        return layers

    @contextmanager
    def sampling(self, record_routes: bool) -> Iterator[None]:
        """Readies the model for a rollout. Layers and routers are wrapped here, once, and not for each token."""
        attention_layers = [layer.attention for layer in self.layers]
        with ExitStack() as stack:
            if self._can_fuse:
                stack.enter_context(fused_layers(self.model, attention_layers))
            for linear in self._cpu_linears:
                stack.enter_context(wrapped_method(linear, "forward", partial(_linear_for_few_rows, linear)))
            if record_routes:
                self._chosen = stack.enter_context(recorded_routes(self.model))
                stack.callback(setattr, self, "_chosen", None)
            yield

    def forward(
        self, token_ids_T: Tensor, positions_T: Tensor, attention: AttentionPattern
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the [T, H] hidden states, and the [T, Y, K] routes if they are being recorded."""
        if self._chosen is not None:
            self._chosen.clear()
        hidden_TH = self.model.base_model(
            input_ids=token_ids_T[None], position_ids=positions_T[None], use_cache=False, attention_pattern=attention
        ).last_hidden_state[0]
        return hidden_TH, None if self._chosen is None else torch.stack(self._chosen, dim=1)

    @cached_property
    def _cpu_linears(self) -> list[nn.Linear]:
        linears = (module for module in self.model.base_model.modules() if type(module) is nn.Linear)
        return [
            linear
            for linear in linears
            if linear.weight.is_cpu and linear.weight.dtype == torch.float32 and "forward" not in vars(linear)
        ]

    @cached_property
    def _can_fuse(self) -> bool:
        return fused_layers_match(self.model, [layer.attention for layer in self.layers], self._trial_step)

    def _trial_step(self) -> None:
        """Decodes a token for five sequences over a few random keys, at positions where RoPE matters."""
        generator = torch.Generator().manual_seed(0)
        rows = torch.arange(5, device=self.device)
        caches, tables = {}, {}
        for layer in self.layers:
            shapes = (layer.key_shape, layer.value_shape)
            noise = (torch.randn(5 * PAGE_SIZE, *shape, generator=generator, device="cpu") for shape in shapes)
            caches[layer.attention.index] = LayerCache(*(x.to(self.device, layer.dtype) for x in noise))
            window = layer.attention.window
            tables[window] = PageTable(rows.int()[:, None], rows * 0, rows * 0 + 3, PAGE_SIZE, window, [3] * 5)
        self.forward(rows * 7 + 3, rows * 13 + 11, PagedAttention(caches, tables))


def _linear_for_few_rows(linear: nn.Linear, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Computes (W @ x.T).T. With a few rows in fp32, a CPU's BLAS is up to twice as fast with the weight first."""
    x_TI = x.reshape(-1, x.shape[-1])
    if len(x_TI) > _FEW_ROWS:
        return forward(x)
    y_TO = (linear.weight @ x_TI.T).T.contiguous()
    return (y_TO if linear.bias is None else y_TO.add_(linear.bias)).view(*x.shape[:-1], -1)
