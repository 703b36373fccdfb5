"""Warns of adapters that a backward pass does not reach, since training would leave them as they started."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.spec import layer_pattern


@contextmanager
def warning_of_unreached(adapters: Iterable[Adapter]) -> Iterator[None]:
    """Watches the backward passes inside it. It looks at no gradient's values, so the host never waits."""
    # Where each expert is a layer of its own, a batch may well leave some out.
    watched = {each.lora_b: each for each in adapters if each.layout.projections[0].role != "experts"}
    reached: set[Tensor] = set()
    with ExitStack() as hooks:
        for factor in watched:
            hooks.enter_context(factor.register_post_accumulate_grad_hook(reached.add))
        yield
    names = {layer_pattern(each.layout.projections[0].name) for b, each in watched.items() if b not in reached}
    if names and reached:  # Otherwise this rank may have had no samples.
        warnings.warn(
            f"The adapters on {', '.join(sorted(names))} get no gradient, so they will learn nothing: on text, the "
            "model does not call those layers, or the loss does not depend on them. Take them out of the targets.",
            stacklevel=1,
        )
