"""Lets a host's optimizer save and resume when only experts have adapters.

megatron-core then puts a stub in the dense optimizer's place, which steps but has no state to save or load. This can
go once `ChainedOptimizer` skips its stubs in checkpoints.
"""

from collections.abc import Callable
from typing import Any

from lora_bridge.integrations.hooks import intercept


def leave_out_stub_optimizers() -> None:
    """Makes every `ChainedOptimizer` that this process builds from now on drop its stubs."""
    intercept("megatron.core.optimizer.optimizer:ChainedOptimizer.__init__", ["chained_optimizers"], _chain)


def _chain(original: Callable[..., Any], call: dict[str, Any]) -> None:
    """Builds the chain from the real optimizers. All ranks have the same parameter groups, so all drop the same."""
    working = [part for part in call["chained_optimizers"] if not getattr(part, "is_stub_optimizer", False)]
    original(**call | {"chained_optimizers": working or call["chained_optimizers"]})
