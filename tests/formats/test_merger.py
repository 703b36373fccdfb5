"""The merger on tensors that arrive one by one, as they do from Megatron-Bridge."""

import pytest
import torch

from lora_bridge import UserError
from lora_bridge.families import family_of
from lora_bridge.formats.merger import Merger
from tests.formats.adapters import adapted, update

EXPERTS = "model.layers.0.mlp.experts"


def change(merger, key, shape):
    tensor = torch.zeros(shape)
    merger.add_update(key, tensor)
    return tensor


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe_square"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_that_is_not_square_shows_its_own_orientation(name, transposed):
    model, weights = adapted(name)
    key = f"{EXPERTS}.gate_up_proj"
    expected = update(weights[key]).mT if transposed else update(weights[key])
    torch.testing.assert_close(change(Merger(weights, family_of(model.config)), key, expected.shape), expected)


@pytest.mark.parametrize(
    ("name", "sibling_shape", "transposed"),
    [
        ("gpt_oss", None, True),
        ("qwen3_moe_square", None, False),
        ("gpt_oss", (4, 64, 32), False),
        ("qwen3_moe_square", (4, 32, 64), True),
    ],
)
def test_a_square_stack_follows_the_checkpoints_other_stacks_or_else_the_family(name, sibling_shape, transposed):
    model, weights = adapted(name)
    key = f"{EXPERTS}.down_proj"
    projections = [factors.projection for factors in weights.values()]
    shapes = sibling_shape and {f"{EXPERTS}.gate_up_proj": sibling_shape}
    merger = Merger({key: weights[key]}, family_of(model.config), projections, shapes)
    expected = update(weights[key]).mT if transposed else update(weights[key])
    torch.testing.assert_close(change(merger, key, (4, 32, 32)), expected)
    assert not change(merger, f"{EXPERTS}.gate_up_proj", (4, 64, 32)).any()


def test_a_tensor_of_another_shape_is_refused():
    model, weights = adapted("qwen3_moe")
    with pytest.raises(UserError, match=r"it is \[32, 20\], not \[1, 20, 32\]"):
        change(Merger(weights, family_of(model.config)), f"{EXPERTS}.1.up_proj.weight", (32, 20))
