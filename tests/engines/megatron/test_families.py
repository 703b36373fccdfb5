"""Hybrids, latent attention, and the embeddings and the head, on real Megatron against one process."""

import pytest

from tests.engines.megatron.layouts import FAMILY_LAYOUTS
from tests.engines.megatron.test_layouts import assert_equals_one_process, has_gpus, needs_bridge, run

pytestmark = needs_bridge


@pytest.mark.parametrize("name", FAMILY_LAYOUTS)
def test_three_steps_equal_one_process_and_stock_transformers(name):
    layout = FAMILY_LAYOUTS[name]
    if has_gpus(layout.ranks) and not layout.runs_on_gpus:
        pytest.skip("This has no fp32 kernel. Hide the GPUs to run it on the CPU runtime.")
    every_rank = run("families:compare_with_both", layout, ranks=layout.ranks)
    print("ERRORS", name, {k: f"{v:.0e}" for k, v in every_rank[0]["errors"].items()})
    assert_equals_one_process(every_rank)
