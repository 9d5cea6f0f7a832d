"""The error for a bad description, and the argument checks that raise it."""

import numbers
import operator
import reprlib
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np


class PlacementError(ValueError):
    """A mesh, placement or layout is not valid."""


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = _SHORT.maxtuple = 12


def brief(value: object) -> str:
    """Return a repr that is short enough for a one-line message."""
    try:
        return _SHORT.repr(value).replace("\n", " ")
    except ValueError:  # an int with more digits than Python will print
        return "a huge number"


def whole(value: Any, what: str, least: int | None = None) -> int:
    """Return `value` as an int. Bools and floats are refused, not rounded."""
    if isinstance(value, bool | np.bool_):
        raise PlacementError(f"{what} must be an integer, not {value}")
    try:
        number = operator.index(value)
    except TypeError:
        raise PlacementError(f"{what} must be an integer, not {brief(value)}") from None
    if least is not None and number < least:
        raise PlacementError(f"{what} must be at least {least}, not {brief(number)}")
    return number


def is_number(value: object) -> TypeGuard[float]:
    """Tell whether `value` is a real number, of Python or numpy. A bool is not taken for one."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_whole_number(value: object) -> TypeGuard[int]:
    """Tell whether `value` is an integer, of Python or numpy. A bool is not taken for one."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_sequence(value: object) -> bool:
    """Tell whether `value` is a list of things, which a string is not."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range)


def listed(value: Any, what: str) -> list[Any]:
    """Return the items of an ordered collection."""
    if not isinstance(value, str | bytes | Mapping | set | frozenset):
        try:
            return list(value)
        except TypeError:
            pass
    raise PlacementError(f"{what} must be a list or tuple, not {brief(value)}")


def keyed(value: Any, what: str) -> Mapping[Any, Any]:
    """Return an optional mapping argument, empty if it was left out."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise PlacementError(f"{what} must be a dict, not {brief(value)}")
    return value
