"""Lower the collectives to programs, once the ranks have agreed.

Peers are numbered as members of the team, so one program serves every group of that size. It is
cached by all that decides it, which is the arguments of the function that writes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from placements.regions import Region, box_region, whole_box
from planner.backends.interpreter import Program
from planner.backends.numpy_arrays import ARRAYS, Array, overlap
from planner.program.all_reduce import all_reduce
from planner.program.instructions import Buffer, Sizes, Style, View
from planner.program.trading import Segment, Trader
from planner.program.views import Holder
from planner.program.writer import Writer
from planner.spmd.tasks import Work
from planner.spmd.team import Team

# A reduction works on this much at a time, so addends are still in cache when they are added.
BATCH_BYTES = 2**21
LEAST_MESSAGE_BYTES = 2**16
LEAST_SHARE_BYTES = 2**13  # a small array stays whole, which saves messages


class _Operand(NamedTuple):
    """All that a program depends on in one of the caller's arrays."""

    name: str
    shape: Sizes
    strides: Sizes | None
    endangered: bool  # an input that the call's results may overwrite

    def flat(self, writer: Writer, *, load: bool = True) -> View:
        """Return the array as a flat view: itself, or staging, which `load` fills from it."""
        if self.strides is None and not self.endangered:
            return View.flat(Buffer(self.name, writer.dtype), 0, math.prod(self.shape))
        holder = self._holder(writer)
        packed, flat = writer.stage_piece(holder.region)
        if load:
            writer.copy(holder.region, packed, holder)
        return flat

    def store(self, writer: Writer, flat: View) -> None:
        """Fill the array from a flat view, unless that is the array itself."""
        holder = self._holder(writer)
        writer.copy(holder.region, holder, Holder.packed(flat.buffer, holder.region, flat.offset))

    def _holder(self, writer: Writer) -> Holder:
        region = box_region(whole_box(self.shape))
        return Holder.strided(Buffer(self.name, writer.dtype), region, self.strides)


def _operand(memory: dict[str, Any], array: Array, written: Sequence[Array] = ()) -> _Operand:
    """Add an array to a run's memory. It must be read before any of `written` changes."""
    name = str(len(memory))
    memory[name], strides = ARRAYS.memory_of(array)
    return _Operand(name, array.shape, strides, any(overlap(array, other) for other in written))


def _same_place(a: Array, b: Array) -> bool:
    """Tell whether two arrays are the same elements in the same order."""
    alike = (a.shape, a.strides) == (b.shape, b.strides)
    return a is b or (alike and overlap(a, b) and a.ctypes.data == b.ctypes.data)


@lru_cache(maxsize=512)
def _program(write: Callable[..., None], me: int, dtype: Any, *arguments: Any) -> Program:
    write(writer := Writer(me, dtype), *arguments)
    return Program(lambda: iter([writer.round]), ARRAYS)


def exchange(team: Team, pieces: Mapping[int, Array], places: Mapping[int, Array]) -> Work:
    """Send each piece to its member, and fill each place from its member."""
    me, dtype = team.me, next(iter((pieces or places).values())).dtype
    if me in pieces and me in places and _same_place(pieces[me], places[me]):
        pieces, places = (
            {at: a for at, a in side.items() if at != me} for side in (pieces, places)
        )
    memory: dict[str, Any] = {}
    written, distinct = list(places.values()), {id(piece): piece for piece in pieces.values()}
    operands = {key: _operand(memory, piece, written) for key, piece in distinct.items()}
    sent = tuple([(at, operands[id(piece)]) for at, piece in pieces.items()])
    received = tuple([(at, _operand(memory, place)) for at, place in places.items()])
    return team.run(_program(_write_exchange, me, dtype, sent, received), memory)


def _write_exchange(
    writer: Writer, sent: Sequence[tuple[int, _Operand]], received: Sequence[tuple[int, _Operand]]
) -> None:
    flats = {piece: piece.flat(writer) for piece in dict.fromkeys([piece for _, piece in sent])}
    sends = {at: flats[piece] for at, piece in sent}
    own = sends.pop(writer.rank, None)
    receives = {at: place.flat(writer, load=False) for at, place in received if at != writer.rank}
    writer.communicate(0, list(sends.items()), list(receives.items()))
    for at, place in received:
        if (flat := receives.get(at, own)) is not None:
            place.store(writer, flat)


def broadcast(team: Team, array: Array, members: Sequence[int]) -> Work:
    """Copy the first member's array to the rest, down a binomial tree."""
    memory: dict[str, Any] = {}
    operand = _operand(memory, array)
    return team.run(_program(_write_tree, team.me, array.dtype, operand, tuple(members)), memory)


def _write_tree(writer: Writer, array: _Operand, members: Sizes) -> None:
    me = members.index(writer.rank)
    flat = array.flat(writer, load=not me)
    if me:
        writer.communicate(0, [], [(members[me - 2 ** (me.bit_length() - 1)], flat)])
    children = [me + 2**level for level in range(me.bit_length(), len(members).bit_length())]
    writer.communicate(0, [(members[at], flat) for at in children if at < len(members)], [])
    if me:
        array.store(writer, flat)


def reduce(team: Team, array: Array, op: str, root: int | None) -> Work:
    """Combine the members' arrays in place: on `root`, or on all of them if that is None."""
    memory: dict[str, Any] = {}
    arguments = _operand(memory, array), team.size, op, root
    return team.run(_program(_write_reduce, team.me, array.dtype, *arguments), memory)


def _write_reduce(writer: Writer, array: _Operand, count: int, op: str, root: int | None) -> None:
    """Each member combines one share of the array, and passes the result on."""
    me, flat, trader = writer.rank, array.flat(writer), Trader(writer, Style(), 0, None)
    line, mark, step = Holder.line(flat), writer.staged, _batch(writer, count)
    share = max(-(-flat.size // count), LEAST_SHARE_BYTES // writer.dtype.itemsize)
    for start in range(0, min(share, flat.size), step):
        writer.staged, stop = mark, min(start + step, share)
        ends = [[min(at * share + end, flat.size) for end in (start, stop)] for at in range(count)]
        shares: dict[int, Region] = {at: (((a, b),),) for at, (a, b) in enumerate(ends)}
        if root is None:
            all_reduce(trader, line, line, shares, op)
            continue
        parts = [flat.part(*both) for both in ends]
        result = parts[me] if me == root else writer.stage(parts[me].size)
        _combine(trader, parts, result, op)
        if me == root:
            writer.communicate(0, [], [(at, part) for at, part in enumerate(parts) if at != me])
        else:
            writer.communicate(0, [(root, result)], [])
    if root in (None, me):
        array.store(writer, flat)


def reduce_scatter(team: Team, pieces: Sequence[Array], out: Array, op: str) -> Work:
    """Combine every member's piece i into the `out` of member i."""
    memory: dict[str, Any] = {}
    result, in_place = _operand(memory, out), _same_place(pieces[team.me], out)
    addends = [
        result if in_place and at == team.me else _operand(memory, piece, [out])
        for at, piece in enumerate(pieces)
    ]
    return team.run(
        _program(_write_scatter, team.me, out.dtype, tuple(addends), result, op), memory
    )


def _write_scatter(writer: Writer, pieces: Sequence[_Operand], out: _Operand, op: str) -> None:
    flats, trader = [piece.flat(writer) for piece in pieces], Trader(writer, Style(), 0, None)
    result = flats[writer.rank] if out in pieces else out.flat(writer, load=False)
    mark, step = writer.staged, _batch(writer, len(pieces))
    for start in range(0, max(flat.size for flat in flats), step):
        writer.staged = mark
        *parts, into = (
            flat.part(min(start, flat.size), min(start + step, flat.size))
            for flat in (*flats, result)
        )
        _combine(trader, parts, into, op)
    out.store(writer, result)


def _combine(trader: Trader, parts: Sequence[View], result: View, op: str) -> None:
    """Send each other member its part, and combine all that are this member's, in member order."""
    me = trader.writer.rank
    new = Holder.line(result)
    old = new if parts[me] == result else Holder.line(parts[me])
    incoming = [Segment.whole(at, new.region, at) for at in range(len(parts)) if result.size]
    trader.trade(old, new, [], incoming, op, [item for item in enumerate(parts) if item[0] != me])


def _batch(writer: Writer, count: int) -> int:
    """Return how many elements of each member's share are combined at a time."""
    return max(BATCH_BYTES // count, LEAST_MESSAGE_BYTES) // writer.dtype.itemsize
