"""What ranks tell each other, as JSON. Unlike a pickle, a message cannot make its reader run code.

A list comes back as a tuple. A value of one of the few types below is an object with one key:

>>> encoded({"digest": b"\\xff", "shape": [2, 3]})
b'{"digest":{"$bytes":"ff"},"shape":[2,3]}'
>>> decoded(_)
{'digest': b'\\xff', 'shape': (2, 3)}
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from placements import Layout, PlacementError, parse_layout
from placements.dtypes import as_dtype
from planner.errors import PlanError
from planner.model.live.copies import Checksum
from planner.model.live.held import Held
from planner.model.live.shares import Share
from planner.model.pieces import Piece, StoredArray
from planner.model.sync.flows import Problem

_RECORDS = (Checksum, Held, Piece, Problem, Share, StoredArray)
_READERS: dict[str, Callable[..., Any]] = {
    "$bytes": bytes.fromhex,
    "$dtype": as_dtype,
    "$Layout": lambda it: parse_layout(it[0], mesh=it[1], shape=it[2], dtype=it[3]),
    **{f"${kind.__name__}": kind._make for kind in _RECORDS},
}


def encoded(value: Any) -> bytes:
    """Return a value as JSON. The keys of its dicts are strings."""
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def decoded(data: bytes | bytearray) -> Any:
    """Return the value that `encoded` was given."""
    try:
        return _typed(json.loads(data))
    except (ValueError, TypeError, LookupError, RecursionError, PlacementError) as error:
        raise PlanError(f"a message from another rank cannot be read: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [it if type(it) is int else _plain(it) for it in value]
        return {f"${type(value).__name__}": items} if isinstance(value, _RECORDS) else items
    if isinstance(value, dict):
        return {key: _plain(it) for key, it in value.items()}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, np.dtype):
        return {"$dtype": value.name}
    if isinstance(value, Layout):
        return {"$Layout": [str(value), str(value.mesh), value.shape, value.dtype.name]}
    return value


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return tuple([it if type(it) is int else _typed(it) for it in value])
    if not isinstance(value, dict):
        return value
    found = {key: _typed(it) for key, it in value.items()}
    if len(found) == 1 and (tag := next(iter(found))) in _READERS:
        return _READERS[tag](found[tag])
    return found


def document_text(document: Mapping[str, Any]) -> str:
    """Return a config or a table of rules as text, so that its lists stay lists in a message."""
    return json.dumps(document, default=lambda it: dict(it) if isinstance(it, Mapping) else str(it))


def without_repeats(tensors: Mapping[str, Held]) -> tuple[list[Held], dict[str, int]]:
    """Return a rank's distinct reports, and each name's number among them. Layers repeat them."""
    numbers: dict[Held, int] = {}
    names = {name: numbers.setdefault(held, len(numbers)) for name, held in tensors.items()}
    return list(numbers), names


def with_repeats(distinct: tuple[Held, ...], names: Mapping[str, int]) -> dict[str, Held]:
    """Undo `without_repeats`."""
    return {name: distinct[number] for name, number in names.items()}
