"""Work out the formulas in a family's file, such as "head_dim or hidden // heads"."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.GtE: operator.ge,
}


def evaluate(formula: str, values: Mapping[str, Any]) -> int | None:
    """Return a formula's value, or None if it needs a number that `values` lacks.

    >>> evaluate("head_dim or hidden // heads", {"hidden": 64, "heads": 4})
    16
    >>> evaluate("2 * ffn", {}) is None
    True
    """
    return _value(_parsed(formula), values)


@cache
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _value(node: ast.expr, values: Mapping[str, Any]) -> int | None:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            found = values.get(name)
            return int(found) if isinstance(found, int) and found >= 0 else None
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            found = _value(operand, values)
            return None if found is None else int(not found)
        case ast.BoolOp(op=op, values=operands):
            for operand in operands:
                if bool(found := _value(operand, values)) == isinstance(op, ast.Or):
                    break
            return found
        case ast.Compare(left=left, ops=[ast.In()], comparators=[ast.Name(id=name)]):
            listed = values.get(name)
            return int(isinstance(listed, list | tuple) and _value(left, values) in listed)
        case (
            ast.BinOp(left=left, op=sign, right=right)
            | ast.Compare(left=left, ops=[sign], comparators=[right])
        ):
            first, second = _value(left, values), _value(right, values)
            divides = isinstance(sign, ast.FloorDiv | ast.Mod)
            if first is None or second is None or (divides and not second):
                return None
            return int(_OPERATORS[type(sign)](first, second))
    raise ValueError(f"a family's formula cannot have {ast.unparse(node)}")
