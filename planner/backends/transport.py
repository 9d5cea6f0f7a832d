"""All that a backend supplies: a kind of array, and a way to move it between ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from planner.program.instructions import Call, Copy, Sizes, Style, View
from planner.program.jobs import Port, Subject

Memory = Mapping[str, Any]  # by buffer name, what `Arrays.memory_of` and `Arrays.scratch` return
Viewer = Callable[[Memory, int], Any]  # makes an array, given the memory and a view's offset
Messages = Sequence[tuple[int, Any]]  # (peer rank, a flat contiguous array)
Plain = tuple[dict[str, Any], tuple[Sizes | None, ...]]  # two arrays' memory, and their strides
UNSHARED = -1  # as the `spare` of `Arrays.scratch`: a block that no other run may be given


def in_parts(messages: Messages, most: int) -> Messages:
    """Return messages of bytes, cut so that none is longer than `most`."""
    for _, data in messages:
        if len(data) > most:
            return [
                (to, whole[at : at + most])
                for to, whole in messages
                for at in range(0, len(whole) or 1, most)  # a message of no bytes is a signal
            ]
    return messages


def doubling_hops(ranks: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """Return whom a rank tells, and whom it hears from, at 1, 2, 4, ... places round a ring.

    If each rank passes on all that it has heard, then after the last hop each has heard of all.

    >>> doubling_hops(range(5), 0)
    [(1, 4), (2, 3), (4, 1)]
    """
    me, count = ranks.index(rank), len(ranks)
    hops = [2**power for power in range((count - 1).bit_length())]
    return [(ranks[(me + hop) % count], ranks[me - hop]) for hop in hops]


class Arrays(Protocol):
    """A kind of array, such as numpy's or torch's. `like` is another array of the run, or None."""

    def source(self, port: Port, array: object, like: Any) -> Any:
        """Return an array that a rank brings, ready to read, or raise PlanError. Never cast."""

    def target(self, port: Port, array: object, source: Any, like: Any) -> Any:
        """Return the caller's `out`, if it can be written while `source` is being read."""

    def plain_memory(self, ports: tuple[Port, Port], shard: Any, out: Any) -> Plain | None:
        """Do what `source`, `target` and `memory_of` would in one call, or return None.

        This is a shortcut for two contiguous arrays, as calls are most of a small reshard's time.
        """

    def empty(self, port: Port, order: str, like: Any) -> Any:
        """Return a new array for a result, in "C" or "F" order."""

    def memory_of(self, array: Any) -> tuple[Any, Sizes | None]:
        """Return the memory under an array, and its strides in bytes, or None if C-contiguous."""

    def scratch(self, nbytes: int, like: Any, spare: int) -> Any:
        """Return a block of memory. It may take up to `spare` more bytes, if that is faster."""

    def viewer(self, view: View) -> Viewer:
        """Return what makes the array that a view names. The view's own offset is ignored."""

    def bytes_viewer(self, view: View) -> Viewer:
        """The same for a flat view, as an array of bytes."""

    def copier(self, copy: Copy) -> Callable[[Memory, int, int], None]:
        """Return what does a Copy, given the memory and the offsets of its two views."""

    def overflows(self, array: Any, dtype: np.dtype[Any]) -> bool:
        """Tell whether a cast to this float type would make a finite element infinite."""

    def fill(self, out: Any, value: complex) -> None:
        """Do a Fill."""

    def reduce(self, out: Any, operands: list[Any], op: str, divisor: int, wide: Any) -> None:
        """Do a Reduce."""


class Channel(Protocol):
    """One rank's line to the other ranks of one job."""

    style: Style

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        """Return whether all ranks have this `wish`, if they have one subject and one `option`.

        Otherwise, or if any has a complaint, all raise the PlanError that `verdict` words.

        `complaint` says why this rank cannot run the job. `option` is text for a setting that all
        ranks must share, such as " with check=True". `wish` asks for column-major messages.
        """

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        """Start these messages of bytes, and wait for them. `exactly` asks to compare sizes."""

    def call(self, call: Call, send: Any, receive: Any) -> None:
        """Do one of the library's collectives. `style` says which ones a program may have."""

    def abandon(self) -> None:
        """Take note that a run stopped half way, and may have left messages behind."""


class Transport(Protocol):
    """One rank's place among all the ranks of a backend."""

    rank: int
    size: int
    arrays: Arrays
    # Whether an agreement is quick beside a large message, and the scratch worth keeping between
    # runs. Neither is so on a GPU: agreeing waits for the device, and torch caches its own memory.
    on_host: bool

    def channel(self, subject: Subject) -> Channel:
        """Return the line for a job that this rank is part of. Making it sends nothing."""

    def check_open(self) -> None:
        """Raise PlanError if the transport can no longer be used."""

    def close(self) -> None:
        """Free what the transport holds, and refuse further use."""
