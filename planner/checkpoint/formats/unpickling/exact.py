"""Read a pickle into records that say enough to write it again, as output/torch_files/ does.

The usual machine takes an OrderedDict for a dict and a torch.Size for a tuple, and forgets whether
an object was made by a call or by `__new__`. A trainer that loads the copy would notice all three.
"""

from __future__ import annotations

from typing import Any

from planner.checkpoint.formats.unpickling.machine import Machine
from planner.checkpoint.formats.unpickling.values import Record
from planner.errors import PlanError

_POP, _PROTOCOL = 0x30, 0x80


class Size(tuple[int, ...]):
    """A torch.Size."""

    __slots__ = ()


class ExactMachine(Machine):
    """Reads protocol 2, which torch.save uses unless it is told otherwise."""

    def called(self, function: Any, args: Any, op: int) -> Any:
        plain = super().called(function, args, op)
        is_size = function.name == "torch.Size" and type(plain) is tuple
        if is_size and len(plain) <= 64 and all(type(length) is int for length in plain):
            return Size(plain)
        record = Record(function.name, args)
        record.made_by = function, op
        if type(plain) is dict:
            record.items = plain
        return record

    def _rarer(self, op: int, window: bytes, at: int, base: int, stack: list[Any]) -> int:
        if op == _PROTOCOL and window[at] != 2:
            raise PlanError(
                f"{self.region.what} has pickle protocol {window[at]}, and only torch.save's "
                "default, 2, can be copied"
            )
        if op == _POP:  # a call that is made only for its effect would be lost
            raise PlanError(f"{self.region.what} has an object whose pickle cannot be copied")
        return super()._rarer(op, window, at, base, stack)
