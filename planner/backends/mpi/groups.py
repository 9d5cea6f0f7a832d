"""The communicators that backends make: one copy of the caller's each, and one for each group.

MPI has room for few of them (MPICH for about 2,000), and freeing one is collective. So all the
members of a group must decide alike whether it is kept.
"""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from typing import Any

MANY_BACKENDS = 1000
MOST_GROUPS = 256  # that a process keeps, over all its backends


class Communicators:
    """Those of one backend. `name` is the same on all its ranks, and `owner` is what uses them."""

    def __init__(self, name: bytes, whole: Any, owner: object) -> None:
        self._name, self._whole, self.owner = name, whole, weakref.ref(owner)
        self.size: int = whole.Get_size()
        self.kept = {tuple(range(self.size)): whole}  # by their ranks
        _open[name] = self

    def make(self, ranks: tuple[int, ...], tag: int) -> Any:
        """Return a new communicator. This waits for all of `ranks`, and for no other rank."""
        everyone = self._whole.Get_group()
        members = everyone.Incl(ranks)
        comm = self._whole.Create_group(members, tag)
        members.Free()
        everyone.Free()
        return comm

    def forget(self) -> None:
        """Never free these, so that no later communicator can get their stray messages."""
        _open.pop(self._name, None)

    def free(self) -> None:
        """Free them all, in an order that is the same on every rank."""
        self.forget()
        for _, comm in sorted(self.kept.items()):
            comm.Free()


_open: dict[bytes, Communicators] = {}


def has_room() -> bool:
    """Tell whether this process may keep one more group."""
    return sum(len(held.kept) - 1 for held in _open.values()) < MOST_GROUPS


def dropped() -> list[bytes]:
    """Return the names of the backends that this rank has dropped without closing."""
    return [name for name, held in _open.items() if held.owner() is None]


def free_dropped(votes: Counter[bytes]) -> None:
    """Free the communicators of backends that all their ranks have dropped.

    The garbage collector cannot do it: it runs when it likes on each rank. Making a backend is
    collective, so that is when the ranks compare notes.
    """
    for name, count in votes.items():
        if name in _open and count == _open[name].size:
            _open[name].free()
    if len(_open) == MANY_BACKENDS:
        warnings.warn(
            f"{MANY_BACKENDS} MPIBackends are open, and MPI will run out of communicators; "
            "close() each when you are done with it, or reuse one",
            RuntimeWarning,
            stacklevel=4,
        )
