"""Compares single layers, on two ranks and outside any model, with the same layer whose weight is W + s·B·A."""

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import TELinear
from megatron.core.transformer import MegatronModule, TransformerConfig

from lora_bridge import LoraSpec, adapters_disabled, inject
from lora_bridge.adapters.transfer import collect_weights
from lora_bridge.distributed import collective_device
from lora_bridge.engines.megatron.loading import start_parallel_state
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.models.adapted import adapters_of
from tests.engines.megatron import mindspeed
from tests.tiny_models import randomise_b, relative_error

IN, OUT, SPLITS = 16, 24, [5, 0, 3]


class _OneGroupedWeight(torch.nn.Module):
    """TE's single grouped weight is a tensor subclass that needs its CUDA extension; this has its attributes."""

    def __init__(self):
        super().__init__()
        self.num_gemms, self.in_features, self.out_features, self.use_bias = len(SPLITS), IN, OUT, False
        self.weight = torch.nn.Parameter(torch.empty(len(SPLITS), OUT, IN))

    def forward(self, inp, m_splits):
        return torch.cat([run @ weight.T for run, weight in zip(inp.split(m_splits), self.weight, strict=True)])


def compare_bare_layers():
    start_parallel_state(MegatronSettings(tp=2))
    config = TransformerConfig(
        num_layers=1, hidden_size=IN, num_attention_heads=2, tensor_model_parallel_size=2, sequence_parallel=True
    )
    options = {"config": config, "init_method": torch.nn.init.zeros_, "skip_bias_add": True}
    makers = {
        "Linear": lambda: te.Linear(IN, OUT, device="cpu"),
        "Linear-return_bias": lambda: te.Linear(IN, OUT, return_bias=True, device="cpu"),
        "LayerNormLinear": lambda: te.LayerNormLinear(IN, OUT, device="cpu"),
        "LayerNormLinear-returns_all": lambda: te.LayerNormLinear(
            IN, OUT, return_bias=True, return_layernorm_output=True, zero_centered_gamma=True, device="cpu"
        ),
        "GroupedLinear": lambda: te.GroupedLinear(len(SPLITS), IN, OUT, device="cpu"),
        "GroupedLinear-one_weight": _OneGroupedWeight,
        "duplicated": lambda: TELinear(
            IN, OUT, parallel_mode="duplicated", bias=True, skip_weight_param_allocation=False, **options
        ),
        "duplicated-mindspeed": lambda: mindspeed.DuplicatedLinear(config, IN, OUT),
    }
    return {name: _compare(make, config) for name, make in makers.items()}


def _filled(make):
    layer, generator = make(), torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator))
    return layer.to(collective_device())


def _compare(make, config):
    model, merged = MegatronModule(config), _filled(make)
    model.layer = _filled(make)
    (factors,) = randomise_b(inject(model, LoraSpec(rank=3, alpha=5))).values()
    is_grouped, is_duplicated = hasattr(merged, "num_gemms"), hasattr(merged, "config")
    arguments = (SPLITS,) if is_grouped else ()
    # A duplicated layer under sequence parallelism sees other tokens on each rank.
    generator = torch.Generator().manual_seed(1 + dist.get_rank() * is_duplicated)
    x = torch.randn(sum(SPLITS), IN, generator=generator).to(collective_device())
    with adapters_disabled(model), torch.no_grad():
        disabled_error = relative_error(_first(model.layer(x, *arguments)), _first(merged(x, *arguments)))

    weights = [p for name, p in merged.named_parameters() if name.startswith("weight")]
    delta = (factors.plan.scale * factors.b @ factors.a).to(x.device)
    for weight, part in zip(weights, delta if len(weights) > 1 else [delta], strict=True):
        weight.data += part
    results, inputs = [], [x.clone().requires_grad_() for _ in range(2)]
    for layer, each in zip((model.layer, merged), inputs, strict=True):
        results.append(layer(each, *arguments))
        _first(results[-1]).sin().sum().backward()

    weight_gradient = torch.stack([weight.grad for weight in weights]).squeeze(0)
    if is_duplicated:
        dist.all_reduce(weight_gradient, group=parallel_state.get_tensor_model_parallel_group())
    weight_gradient = factors.plan.scale * weight_gradient.cpu()
    (gradients,) = collect_weights(adapters_of(model), sharded=False, value_of=lambda p: p.grad).values()
    errors = [
        disabled_error,
        relative_error(*map(_first, results)),
        relative_error(inputs[0].grad, inputs[1].grad),
        relative_error(gradients.a, factors.b.mT @ weight_gradient),
        relative_error(gradients.b, weight_gradient @ factors.a.mT),
    ]
    return {"error": max(errors), "same_form": _form(results[0]) == _form(results[1]), "repr": repr(model.layer)}


def _first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def _form(result):
    return [_form(part) for part in result] if isinstance(result, tuple) else getattr(result, "shape", None)
