"""What a step of the gpt-oss-20b recipe costs on a GPU, counted at real size. `pytest -s` prints the counts."""

import gc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

from lora_bridge.data.sample import Sample
from lora_bridge.engines.protocol import Scoring
from lora_bridge.recipe import load_recipe
from lora_bridge.sampling.protocol import Decoding, Request
from tests.sampling.counting import meta_engine, on_a_meta_gpu
from tests.sampling.recording import record_in_place_of_graphs


@pytest.fixture(scope="module")
def step():
    """Counts a step after the first, in which every prompt is as long as is allowed and every answer is too."""
    recipe, found = load_recipe("gpt-oss-20b", []), SimpleNamespace(num_replays=0)
    prompt_length, limit = recipe.data.max_length, recipe.rollout.max_new_tokens
    random = np.random.default_rng(0)

    def count_one_step(decode_step):
        decode_step()
        launches, moved, waits = Counter(counts.launches), Counter(counts.bytes), counts.host_waits
        decode_step()
        found.launches, found.bytes = counts.launches - launches, counts.bytes - moved
        assert counts.host_waits == waits
        return lambda: setattr(found, "num_replays", found.num_replays + 1)

    with pytest.MonkeyPatch.context() as patch, on_a_meta_gpu() as counts:
        graphs = record_in_place_of_graphs(patch, count_one_step)
        engine = meta_engine(recipe)
        gc.collect()
        counts.peak_bytes = counts.live_bytes  # leaves out the start-up

        def learn(length):
            supervised = np.arange(length + prompt_length) >= prompt_length
            samples = [
                Sample(random.integers(1000, size=len(supervised)), supervised)
                for _ in range(recipe.train.micro_batch_size)
            ]
            engine.forward_backward(samples, lambda _, logprobs: logprobs.sum(), Scoring(entropy=True))
            engine.optim_step(1e-5)

        learn(limit)
        # The optimizer's moments exist only from now on, but are there during all later steps.
        moments = 2 * sum(parameter.nbytes for parameter in engine.model.parameters() if parameter.requires_grad)
        found.learning_peak = counts.peak_bytes + moments
        found.resident = counts.peak_bytes = counts.live_bytes
        counts.host_waits = 0
        requests = [
            Request(random.integers(1000, size=prompt_length), range(recipe.grpo.group_size))
            for _ in range(recipe.train.batch_size)
        ]
        groups = engine.sample(requests, Decoding(limit, frozenset([200002, 200012]), record_routes=False))
        found.sampling_peak, found.host_waits, found.left_over = (
            counts.peak_bytes,
            counts.host_waits,
            counts.live_bytes - found.resident,
        )
    assert [len(completion.token_ids) for group in groups for completion in group] == [4096] * 128
    assert len(graphs) == 1
    return found


def test_a_decode_step_has_few_launches_and_moves_little(step):
    """128 sequences of 2,048 tokens."""
    print(f"\n{step.launches.total()} launches, {step.bytes.total() / 1e9:.2f} GB")
    for name, num_bytes in step.bytes.most_common(12):
        print(f"  {name:<30}{step.launches[name]:>4}{num_bytes / 1e9:>7.2f} GB")
    assert step.launches.total() <= 600
    assert 20e9 < step.bytes.total() <= 26e9  # the weights, the adapter and the keys alone are over 20 GB


def test_the_host_seldom_waits_for_the_device(step):
    print(f"\n{step.host_waits} host waits in {step.num_replays} steps")
    assert 4095 <= step.num_replays <= 4100
    assert 0 < step.host_waits <= 4096 / 8


def test_a_whole_step_peaks_under_36_gb_and_gives_the_cache_back(step):
    print({name: f"{getattr(step, name) / 1e9:.1f} GB" for name in ("resident", "sampling_peak", "learning_peak")})
    assert step.resident > 19e9
    assert step.resident + 12e9 < step.sampling_peak < 36e9
    assert step.resident < step.learning_peak < 36e9
    assert step.left_over < 1e6


@pytest.mark.slow
def test_a_hybrids_decode_step_never_waits_and_updates_its_states_in_place():
    """Four layers of Qwen3.5-35B-A3B, of which three are recurrent, and 128 sequences."""
    moved = []

    def count_one_step(decode_step):
        decode_step()
        before, waits = Counter(counts.bytes), counts.host_waits
        decode_step()
        moved.append(counts.bytes - before)
        assert counts.host_waits == waits
        return lambda: None

    layer_types = [*["linear_attention"] * 3, "full_attention"]
    with pytest.MonkeyPatch.context() as patch, on_a_meta_gpu() as counts:
        record_in_place_of_graphs(patch, count_one_step)
        engine = meta_engine(load_recipe("qwen3.5-35b-a3b", []), num_hidden_layers=4, layer_types=layer_types)
        engine.sample([Request(np.arange(100), range(128))], Decoding(3, frozenset()))
    (step_bytes,) = moved
    print(step_bytes.most_common(8))
    state_bytes = 3 * 128 * 32 * 128 * 128 * 4
    assert step_bytes["recurrent.step_kernel"] > state_bytes
    assert step_bytes["index_select"] + step_bytes["index_copy_"] < 0.2 * state_bytes
