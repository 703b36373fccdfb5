"""Imitates MindSpeed 0.15's layers, with the attributes that its source gives them. The matmuls are plain torch."""

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import nn


class _BrokenRepr(nn.Module):
    def __repr__(self):
        return f"{self.in_features}"  # like megatron-core's wrappers, it reads what only TE's layers have


class LayerNormColumnLinear(_BrokenRepr):
    """Has global sizes, `parallel_group`, and no way to get the norm's output."""

    def __init__(self, layer):
        super().__init__()
        self.config, self.parallel_mode = layer.config, "column"
        self.parallel_group = parallel_state.get_tensor_model_parallel_group()
        self.sequence_parallel = self.config.sequence_parallel
        self.input_size, self.output_size = layer.in_features, layer.out_features * self.parallel_group.size()
        self.weight, self.layer_norm_weight = layer.weight, layer.layer_norm_weight
        self.bias = layer.bias if layer.use_bias else None

    def _rmsnorm(self, x):
        return F.rms_norm(x, x.shape[-1:], self.layer_norm_weight, self.config.layernorm_epsilon)

    def forward(self, inp):
        gather = tensor_parallel.gather_from_sequence_parallel_region
        exchange = gather if self.sequence_parallel else tensor_parallel.copy_to_tensor_model_parallel_region
        return F.linear(exchange(self._rmsnorm(inp)), self.weight, self.bias), None


class GroupedLinear(_BrokenRepr):
    """Has no `is_expert` and no group; it multiplies by a list of its weights that it keeps aside."""

    def __init__(self, layer, parallel_mode):
        super().__init__()
        self.config, self.num_gemms, self.parallel_mode = layer.config, layer.num_gemms, parallel_mode
        self.input_size, self.output_size, self.use_bias = layer.in_features, layer.out_features, False
        self.tp_size, self.tp_group = 1, None
        self.total_weight = [getattr(layer, f"weight{index}") for index in range(self.num_gemms)]
        for index, weight in enumerate(self.total_weight):
            self.register_parameter(f"weight{index}", weight)

    def forward(self, x, m_splits):
        return torch.cat([run @ w.T for run, w in zip(x.split(m_splits), self.total_weight, strict=True)]), None


class DuplicatedLinear(_BrokenRepr):
    """Has no `parallel_mode`, a per-partition size although it is whole, and `bias` as a flag."""

    def __init__(self, config, input_size, output_size):
        super().__init__()
        self.config, self.sequence_parallel, self.bias = config, config.sequence_parallel, False
        self.input_size, self.output_size, self.output_size_per_partition = input_size, output_size, output_size
        self.weight = nn.Parameter(torch.empty(output_size, input_size))

    def forward(self, x):
        return F.linear(x, self.weight), None


def swap_in(chunk):
    """Replaces TE's layers by what MindSpeed builds in their place."""
    for layer in chunk.decoder.layers:
        attention, mlp = layer.self_attention, layer.mlp
        attention.linear_qkv = LayerNormColumnLinear(attention.linear_qkv)
        attention.linear_proj = _native_row(attention.linear_proj)
        if hasattr(mlp, "experts"):
            mlp.experts.linear_fc1 = GroupedLinear(mlp.experts.linear_fc1, "column")
            mlp.experts.linear_fc2 = GroupedLinear(mlp.experts.linear_fc2, "row")
        else:
            mlp.linear_fc1, mlp.linear_fc2 = LayerNormColumnLinear(mlp.linear_fc1), _native_row(mlp.linear_fc2)
    return chunk


def _native_row(layer):
    native = tensor_parallel.RowParallelLinear(
        layer.in_features * layer.tp_size,
        layer.out_features,
        config=layer.config,
        init_method=None,
        bias=False,
        input_is_parallel=True,
        skip_bias_add=True,
    )
    native.weight = layer.weight
    return native
