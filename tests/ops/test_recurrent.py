"""The chunked scan against the recurrence's definition, and the tree of segments against each path alone."""

import pytest
import torch
from torch import nn

from lora_bridge.models.huggingface.recurrence import TreeRecurrence
from lora_bridge.ops import recurrent
from tests.devices import needs_gpu
from tests.ops.recurrences import scan_inputs, token_by_token
from tests.tiny_models import relative_error

# Segments that are shorter than the convolution, and one that is longer than a chunk.
LENGTHS = [5, 1, 2, 70, 1, 3]
PATHS = [[0], [0, 1], [0, 1, 2], [0, 3], [4], [4, 5]]
TREE = TreeRecurrence(LENGTHS, PATHS, torch.device("cpu"))
ROWS = torch.arange(sum(LENGTHS)).split(LENGTHS)


def leaves():
    generator, drawn = torch.Generator().manual_seed(0), []

    def draw(*shape):
        drawn.append(torch.randn(shape, generator=generator).requires_grad_())
        return drawn[-1]

    return draw, drawn


def assert_same_with_gradients(ours, expected, inputs):
    ours, expected = (torch.cat([x.flatten() for x in results]) for results in (ours, expected))
    assert relative_error(ours.detach(), expected.detach()) < 1e-5
    weights = torch.randn(len(ours), generator=torch.Generator().manual_seed(1))
    gradients = (torch.autograd.grad((x * weights).sum(), inputs, retain_graph=True) for x in (ours, expected))
    assert max(map(relative_error, *gradients)) < 1e-4


@pytest.mark.parametrize("has_beta", [True, False])
def test_the_scan_equals_a_loop_over_the_tokens(has_beta):
    lengths, (draw, drawn) = [3, 130, 64, 1, 65], leaves()
    inputs = scan_inputs(draw, sum(lengths), has_beta)
    initial = draw(len(lengths), *inputs.state_shape)
    assert_same_with_gradients(
        recurrent.scan(inputs, lengths, initial), token_by_token(inputs, lengths, initial), drawn
    )


def test_a_segments_state_comes_from_its_ancestors_alone():
    draw, drawn = leaves()
    inputs = scan_inputs(draw, sum(LENGTHS), has_beta=True)
    outputs, states = [], []
    for path in PATHS:
        rows = torch.cat([ROWS[segment] for segment in path])
        output, state = token_by_token(inputs.rows(rows), [len(rows)], torch.zeros(1, *inputs.state_shape))
        outputs.append(output[-LENGTHS[path[-1]] :])
        states.append(state)
    our_output, our_states = TREE.scan_to_states(inputs)
    assert_same_with_gradients([our_output, *our_states], [*outputs, *states], drawn)


def test_a_segments_convolution_sees_its_ancestors_alone():
    draw, drawn = leaves()
    x, conv = draw(sum(LENGTHS), 6), nn.Conv1d(6, 6, 4, groups=6, padding=3)
    expected = []
    for path, tail in zip(PATHS, TREE.last_inputs(conv, x), strict=True):
        own = x[torch.cat([ROWS[segment] for segment in path])]
        expected.append(conv(own.T).T[: len(own)][-LENGTHS[path[-1]] :])
        assert torch.equal(tail, torch.cat([torch.zeros(3, 6), own])[-3:])
    assert_same_with_gradients([TREE.convolve(0, conv, x)], expected, drawn)


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=needs_gpu)])
@pytest.mark.parametrize("has_beta", [True, False])
def test_flash_linear_attention_passes_its_check(has_beta, device):
    pytest.importorskip("fla")
    assert recurrent.FLA_SCAN.works(torch.device(device), torch.bfloat16, 16, 32, 128, 128, has_beta)
