"""The patterns of a recurrent layer: which earlier tokens its convolution and its state see.

They are to Gated DeltaNet and Mamba-2 what an `AttentionPattern` is to attention.

Shapes: T tokens; C channels; W width of the convolution; R rows; B sequences; G segments; S slots of the cache;
N heads; K key size; V value size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from lora_bridge.ops import recurrent
from lora_bridge.ops.recurrent import ScanInputs

# The row of a token before its sample's start.
_NO_ROW = -1


class RecurrencePattern(Protocol):
    """Computes the two parts of a recurrent layer that mix tokens. The model takes one as `recurrence_pattern`."""

    def convolve(self, layer: int, conv: nn.Conv1d, x_TC: Tensor) -> Tensor: ...

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor: ...


@dataclass(frozen=True)
class TreeRecurrence:
    """Runs a packed row, cut into segments as for `TreeAttention`. A segment goes on from its parent, or from zero."""

    lengths: list[int]
    paths: list[list[int]]
    device: torch.device
    _rows_by_width: dict[int, list[Tensor]] = field(default_factory=dict, init=False)

    def convolve(self, layer: int, conv: nn.Conv1d, x_TC: Tensor) -> Tensor:
        """Convolves the whole row, then computes each segment's first tokens again from their true predecessors."""
        (width,) = conv.kernel_size
        windows_RW, _ = self._conv_rows(width)
        # As an image with its channels last, the row needs no transposed copy.
        image = F.pad(x_TC, (0, 0, width - 1, 0))[None, None].permute(0, 3, 1, 2)
        y_TC = F.conv2d(image, conv.weight[:, :, None], conv.bias, groups=conv.groups).flatten(0, 2).T
        return y_TC.index_copy(0, windows_RW[:, -1], _convolve_windows(conv, _take(x_TC, windows_RW)))

    def last_inputs(self, conv: nn.Conv1d, x_TC: Tensor) -> Tensor:
        """Returns the [G, W - 1, C] inputs that a token after each segment would be convolved with."""
        return _take(x_TC, self._conv_rows(conv.kernel_size[0])[1])

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        return self.scan_to_states(inputs)[0]

    def scan_to_states(self, inputs: ScanInputs) -> tuple[Tensor, list[Tensor]]:
        """Returns the [T, N, V] outputs, and each segment's last state. Segments of one depth run together."""
        if len(self._levels) == 1:
            output_TNV, final_GNKV = recurrent.scan(inputs, self.lengths, None)
            return output_TNV, list(final_GNKV)
        outputs = []
        states: dict[int, Tensor] = {}
        for segments, rows in self._levels:
            initial = torch.stack([states[self.paths[segment][-2]] for segment in segments]) if states else None
            output, final = recurrent.scan(inputs.rows(rows), [self.lengths[segment] for segment in segments], initial)
            outputs.append(output)
            states |= dict(zip(segments, final, strict=True))
        order_T = torch.cat([rows for _, rows in self._levels]).argsort()
        return torch.cat(outputs).index_select(0, order_T), [states[segment] for segment in sorted(states)]

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        return [np.arange(start, end) for start, end in pairwise(accumulate(self.lengths, initial=0))]

    @cached_property
    def _levels(self) -> list[tuple[list[int], Tensor]]:
        """Lists the segments of each depth in the tree, with their rows."""
        depths = np.array([len(path) for path in self.paths])
        levels = [np.flatnonzero(depths == depth).tolist() for depth in np.unique(depths)]
        return [(level, self._upload(np.concatenate([self._rows[segment] for segment in level]))) for level in levels]

    def _conv_rows(self, width: int) -> list[Tensor]:
        """Returns the [R, W] rows behind each token near a segment's start, and each segment's last [G, W - 1] rows."""
        if width not in self._rows_by_width:
            windows = []
            tails: list[np.ndarray] = []
            for rows, path in zip(self._rows, self.paths, strict=True):
                before = tails[path[-2]] if len(path) > 1 else np.full(width - 1, _NO_ROW)
                seen = np.concatenate([before, rows])
                windows.append(sliding_window_view(seen, width)[: width - 1])
                tails.append(seen[len(rows) :])
            self._rows_by_width[width] = [self._upload(np.concatenate(windows)), self._upload(np.stack(tails))]
        return self._rows_by_width[width]

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


class LayerStates(NamedTuple):
    """Holds one recurrent layer's cache. Each slot has a sequence's last W - 1 inputs, and its fp32 state."""

    inputs_SWC: Tensor
    states_SNKV: Tensor


@dataclass(frozen=True)
class CachedRecurrence:
    """The pattern of a decode step: each token goes on from its sequence's slot in the cache, and updates it."""

    caches: Mapping[int, LayerStates]
    slots_B: Tensor

    def convolve(self, layer: int, conv: nn.Conv1d, x_TC: Tensor) -> Tensor:
        inputs_SWC = self.caches[layer].inputs_SWC
        windows_BWC = torch.cat([inputs_SWC.index_select(0, self.slots_B), x_TC[:, None]], dim=1)
        inputs_SWC.index_copy_(0, self.slots_B, windows_BWC[:, 1:])
        return _convolve_windows(conv, windows_BWC)

    def scan(self, layer: int, inputs: ScanInputs) -> Tensor:
        return recurrent.step(inputs, self.caches[layer].states_SNKV, self.slots_B)


def _take(x_TC: Tensor, rows: Tensor) -> Tensor:
    return x_TC[rows].masked_fill((rows == _NO_ROW)[..., None], 0)


def _convolve_windows(conv: nn.Conv1d, windows_RWC: Tensor) -> Tensor:
    y_RC = (windows_RWC * conv.weight[:, 0].T.float()).sum(1)
    return (y_RC if conv.bias is None else y_RC + conv.bias).to(windows_RWC.dtype)
