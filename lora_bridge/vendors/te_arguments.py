"""Supplies every argument that Transformer Engine's grouped linear has ever had, for a matmul without bias or FP8.

Shapes: T tokens; I input features.
"""

from typing import Any

import torch
from torch import Tensor

from lora_bridge.vendors.te_contract import Contract

_NONE = (
    "backward_override",
    "delayed_scaling_input_quantizer",
    "dgrad_out",
    "fp8_recipe",
    "is_first_microbatch",
    "module",  # read only to cache FP8 weights
    "out",
    "skip_fp8_weight_update",
    "unsafe_requantization_input_quantizer",
    "wgrad_store",  # read only to delay the weight gradient
)
_FALSE = (
    "cache_weight",
    "cpu_offloading",
    "debug",
    "fp8",
    "fp8_calibration",
    "fuse_wgrad_accumulation",
    "save_original_input",
    "sequence_parallel",
    "single_grouped_bias",
    "single_grouped_weight",
    "use_bias",
    "use_grouped_tensor",
    "use_grouped_tensor_path",
)
_ROCM = {"m_splits_tensor": None, "actual_m_splits": None, "unpad_output": False}
_CONSTANTS: dict[str, Any] = {**dict.fromkeys(_NONE), **dict.fromkeys(_FALSE, False), **_ROCM}

_NONE_PER_EXPERT = (
    "grad_input_quantizers",
    "grad_output_quantizers",
    "grad_weight_quantizers",
    "input_quantizers",
    "output_quantizers",
    "weight_quantizers",
    "weight_workspaces",
)
_FROM_CALL = (
    "activation_dtype",
    "biases",
    "inp",
    "input_requires_grad",
    "is_grad_enabled",
    "m_splits",
    "num_gemms",
    "weights",
    "weights_requires_grad",
)


class Arguments:
    """Builds the arguments for one build's `_GroupedLinear`, by looking up each name in its `Contract`.

    Of the names that are new to this module, `defaulted` take their default from TE's public `GroupedLinear`, and
    `unknown` have none. While any is unknown, `for_call` cannot be used.
    """

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        known = {*_CONSTANTS, *_NONE_PER_EXPERT, *_FROM_CALL}
        new = [name for name in contract.names if name not in known]
        self.defaulted = {name: contract.public_defaults[name] for name in new if name in contract.public_defaults}
        self.unknown = tuple(name for name in new if name not in self.defaulted)
        self._constants = _CONSTANTS | self.defaulted
        self._tensor_splits = ["m_splits"] if contract.splits_are_tensor else []
        # In upstream's dataclass this is the splits themselves. On ROCm it is an optional keyword for a Triton kernel.
        if contract.bundle_class and "m_splits_tensor" not in contract.public_defaults:
            self._tensor_splits.append("m_splits_tensor")

    def for_call(self, x_TI: Tensor, weights: list[Tensor], counts: list[int]) -> list[Any]:
        """Returns the positional arguments of `_GroupedLinear.apply`. `counts` are the tokens of each expert."""
        biases = [x_TI.new_empty(0)] * len(weights)
        values = self._constants | {name: [None] * len(weights) for name in _NONE_PER_EXPERT}
        values.update(
            activation_dtype=x_TI.dtype,
            biases=biases,
            inp=x_TI,
            input_requires_grad=x_TI.requires_grad,
            is_grad_enabled=torch.is_grad_enabled(),
            m_splits=counts,
            num_gemms=len(weights),
            weights=weights,
            weights_requires_grad=weights[0].requires_grad,
        )
        for name in self._tensor_splits:
            values[name] = torch.tensor(counts, dtype=torch.int64, device="cpu")

        contract = self.contract
        if contract.bundle and contract.bundle_class:
            values[contract.bundle] = contract.bundle_class(**{name: values[name] for name in contract.fields})
        elif contract.bundle:
            values[contract.bundle] = tuple(values[name] for name in contract.fields)
        return [*(values[name] for name in contract.parameters), *weights, *biases]
