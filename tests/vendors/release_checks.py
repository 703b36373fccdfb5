"""Checks the `te` backend on one release of Transformer Engine. Each check runs in a process of its own."""

import functools
from unittest import mock

import torch

from lora_bridge.vendors.te_contract import fields_in_bytecode
from lora_bridge.vendors.te_gemm import DirectGemm, PublicGemm, import_grouped_linear, installed_arguments
from tests.vendors import gemms
from tests.vendors.gemms import te_gemm


def check_direct_call_equals_the_loop():
    with gemms.caught_warnings() as messages:
        assert isinstance(te_gemm(), DirectGemm), te_gemm()
        gemms.assert_equals_loop_everywhere(te_gemm)
        gemms.assert_trains(te_gemm())
    assert not messages
    assert not installed_arguments().defaulted


def check_public_module_equals_the_loop():
    public = PublicGemm(import_grouped_linear().GroupedLinear, "this check asks for it")
    random_state = torch.get_rng_state()
    gemms.assert_equals_loop_everywhere(lambda dtype: public)
    gemms.assert_trains(public)
    assert torch.equal(torch.get_rng_state(), random_state)


def check_fp8_autocast_leaves_adapters_in_high_precision():
    def chosen_on_first_use(*operands):
        assert isinstance(te_gemm(), DirectGemm), te_gemm()
        return te_gemm()(*operands)

    for gemm in (
        chosen_on_first_use,
        PublicGemm(import_grouped_linear().GroupedLinear, "this check asks for it"),
    ):
        gemms.assert_equals_loop(gemm, around=gemms.fp8_autocast)


def check_arguments_are_those_of_the_public_module():
    """A wrong flag can leave a CPU's numbers right, so each value is compared with what TE itself passes."""
    grouped_linear, counts = import_grouped_linear(), [3, 0, 2]
    layer = grouped_linear.GroupedLinear(3, 8, 16, bias=False, device="cpu")
    x = torch.ones(5, 8, requires_grad=True)
    function = grouped_linear._GroupedLinear
    with mock.patch.object(function, "apply", wraps=function.apply) as apply:
        layer(x, counts)
    arguments = installed_arguments()
    theirs = _by_name(arguments.contract, apply.call_args.args)
    ours = _by_name(arguments.contract, arguments.for_call(x, list(layer.parameters()), counts))
    for unused_without_fp8_or_delay in ("module", "wgrad_store"):
        theirs.pop(unused_without_fp8_or_delay, None), ours.pop(unused_without_fp8_or_delay, None)
    assert ours == theirs, {name: (ours[name], theirs[name]) for name in ours if ours[name] != theirs[name]}


def check_bytecode_gives_the_same_fields_as_source():
    contract = installed_arguments().contract
    expected = contract.fields if contract.read_from == "source" else ()
    assert contract.read_from != "bytecode"
    assert fields_in_bytecode(import_grouped_linear()._GroupedLinear.forward) == expected


def _by_name(contract, arguments):
    named = dict(zip(contract.parameters, arguments, strict=False), tensors=arguments[len(contract.parameters) :])
    if contract.bundle:
        bundle = named.pop(contract.bundle)
        values = map(functools.partial(getattr, bundle), contract.fields) if contract.bundle_class else bundle
        named.update(zip(contract.fields, values, strict=True))
    return {name: _comparable(value) for name, value in named.items()}


def _comparable(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.tolist()
    return [_comparable(item) for item in value] if isinstance(value, list | tuple) else value
