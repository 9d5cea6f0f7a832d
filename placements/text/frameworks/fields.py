"""Pick single fields out of a printout, whatever surrounds them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from placements.dtypes import as_dtype
from placements.errors import PlacementError, brief
from placements.limits import MAX_RANKS
from placements.placement import Placement
from placements.reading import check_ndim
from placements.text.description import Lengths
from placements.text.notation import placement_list
from placements.text.tokens import Group, Tokens, Value, unquoted

_BOOLS = ("i1", "b", "b8")  # MLIR's, Paddle's and PyTorch's


def after(label: str, text: str) -> Tokens | None:
    """Return the tokens after a pattern, which may occur once outside quotes."""
    matches = re.finditer(label, unquoted(text))
    first = next(matches, None)
    if first and next(matches, None):
        raise PlacementError(f"{brief(first[0].strip())} occurs twice; pass one layout at a time")
    return Tokens(text, first.end()) if first else None


def items(value: Value, what: str) -> list[Value]:
    """Return what a bracket holds."""
    if not isinstance(value, Group):
        raise PlacementError(f"{what} must be in brackets, and {brief(value)} is not")
    return value.items


def whole_numbers(value: Value, what: str) -> list[int]:
    """Return the integers in a bracket."""
    found = items(value, what)
    if not all(isinstance(item, int) for item in found):
        raise PlacementError(f"{what} must be a list of whole numbers")
    return [item for item in found if isinstance(item, int)]


def number_list(text: str, what: str) -> list[int]:
    """Read `0,1,2`, which may be long, much faster than token by token."""
    if text.count(",") > MAX_RANKS:
        raise PlacementError(f"{what} are past the limit, {MAX_RANKS} numbers")
    if not re.fullmatch(r"\s*+(?:[0-9]{1,18}+\s*+(?:,\s*+|\Z))*+", text):
        raise PlacementError(f"{what} must be whole numbers with commas, not {brief(text)}")
    return list(map(int, text.replace(",", " ").split()))


def placements_field(text: str) -> list[Placement] | None:
    """Read `placements=(...)` or `placements:[...]`."""
    tokens = after(r"\bplacements\s*+[:=]", text)
    return placement_list(items(tokens.value(), "the placements")) if tokens else None


def printed_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype for any framework's short name."""
    name = name.strip().lower()
    name = {"complex<f32>": "c64", "complex<f64>": "c128"}.get(name, name)
    return as_dtype("bool" if name in _BOOLS else re.sub(r"^([su])i(?=[0-9])", r"\1", name))


def tensor_type(text: str) -> tuple[Lengths | None, np.dtype[Any] | None]:
    """Read the shape and dtype of an MLIR or PIR `tensor<8x6xf32>`, if the text has just one."""
    pattern = r"tensor<((?:(?:[0-9]{1,30}|-1|\?)x)*+)(complex<\w++>|\w++)"
    types = set(re.findall(pattern, unquoted(text)))
    if len(types) != 1:
        return None, None
    lengths, dtype = types.pop()
    shape = [None if n in ("?", "-1") else int(n) for n in lengths.split("x")[:-1]]
    return checked_lengths(shape), printed_dtype(dtype)


def checked_lengths(shape: Sequence[int | None]) -> Lengths:
    """Refuse a shape of too many dims before anything is done for each."""
    check_ndim(len(shape))
    return tuple(shape)
