"""An adapter that would learn nothing is never trained in silence."""

import warnings

import pytest
import torch.nn.functional as F

from lora_bridge import LoraSpec, inject
from tests.engines.tiny_engines import tiny_engine
from tests.tiny_models import ragged_samples, sft_loss, tiny_model

SAMPLES = ragged_samples(2)


def test_the_first_step_names_a_layer_whose_weight_the_model_reads_itself():
    engine = tiny_engine("llama", LoraSpec(rank=2, targets=["all-linear", "embeddings", "head"]), recompute=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The adapters on")
        engine.forward_backward(SAMPLES, sft_loss(SAMPLES))
    mlp = engine.model.model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.gate_proj(x) * F.linear(x, mlp.up_proj.weight))
    with pytest.warns(UserWarning, match=r"The adapters on model.layers.\*.mlp.up_proj get no gradient"):
        engine.forward_backward(SAMPLES, sft_loss(SAMPLES))


def test_inject_warns_of_mambas_time_step_projection():
    with pytest.warns(UserWarning, match="An adapter on dt_proj does nothing"):
        inject(tiny_model("mamba", state_size=4), LoraSpec(rank=2, targets=["in_proj", "dt_proj"]))
