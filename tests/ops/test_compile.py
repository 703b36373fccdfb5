"""Every kernel that the shipped recipes launch compiles for each chip, and fits its shared memory.

The launches come from running each recipe on meta tensors, so sizes and alignments are those that the JIT would see.
"""

import numpy as np
import pytest

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from lora_bridge.data.sample import Sample
from lora_bridge.ops import kernels
from lora_bridge.recipe import load_recipe
from lora_bridge.sampling.protocol import Decoding, Request
from tests.sampling.counting import meta_engine, on_a_meta_gpu
from tests.support.ranks import ROOT

pytestmark = pytest.mark.slow
# The most shared memory that one block may have, in KiB, from NVIDIA's and AMD's tables.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163),
    "sm_86": (GPUTarget("cuda", 86, 32), 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160),
}
RECIPES = [
    ("gpt-oss-20b", {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3-30b-a3b", {}),
    ("qwen3.5-35b-a3b", {"layer_types": ["linear_attention", "full_attention"]}),
]


def quantised_launches():
    """Returns the launches that read NF4 or FP8 in decoding and training, for the gate and up projection alone."""
    found = []
    with on_a_meta_gpu(found.append):
        for method in ("nf4", "fp8"):
            recipe = load_recipe("qwen3-30b-a3b-sft-24gb", [f"model.quantize={method}"])
            engine = meta_engine(recipe, num_hidden_layers=1)
            engine.sample([Request(np.arange(1), range(128))], Decoding(2, frozenset()))
            engine.forward_backward([Sample(np.arange(2049), np.arange(2049) > 2000)], lambda _, x: x.sum())
    width = 2 * engine.model.config.moe_intermediate_size
    return [
        launch
        for launch in found
        if "SCALE_RUNS" in launch.kwargs and width in map(launch.kwargs.get, ("IN", "OUT", "NUM_ROWS"))
    ]


@pytest.fixture(scope="module")
def launches():
    found = quantised_launches()
    with on_a_meta_gpu(found.append):
        for name, changes in RECIPES:
            engine = meta_engine(load_recipe(name, []), num_hidden_layers=2, **changes)
            for num_sequences in (128, 8):
                engine.sample([Request(np.arange(1000), range(num_sequences))], Decoding(2, frozenset()))
            engine.forward_backward(
                [Sample(np.arange(4097), np.arange(4097) > 4000)], lambda _, logprobs: logprobs.sum()
            )
    return found


def test_the_recipes_launch_every_kernel(launches):
    files = (ROOT / kernels.__name__.replace(".", "/")).glob("*.py")
    declared = sum(
        line.startswith("def ") and "_kernel(" in line for path in files for line in path.read_text().splitlines()
    )
    assert len({launch.kernel for launch in launches}) == declared


@pytest.mark.parametrize("chip", CHIPS)
def test_the_kernels_compile_within_shared_memory(chip, launches):
    target, kibibytes = CHIPS[chip]
    sources = {
        source.hash(): (source, options) for source, options in (launch.source_for(target) for launch in launches)
    }
    sizes = {}
    for source, options in sources.values():
        compiled = triton.compile(source, target=target, options=options)
        assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"].startswith(b"\x7fELF")
        sizes[source.fn.fn.__module__, source.name] = max(
            compiled.metadata.shared, sizes.get((source.fn.fn.__module__, source.name), 0)
        )
    print(chip, len(sources), sizes)
    assert max(sizes.values()) <= kibibytes * 1024, sizes
