"""Reads how the installed Transformer Engine (TE) wants its private `_GroupedLinear` to be called.

The call changes with most releases and with each vendor's fork. Neither a version number nor the number of fields
identifies its form, so the names are read from the build itself.
"""

import ast
import dataclasses
import dis
import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import Any, Literal

_TUPLE_PARAMETER = "non_tensor_args"


@dataclass(frozen=True)
class Contract:
    """Describes one build's `_GroupedLinear.forward(ctx, *parameters, *weights, *biases)`.

    Some builds pack most arguments into one parameter, a tuple or a dataclass. `bundle` is then that parameter's name,
    and `fields` are the names inside it.
    """

    parameters: tuple[str, ...]
    bundle: str | None
    fields: tuple[str, ...]
    # None when the bundle is a tuple.
    bundle_class: type | None
    read_from: Literal["signature", "source", "bytecode", "dataclass"]
    # Whether the tokens per expert, `m_splits`, go in a tensor and not a list.
    splits_are_tensor: bool
    # The default values of the parameters of the public `GroupedLinear.forward`.
    public_defaults: Mapping[str, Any]

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the name of every parameter and bundled field that needs a value."""
        return (*(name for name in self.parameters if name != self.bundle), *self.fields)


def read_contract(grouped_linear: ModuleType) -> Contract:
    """Reads the contract from TE's `pytorch.module.grouped_linear`. Raises if it has none of the known forms."""
    forward = inspect.unwrap(grouped_linear._GroupedLinear.forward)
    _, *parameters = (p for p in inspect.signature(forward).parameters.values() if p.kind != p.VAR_POSITIONAL)
    public = inspect.signature(grouped_linear.GroupedLinear.forward).parameters
    annotations = {parameter.name: parameter.annotation for parameter in parameters}
    contract = Contract(
        parameters=tuple(annotations),
        bundle=None,
        fields=(),
        bundle_class=None,
        read_from="signature",
        splits_are_tensor="Tensor" in str(annotations.get("m_splits")),
        public_defaults={name: p.default for name, p in public.items() if p.default is not p.empty},
    )
    if _TUPLE_PARAMETER in annotations:
        if fields := fields_in_source(forward):
            return dataclasses.replace(contract, bundle=_TUPLE_PARAMETER, fields=fields, read_from="source")
        if fields := fields_in_bytecode(forward):
            return dataclasses.replace(contract, bundle=_TUPLE_PARAMETER, fields=fields, read_from="bytecode")
        raise LookupError(f"_GroupedLinear.forward does not unpack {_TUPLE_PARAMETER} into plain names")
    for name, annotation in annotations.items():
        kind = vars(grouped_linear).get(annotation) if isinstance(annotation, str) else annotation
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            fields = tuple(field.name for field in dataclasses.fields(kind) if field.init)
            return dataclasses.replace(contract, bundle=name, fields=fields, bundle_class=kind, read_from="dataclass")
    return contract


def fields_in_source(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names in the statement `a, b, ... = non_tensor_args`, or () if it or the source is missing."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, SyntaxError):
        return ()
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], ast.Name(value)) if value == _TUPLE_PARAMETER:
                names = tuple(target.id for target in targets if isinstance(target, ast.Name))
                return names if len(names) == len(targets) else ()
    return ()


def fields_in_bytecode(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Finds the names that `non_tensor_args` is unpacked into from the bytecode, for builds that ship no source.

    It reads the store instructions after the unpacking, since `co_varnames` would miss names that closures use.
    """
    steps = _single_steps(forward)
    for index, ((load, loaded), (unpack, count)) in enumerate(pairwise(steps)):
        if load.startswith("LOAD_") and loaded == _TUPLE_PARAMETER and unpack == "UNPACK_SEQUENCE":
            stores = steps[index + 2 : index + 2 + count]
            if all(operation in ("STORE_FAST", "STORE_DEREF") for operation, _ in stores):
                return tuple(name for _, name in stores)
    return ()


def _single_steps(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """Returns a function's bytecode as (operation, argument) pairs, splitting those that Python 3.13 fuses."""
    steps: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("STORE_FAST_STORE_FAST", "STORE_FAST_LOAD_FAST"):
            operations = "STORE_FAST", instruction.opname.removeprefix("STORE_FAST_")
            steps += zip(operations, instruction.argval, strict=True)
        elif instruction.opname not in ("EXTENDED_ARG", "NOP"):
            steps.append((instruction.opname, instruction.argval))
    return steps
