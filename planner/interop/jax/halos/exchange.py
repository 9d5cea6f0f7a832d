"""Who sends what along one dim, so that each rank gets a window of an array that is cut.

Four ranks hold 3 rows each, and each wants its own rows and one more on either side:

    rank 1 holds    3 4 5
    and wants     2 3 4 5 6      so rank 0 sends it row 2, and rank 2 sends it row 6

That is two rounds, each one `ppermute` of one row, and a third in which a rank keeps its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from planner.extras import load
from planner.graph.cuts import Axes
from planner.interop.jax.collectives import Rank
from planner.interop.jax.halos.patchwork import overlap, shifted


class Windows(NamedTuple):
    """Rank r's window has `size` indices from `first + r * advance`, and only `needed[r]` matter.

    An index past either end of the array goes round to the other end.
    """

    first: int
    advance: int
    size: int
    needed: tuple[range, ...]


class RowCopy(NamedTuple):
    """The rows from `start` in the sender's shard go to `place` in the receiver's window."""

    sender: int
    receiver: int
    start: int
    place: int
    length: int


class Round(NamedTuple):
    """Copies of one length, in which no rank sends or receives twice."""

    length: int
    copies: tuple[RowCopy, ...]

    @property
    def is_local(self) -> bool:
        """Whether each rank only takes from its own shard."""
        return self.copies[0].sender == self.copies[0].receiver


def _copies(windows: Windows, block: int) -> Iterator[RowCopy]:
    ranks = len(windows.needed)
    for rank, needed in enumerate(windows.needed):
        origin = windows.first + rank * windows.advance
        for holder in range(needed.start // block, -(-needed.stop // block)) if needed else ():
            rows = overlap(needed, range(holder * block, (holder + 1) * block))
            yield RowCopy(holder % ranks, rank, rows.start % block, rows.start - origin, len(rows))


def _by_neighbour(windows: Windows, block: int) -> list[list[RowCopy]]:
    """Make a round for each neighbour, in which all ranks send the same rows of their shards."""
    groups: dict[int, list[RowCopy]] = {}
    for copy in _copies(windows, block):
        groups.setdefault(copy.place - copy.start, []).append(copy)
    found = []
    for shift, group in sorted(groups.items()):
        start = min(own.start for own in group)
        length = max(own.start + own.length for own in group) - start
        found.append([RowCopy(*own[:2], start, start + shift, length) for own in group])
    return found


def _packed(windows: Windows, block: int) -> list[list[RowCopy]]:
    """Put each copy, longest first, in the first round in which both its ranks are free."""
    groups: list[list[RowCopy]] = []
    busy: list[tuple[bool, set[int], set[int]]] = []
    for copy in sorted(_copies(windows, block), key=lambda own: -own.length):
        sender, receiver = copy[:2]
        for group, (is_local, senders, receivers) in zip(groups, busy):
            is_free = sender not in senders and receiver not in receivers
            if is_free and is_local == (sender == receiver):
                # It is lengthened to match the round, by rows that are as true as the others.
                start = min(copy.start, block - group[0].length)
                place = copy.place - (copy.start - start)
                group.append(RowCopy(sender, receiver, start, place, group[0].length))
                senders.add(sender)
                receivers.add(receiver)
                break
        else:
            groups.append([copy])
            busy.append((sender == receiver, {sender}, {receiver}))
    return groups


class Exchange(NamedTuple):
    """The rounds that fill some windows.

    With `widened`, they fill those windows instead, which lie alike against every rank's shard and
    contain the real ones. Every rank then joins the same slices, which XLA fuses with their reader.
    """

    rounds: tuple[Round, ...]
    widened: Windows | None


@lru_cache(maxsize=4096)
def exchange_of(windows: Windows, block: int) -> Exchange:
    """Return how to fill the windows, where each rank holds `block` rows."""

    def as_rounds(groups: list[list[RowCopy]]) -> tuple[Round, ...]:
        return tuple(Round(group[0].length, tuple(group)) for group in groups)

    def sent(exchange: Exchange) -> int:
        return sum(one.length for one in exchange.rounds if not one.is_local)

    drift = (windows.advance - block) * (len(windows.needed) - 1)
    widened = Windows(
        windows.first + min(drift, 0), block, windows.size + abs(drift), windows.needed
    )
    alike = Exchange(as_rounds(_by_neighbour(widened, block)), widened)
    if not drift:
        return alike
    # Windows that drift far from the shards, as those of `x[:n // 3]` do, have many neighbours.
    return min(alike, Exchange(as_rounds(_packed(windows, block)), None), key=sent)


def window_of_shards(shard: Any, dim: int, windows: Windows, rank: Rank, axes: Axes) -> Any:
    """Return this rank's window of an array that `axes` cut along a dim."""
    lax, block = load("jax.lax"), shard.shape[dim]

    def zeros(length: int) -> Any:
        return lax.full((*shard.shape[:dim], length, *shard.shape[dim + 1 :]), 0, shard.dtype)

    def swapped(rows: Any, one: Round) -> Any:
        return rows if one.is_local else rank.send(rows, axes, [own[:2] for own in one.copies])

    def own_number(numbers: dict[int, int]) -> Any:
        table = np.array([numbers.get(at, 0) for at in range(len(windows.needed))], "int32")
        return lax.dynamic_index_in_dim(table, rank.index(axes), keepdims=False)

    rounds, widened = exchange_of(windows, block)
    if widened:
        parts, end = [], 0
        for one in rounds:
            _, _, start, place, length = one.copies[0]
            rows = lax.slice_in_dim(shard, start, start + length, axis=dim)
            parts += [zeros(place - end), swapped(rows, one)]
            end = place + length
        parts.append(zeros(widened.size - end))
        window = lax.concatenate([part for part in parts if part.shape[dim]], dim)
        if widened.size == windows.size:
            return window
        start = windows.first - widened.first + rank.index(axes) * (windows.advance - block)
        return lax.dynamic_slice_in_dim(window, start, windows.size, dim)
    # Rows may overhang the window, and a rank that receives nothing must put its zeros somewhere.
    spare = max([one.length for one in rounds], default=0)
    window = zeros(windows.size + 2 * spare)
    for one in rounds:
        start = own_number({own.sender: own.start for own in one.copies})
        place = own_number({own.receiver: own.place + spare for own in one.copies})
        rows = swapped(lax.dynamic_slice_in_dim(shard, start, one.length, dim), one)
        window = lax.dynamic_update_slice_in_dim(window, rows, place, dim)
    return lax.slice_in_dim(window, spare, spare + windows.size, axis=dim)


def window_of_whole(array: Any, dim: int, windows: Windows, rank: Rank, axes: Axes) -> Any:
    """Return this rank's window of an array that it has in full along a dim. Nothing is sent."""
    needed = [own for own in windows.needed if own] or [range(0)]
    span = shifted(range(windows.size + windows.advance * (len(windows.needed) - 1)), windows.first)
    every = Windows(span.start, 0, len(span), (range(needed[0].start, needed[-1].stop),))
    all_windows = window_of_shards(array, dim, every, rank, ())
    if not axes:
        return all_windows
    start = rank.index(axes) * windows.advance
    return load("jax.lax").dynamic_slice_in_dim(all_windows, start, windows.size, dim)
