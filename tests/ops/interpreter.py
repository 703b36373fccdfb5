"""A process in which Triton's kernels run on the CPU. Triton picks that mode when it is imported."""

from tests.support.ranks import Ranks

INTERPRETER = Ranks(prepare=None, join=False, env={"TRITON_INTERPRET": "1"})
