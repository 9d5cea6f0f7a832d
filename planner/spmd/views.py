"""Keep track of the results that numpy would give as views or as scalars.

Here each result is a new array, since it may lie on other ranks than its source. Only a write in
place can show the difference, and then the call that would differ from numpy is refused:

    row = t[0]
    row += 1     refused, since numpy would change t too
    t += 1       fine
    row * 2      refused, since numpy's row would have changed with t

A scalar, as from `t.sum()`, never changes in numpy: `total += 1` gives the name a new one.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from placements.errors import is_sequence
from planner.errors import PlanError
from planner.ops.equation import read_equation
from planner.spmd.operators import Operators

_VIEW_OPS = frozenset(
    ["reshape", "ravel", "squeeze", "expand_dims", "broadcast_to", "flip"]
    + ["transpose", "permute_dims", "swapaxes", "moveaxis", "split", "array_split", "unstack"]
)


@dataclass
class _Record:
    kind: Literal["array", "view", "stale view", "scalar"]
    aliases: set[int]  # ids of the living tensors that would share its memory, with its own id


_records: dict[int, _Record] = {}  # by the tensor's id. One with no record is an array by itself


def _add(tensor: object, record: _Record) -> None:
    record.aliases.add(id(tensor))
    _records[id(tensor)] = record
    weakref.finalize(tensor, _forget, id(tensor))


def _forget(key: int) -> None:
    _records.pop(key).aliases.discard(key)


def _kind(tensor: object) -> str:
    return _records[id(tensor)].kind if id(tensor) in _records else "array"


def _is_view(result: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tell whether numpy's op may give a result that shares its operand's memory."""
    if name == "getitem":
        items = args[1] if isinstance(args[1], tuple) else [args[1]]
        if any(isinstance(item, Operators) or is_sequence(item) for item in items):
            return False
        return result.ndim > 0 or any(item is ... for item in items)
    if name == "astype":
        return not kwargs.get("copy", True) and result.dtype == args[0].dtype
    if name == "einsum" and len(args) == 2:  # a transpose or a diagonal, if it sums no index
        equation = read_equation(args[0], [args[1].shape])
        return bool(equation.result) and len(equation.result) == len(equation.lengths)
    return name in _VIEW_OPS


def record_result(
    result: Any, source: object, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Remember what numpy's op would have given. `source` is its first distributed operand."""
    if _is_view(result, name, args, kwargs) and not is_scalar(source):
        if id(source) not in _records:
            _add(source, _Record("array", set()))
        _add(result, _Record("view", _records[id(source)].aliases))
    elif not result.ndim and (is_scalar(source) or name not in ("copy", "astype", "where")):
        _add(result, _Record("scalar", set()))


def record_write(tensor: object) -> None:
    """Mark the views of a tensor as out of date."""
    if id(tensor) in _records:
        aliases = _records[id(tensor)].aliases
        for key in aliases - {id(tensor)}:
            if (view := _records.get(key)) is not None:  # it may have just been collected
                view.kind = "stale view"
        aliases.intersection_update({id(tensor)})


def is_scalar(tensor: object) -> bool:
    """Tell whether numpy would have a scalar in place of this tensor."""
    return _kind(tensor) == "scalar"


def check_readable(tensor: object) -> None:
    """Refuse a view whose source has been written to."""
    if _kind(tensor) == "stale view":
        raise PlanError(
            "this tensor is a slice, transpose or reshape of one that has since changed in place, "
            "and unlike numpy's views it did not follow; take it again for the new values, or "
            "take it with .copy() to keep the old ones"
        )


def check_writable(tensor: object) -> None:
    """Refuse a write that numpy would pass on to another tensor that is still in use."""
    check_readable(tensor)
    if _kind(tensor) == "view" and len(_records[id(tensor)].aliases) > 1:
        raise PlanError(
            "this tensor is a slice, transpose or reshape of another, which in numpy may be a "
            "view, and it cannot pass a change on; write `a = a + b` for a new tensor, or change "
            "the whole of the other, as in `t += numpy.where(mask, b, 0)`"
        )
