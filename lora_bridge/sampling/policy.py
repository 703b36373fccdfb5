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
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.huggingface.latent import LatentAttention
from lora_bridge.models.huggingface.packed import packed_forward
from lora_bridge.models.huggingface.recurrence import CachedRecurrence, RecurrencePattern
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.models.huggingface.routing import recorded_routes
from lora_bridge.models.routing import wrapped_method
from lora_bridge.ops.linear import is_cpu_fp32, linear
from lora_bridge.ops.paged import LayerCache, PageTable
from lora_bridge.ops.recurrent import ScanInputs
from lora_bridge.sampling.cache import PAGE_SIZE, CachedLayer, RecurrentLayer


class Policy:
    """Runs the model for the sampler. `model` takes attention patterns, and `logits` is its head, giving fp32."""

    def __init__(self, model: Any, logits: Callable[[Tensor], Tensor]) -> None:
        self.model, self.logits = model, logits
        self._decoder = decoder_of(model)
        self.device: torch.device = model.device
        self.rope = RopeByLength(model)
        self.latent = LatentAttention(self._decoder)
        self._chosen: list[Tensor] | None = None

    @property
    def layers(self) -> list[CachedLayer]:
        return self._probe.layers

    @property
    def recurrent_layers(self) -> list[RecurrentLayer]:
        return self._probe.recurrent_layers

    @cached_property
    def _probe(self) -> "_Probe":
        """Runs one token to see what each layer caches, as configs differ."""
        probe, zero = _Probe(self.latent), torch.zeros(1, dtype=torch.int64, device=self.device)
        self.forward(zero, zero, probe.attend, probe)
        return probe

    @contextmanager
    def sampling(self, record_routes: bool) -> Iterator[None]:
        """Readies the model for a rollout. Layers and routers are wrapped here, once, and not for each token."""
        with ExitStack() as stack:
            stack.enter_context(self.latent.compressed())
            attention_layers = [layer.attention for layer in self.layers]
            if self._can_fuse:
                stack.enter_context(fused_layers(self.model, attention_layers))
            for module in self._cpu_linears:
                stack.enter_context(wrapped_method(module, "forward", partial(_linear_forward, module)))
            if record_routes:
                self._chosen = stack.enter_context(recorded_routes(self.model))
                stack.callback(setattr, self, "_chosen", None)
            yield

    def forward(
        self, token_ids_T: Tensor, positions_T: Tensor, attention: AttentionPattern, recurrence: RecurrencePattern
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the [T, H] hidden states, and the [T, Y, K] routes if they are being recorded."""
        if self._chosen is not None:
            self._chosen.clear()
        hidden_TH = packed_forward(self._decoder, token_ids_T, positions_T, attention, recurrence)
        return hidden_TH, None if self._chosen is None else torch.stack(self._chosen, dim=1)

    @cached_property
    def _cpu_linears(self) -> list[nn.Linear]:
        """The plain linear layers that ops/linear.py makes faster."""
        linears = (module for module in self._decoder.modules() if type(module) is nn.Linear)
        return [module for module in linears if is_cpu_fp32(module.weight) and "forward" not in vars(module)]

    @cached_property
    def _can_fuse(self) -> bool:
        return fused_layers_match(self.model, [layer.attention for layer in self.layers], self._trial_step)

    def _trial_step(self) -> None:
        """Runs the decode step that checks the fused layers: five sequences, random keys, and nonzero positions."""
        generator = torch.Generator().manual_seed(0)
        rows = torch.arange(5, device=self.device)
        caches, tables = {}, {}
        for layer in self.layers:
            shapes = (layer.key_shape, layer.value_shape)
            noise = (torch.randn(5 * PAGE_SIZE, *shape, generator=generator, device="cpu") for shape in shapes)
            caches[layer.attention.index] = LayerCache(*(x.to(self.device, layer.dtype) for x in noise))
            window = layer.attention.window
            tables[window] = PageTable(rows.int()[:, None], rows * 0, rows * 0 + 3, PAGE_SIZE, window, [3] * 5)
        self.forward(rows * 7 + 3, rows * 13 + 11, PagedAttention(caches, tables), CachedRecurrence({}, rows))


class _Probe:
    """Is the patterns of a pass over one token, which note what each layer would cache."""

    def __init__(self, latent: LatentAttention) -> None:
        self.layers: list[CachedLayer] = []
        self.recurrent_layers: list[RecurrentLayer] = []
        self._latent = latent
        self._keys: dict[int, Tensor] = {}
        self._inputs_shape: tuple[int, ...] = ()

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        source = next((index for index, earlier in self._keys.items() if earlier is key), None)
        self._keys[layer.index] = key
        self.layers.append(CachedLayer(layer, key[0, :, 0].shape, value[0, :, 0].shape, key.dtype, source))
        return causal_attention(layer, query, *self._latent.expand(layer, key, value)).transpose(1, 2)

    def convolve(self, layer: int, conv: nn.Conv1d, x_TC: Tensor) -> Tensor:
        self._inputs_shape = (conv.kernel_size[0] - 1, x_TC.shape[1])
        return x_TC

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        self.recurrent_layers.append(
            RecurrentLayer(layer, self._inputs_shape, inputs.state_shape, inputs.value_TNV.dtype)
        )
        return inputs.value_TNV


def _linear_forward(module: nn.Linear, own_forward: Callable, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)
