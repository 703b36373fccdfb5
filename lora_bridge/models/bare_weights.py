"""Adapts a matmul by a bare weight, which sits in the middle of some forward with no module around it."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class AdaptLinear(TorchFunctionMode):
    """Inside its block, adds `adapter`'s update to each `F.linear` call whose weight `is_adapted`, and counts them."""

    def __init__(self, adapter: nn.Module, is_adapted: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.adapter = adapter
        self.is_adapted = is_adapted
        self.num_matmuls = 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.linear and len(args) > 1 and self.is_adapted(args[1]):
            self.num_matmuls += 1
            return self.adapter(args[0], result)
        return result
