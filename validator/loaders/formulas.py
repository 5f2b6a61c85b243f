"""The arithmetic in which the data files state a fact that depends on settings, such as `width // heads`.

It is a small part of Python's syntax. Formulas come only from the data files, never from a model.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Protocol


class Undetermined(Exception):
    """The formula has no value for these settings: it says `unknown`, or an operand is absent or of the wrong type."""


class Scope(Protocol):
    @property
    def functions(self) -> Mapping[str, Callable[..., Any]]: ...

    def value(self, name: str) -> Any:
        """Give the value of a name, which may have dots in it, or raise Undetermined."""


_Compiled = Callable[[Scope], Any]
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
}


def evaluate(formula: str, scope: Scope) -> Any:
    """Work out a formula, or raise Undetermined."""
    try:
        return _compiled(formula)(scope)
    except (ArithmeticError, TypeError, ValueError):
        raise Undetermined(formula) from None


@cache
def _compiled(formula: str) -> _Compiled:
    return _compile(ast.parse(formula, mode="eval").body)


def _compile(node: ast.expr) -> _Compiled:
    match node:
        case ast.Constant(constant):
            return lambda scope: constant
        case ast.Name() | ast.Attribute():
            name = ast.unparse(node)
            return lambda scope: scope.value(name)
        case ast.Subscript(array, index):
            name, position = ast.unparse(array), _compile(index)
            return lambda scope: scope.functions["item"](name, position(scope))
        case ast.BinOp(left, kind, right):
            return _applied(_OPERATORS[type(kind)], left, right)
        case ast.Compare(left, [comparison], [right]):
            return _applied(_OPERATORS[type(comparison)], left, right)
        case ast.UnaryOp(sign, operand):
            return _applied(_OPERATORS[type(sign)], operand)
        case ast.BoolOp(connective, operands):
            return _connected([_compile(operand) for operand in operands], decisive=isinstance(connective, ast.Or))
        case ast.IfExp():
            test, chosen, other = _compile(node.test), _compile(node.body), _compile(node.orelse)
            return lambda scope: chosen(scope) if test(scope) else other(scope)
        case ast.Call(ast.Name(function), arguments):
            parts = [_compile(argument) for argument in arguments]
            return lambda scope: scope.functions[function](*(part(scope) for part in parts))
    raise SyntaxError(f"no formula: {ast.unparse(node)}")


def _applied(function: Callable[..., Any], *operands: ast.expr) -> _Compiled:
    parts = [_compile(operand) for operand in operands]

    def apply(scope: Scope) -> Any:
        values = [part(scope) for part in parts]
        if function is operator.mul and not all(isinstance(value, int | float) for value in values):
            raise Undetermined  # a text times a number would allocate what a model file asks for
        return function(*values)

    return apply


def _connected(parts: list[_Compiled], *, decisive: bool) -> _Compiled:
    """Make `and` or `or`, which one operand can decide although another is undetermined."""

    def decide(scope: Scope) -> bool:
        is_open = False
        for part in parts:
            try:
                if bool(part(scope)) is decisive:
                    return decisive
            except Undetermined:
                is_open = True
        if is_open:
            raise Undetermined
        return not decisive

    return decide
