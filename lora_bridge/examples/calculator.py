"""A calculator for `grpo.tools`. It walks the expression's syntax tree, so it can run nothing but arithmetic."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_MAX_BITS = 10_000
# As a fraction, a year of compound interest would fill the model's context.
_MAX_DENOMINATOR = 10**20
_FUNCTIONS = ("sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil", "gcd", "lcm", "comb", "perm", "factorial")
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculate(expression: str) -> str:
    """Evaluates an arithmetic expression. Whole numbers and fractions stay exact.

    Args:
        expression: Numbers with + - * / // % ** and brackets, pi, e, and sqrt, exp, log, sin, cos, tan, floor, ceil,
            gcd, lcm, comb, perm and factorial. For example: comb(10, 3) * 2**5 / 7
    """
    value = _value_of(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    if isinstance(value, Fraction) and value.denominator <= _MAX_DENOMINATOR:
        return f"{value} = {float(value):.12g}"
    return f"{float(value):.12g}" if isinstance(value, float | Fraction) else str(value)


def _value_of(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            value: Any = Fraction(str(number))
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value_of(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_value_of(left), _value_of(right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            values = list(map(_value_of, arguments))
            if name in ("comb", "perm", "factorial") and values and values[-1] > _MAX_BITS:
                raise OverflowError("the result is too large")
            value = getattr(math, name)(*values)
        case _:
            raise ValueError(f"{ast.unparse(node)} is not arithmetic")
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else value


def _divide(left: Any, right: Any) -> Any:
    return (Fraction(left) if isinstance(left, int) else left) / right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, float):  # It cannot grow without bound.
        return base**exponent
    exact = Fraction(base)
    if abs(exponent) * math.log2(max(abs(exact.numerator), exact.denominator)) > _MAX_BITS:
        raise OverflowError("the result is too large")
    return exact**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
