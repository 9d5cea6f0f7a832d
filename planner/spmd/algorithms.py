"""The messages and arithmetic of the collectives, once the ranks have agreed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from placements.reductions import working_dtype
from planner.backends.numpy_arrays import ARRAYS, Array
from planner.spmd.buffers import landing, packed, same_place
from planner.spmd.calls import Team
from planner.spmd.engine import Work

# A reduction works on this much at a time, so addends are still in cache when they are added.
BATCH_BYTES = 2**21
LEAST_MESSAGE_BYTES = 2**16


def exchange(team: Team, pieces: Mapping[int, Array], places: Mapping[int, Array]) -> Work:
    """Send each piece to its member, and fill each place from its member."""
    own, place = pieces.get(team.me), places.get(team.me)
    stays = own is None or place is None or same_place(own, place)
    written = [array for at, array in places.items() if at != team.me or not stays]
    distinct = {id(piece): piece for piece in pieces.values()}
    flat = {key: packed(piece, written) for key, piece in distinct.items()}
    with ExitStack() as stack:
        sends = [(at, flat[id(pieces[at])]) for at in team.others if at in pieces]
        receives = [
            (at, stack.enter_context(landing(places[at]))) for at in team.others if at in places
        ]
        yield from team.move(sends, receives)
    if place is not None and not stays:
        place[...] = flat[id(own)].reshape(place.shape)


def broadcast(team: Team, array: Array, members: Sequence[int]) -> Work:
    """Copy the first member's array to the rest, down a binomial tree."""
    me = members.index(team.me)
    children = [me + 2**level for level in range(me.bit_length(), len(members).bit_length())]
    targets = [members[child] for child in children if child < len(members)]
    if not me:
        flat = packed(array)
        yield from team.move([(at, flat) for at in targets])
        return
    with landing(array) as flat:
        yield from team.move(receives=[(members[me - 2 ** (me.bit_length() - 1)], flat)])
        yield from team.move([(at, flat) for at in targets])


def shares(flat: Array, count: int) -> list[Array]:
    """Cut an array into nearly equal parts. A small one stays whole, which saves messages."""
    step = max(-(-len(flat) // count), 2**13 // flat.itemsize)
    return [flat[at * step : (at + 1) * step] for at in range(count)]


def reduce(
    team: Team, pieces: Sequence[Array], out: Array, op: str, readers: Sequence[int] = ()
) -> Work:
    """Combine every member's piece i, in member order, into the `out` of member i.

    All arrays are flat, and `out` may be the member's own piece. The `readers` then get every
    result in place of their pieces.
    """
    me, others = team.me, team.others
    if not others:
        out[...] = pieces[0]
        return
    step = max(BATCH_BYTES // team.size, LEAST_MESSAGE_BYTES) // out.itemsize
    staging = np.empty((team.size, min(step, len(out))), out.dtype)
    wide = np.empty(staging.shape[1], np.float32) if working_dtype(out.dtype) != out.dtype else None
    for start in range(0, max(map(len, pieces)), step):
        parts = [piece[start : start + step] for piece in pieces]
        result = out[start : start + step]
        addends = list(staging[:, : len(result)])
        yield from team.move([(i, parts[i]) for i in others], [(i, addends[i]) for i in others])
        if me < 2 or out is not pieces[me]:
            addends[me] = parts[me]
        else:  # the running total would overwrite this addend before its turn
            addends[me][...] = parts[me]
        if len(result):
            divisor = team.size if op == "avg" else 1
            ARRAYS.reduce(
                result, addends, op, divisor, None if wide is None else wide[: len(result)]
            )
        yield from team.move(
            [(i, result) for i in readers if i != me],
            [(i, parts[i]) for i in others] if me in readers else (),
        )
