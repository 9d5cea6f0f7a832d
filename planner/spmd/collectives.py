"""The collectives of paddle.distributed, on numpy arrays. `src` and `dst` are global ranks."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np

from placements import PlacementError
from placements.errors import brief, whole
from placements.reductions import check_op
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.spmd import algorithms
from planner.spmd.buffers import (
    Destination,
    DType,
    array_text,
    dtype_name,
    landing,
    misfit,
    packed,
    pieces_of,
    readable,
    same_place,
    writable,
)
from planner.spmd.calls import Part, Team, collective, point_to_point
from planner.spmd.engine import Task, Work
from planner.spmd.world import Group, resolve

Arrays = Sequence[Array] | Array  # one array a rank, or one array that holds them all


class ReduceOp(IntEnum):
    """How addends combine. The names of Partial's ops, such as "sum", serve as well."""

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4
    ANY = 5
    ALL = 6


_OPS = {op.name.lower(): op for op in ReduceOp}


def _op_name(op: object, dtype: DType) -> str:
    known = _OPS.get(op.lower()) if isinstance(op, str) else op
    if not isinstance(known, int) or isinstance(known, bool) or not 0 <= known < len(_OPS):
        raise PlanError(f"op must be a ReduceOp or one of {', '.join(_OPS)}, not {brief(op)}")
    return _name_for(known, dtype)


@lru_cache(maxsize=256)
def _name_for(op: int, dtype: DType) -> str:
    name = ReduceOp(op).name.lower()
    try:
        check_op(name, dtype)
    except PlacementError as error:
        raise PlanError(str(error).replace(f"Partial({name!r})", f"op {name!r}")) from None
    return name


def _member(group: Group, rank: int, what: str) -> int:
    if (index := group.get_group_rank(whole(rank, what))) < 0:
        raise PlanError(f"{what} is a global rank, and {brief(rank)} is not among {group}")
    return index


def barrier(group: Group | None = None) -> None:
    """Return once every member has arrived."""
    collective(resolve(group), "barrier", lambda: Part("", lambda team: None))


def all_reduce(
    tensor: Array,
    op: ReduceOp | str = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Replace `tensor` by the reduction of all the members' tensors."""

    def prepare() -> Part:
        array = writable(tensor, "tensor")
        name = _op_name(op, array.dtype)

        def body(team: Team) -> Work:
            with landing(array, keep=True) as flat:
                pieces = algorithms.shares(flat, team.size)
                yield from algorithms.reduce(team, pieces, pieces[team.me], name, range(team.size))

        return Part(f"{array_text(array)}, op={name}", body, writes=[array])

    return collective(resolve(group), "all_reduce", prepare, sync_op)


def reduce(
    tensor: Array,
    dst: int,
    op: ReduceOp | str = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Replace `tensor` on `dst` by the reduction of all. The others' tensors stay as they are."""
    members = resolve(group)

    def prepare() -> Part:
        root = _member(members, dst, "dst")
        gets = members.rank == root
        array = (writable if gets else readable)(tensor, "tensor")
        name = _op_name(op, array.dtype)

        def body(team: Team) -> Work:
            if gets:
                with landing(array, keep=True) as flat:
                    pieces = algorithms.shares(flat, team.size)
                    yield from algorithms.reduce(team, pieces, pieces[root], name, [root])
            else:
                pieces = algorithms.shares(packed(array), team.size)
                out = np.empty_like(pieces[team.me])
                yield from algorithms.reduce(team, pieces, out, name, [root])

        terms = f"{array_text(array)}, dst={dst}, op={name}"
        return Part(terms, body, reads=[array], writes=[array] * gets)

    return collective(members, "reduce", prepare, sync_op)


def reduce_scatter(
    tensor: Array,
    tensor_list: Arrays,
    op: ReduceOp | str = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Fill `tensor` on member i with the reduction of every member's `tensor_list[i]`."""
    members = resolve(group)

    def prepare() -> Part:
        out = writable(tensor, "tensor")
        pieces = pieces_of(tensor_list, members.nranks, "tensor_list", out)
        name, own = _op_name(op, out.dtype), pieces[members.rank]

        def body(team: Team) -> Work:
            wanted = tuple([shape for shape, _ in team.details])
            team.refuse(
                {
                    at: f"brings shapes {brief(list(shapes))} for outputs of {brief(list(wanted))}"
                    for at, (_, shapes) in enumerate(team.details)
                    if shapes != wanted
                }
            )
            in_place = same_place(own, out)
            with landing(out, keep=in_place) as result:
                flat = [
                    result if in_place and at == team.me else packed(piece, [result])
                    for at, piece in enumerate(pieces)
                ]
                yield from algorithms.reduce(team, flat, result, name)

        detail = (out.shape, tuple([piece.shape for piece in pieces]))
        return Part(f"{dtype_name(out.dtype)}, op={name}", body, detail, pieces, [out])

    return collective(members, "reduce_scatter", prepare, sync_op)


def _gather(name: str, tensor: Array, into: object, dst: int | None, members: Group) -> Part:
    root = None if dst is None else _member(members, dst, "dst")
    array = readable(tensor, "tensor")
    gets = root in (None, members.rank)
    out = Destination(into, members.nranks, name, array.dtype) if gets else None

    def body(team: Team) -> Work:
        shapes = [shape for shape, _ in team.details]
        faults = {room: misfit(room, shapes) for room in {room for _, room in team.details} if room}
        team.refuse({at: faults.get(room) for at, (_, room) in enumerate(team.details)})
        readers = range(team.size) if root is None else [root]
        places = {} if out is None else dict(enumerate(out.places(shapes)))
        yield from algorithms.exchange(team, dict.fromkeys(readers, array), places)

    terms = dtype_name(array.dtype) + ("" if dst is None else f", dst={dst}")
    return Part(terms, body, (array.shape, out and out.room), [array], out.arrays if out else ())


def all_gather(
    tensor_list: Arrays, tensor: Array, group: Group | None = None, sync_op: bool = True
) -> Task:
    """Put every member's `tensor` in `tensor_list`: an empty list, a list of arrays or an array."""
    members = resolve(group)
    return collective(
        members,
        "all_gather",
        lambda: _gather("tensor_list", tensor, tensor_list, None, members),
        sync_op,
    )


def gather(
    tensor: Array,
    gather_list: Arrays | None = None,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Put every member's `tensor` in the `gather_list` of `dst`. The others' lists are ignored."""
    members = resolve(group)
    return collective(
        members,
        "gather",
        lambda: _gather("gather_list", tensor, gather_list, whole(dst, "dst"), members),
        sync_op,
    )


def scatter(
    tensor: Array,
    tensor_list: Arrays | None = None,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Fill `tensor` on member i with `tensor_list[i]` of `src`. The others' lists are ignored."""
    members = resolve(group)

    def prepare() -> Part:
        root, out = _member(members, src, "src"), writable(tensor, "tensor")
        gives = members.rank == root
        pieces = pieces_of(tensor_list, members.nranks, "tensor_list", out) if gives else []

        def body(team: Team) -> Work:
            sizes = zip([shape for shape, _ in team.details], team.details[root][1])
            team.refuse(
                {
                    at: f"has room for shape {room}, and is sent {sent}"
                    for at, (room, sent) in enumerate(sizes)
                    if room != sent
                }
            )
            yield from algorithms.exchange(team, dict(enumerate(pieces)), {root: out})

        detail = (out.shape, [piece.shape for piece in pieces])
        return Part(f"{dtype_name(out.dtype)}, src={src}", body, detail, pieces, [out])

    return collective(members, "scatter", prepare, sync_op)


def alltoall(
    out_tensor_list: Arrays,
    in_tensor_list: Arrays,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Put member i's `in_tensor_list[j]` in member j's `out_tensor_list[i]`."""
    members = resolve(group)

    def prepare() -> Part:
        pieces = pieces_of(in_tensor_list, members.nranks, "in_tensor_list")
        out = Destination(out_tensor_list, members.nranks, "out_tensor_list", pieces[0].dtype)

        def body(team: Team) -> Work:
            rows, rooms = zip(*team.details)
            columns = list(zip(*rows))
            team.refuse(dict(enumerate(map(misfit, rooms, columns))))
            places = dict(enumerate(out.places(columns[team.me])))
            yield from algorithms.exchange(team, dict(enumerate(pieces)), places)

        detail = ([piece.shape for piece in pieces], out.room)
        return Part(dtype_name(pieces[0].dtype), body, detail, pieces, out.arrays)

    return collective(members, "alltoall", prepare, sync_op)


def broadcast(tensor: Array, src: int, group: Group | None = None, sync_op: bool = True) -> Task:
    """Fill every member's `tensor` with that of `src`."""
    members = resolve(group)

    def prepare() -> Part:
        root = _member(members, src, "src")
        gets = members.rank != root
        array = (writable if gets else readable)(tensor, "tensor")
        order = [*range(root, members.nranks), *range(root)]
        return Part(
            f"{array_text(array)}, src={src}",
            lambda team: algorithms.broadcast(team, array, order),
            reads=[array],
            writes=[array] * gets,
        )

    return collective(members, "broadcast", prepare, sync_op)


def _transfer(name: str, tensor: Array, peer: int, members: Group, sync_op: bool) -> Task:
    gets, me = name == "recv", members._world.rank
    if members.is_member():
        peer = members.rank_ids[_member(members, peer, "src" if gets else "dst")]

    def prepare() -> Part:
        array = (writable if gets else readable)(tensor, "tensor")
        route = f"from {peer} to {me}" if gets else f"from {me} to {peer}"
        return Part(
            f"{array_text(array)}, {route}",
            lambda team: algorithms.broadcast(team, array, [0, 1]),
            reads=[array],
            writes=[array] * gets,
        )

    return point_to_point(members, name, peer, prepare, sync_op)


def send(tensor: Array, dst: int = 0, group: Group | None = None, sync_op: bool = True) -> Task:
    """Send `tensor` to `dst`. However small it is, this completes only once `dst` receives."""
    return _transfer("send", tensor, dst, resolve(group), sync_op)


def recv(tensor: Array, src: int = 0, group: Group | None = None, sync_op: bool = True) -> Task:
    """Fill `tensor` with what `src` sends next."""
    return _transfer("recv", tensor, src, resolve(group), sync_op)


def isend(tensor: Array, dst: int, group: Group | None = None) -> Task:
    """Start a `send`."""
    return send(tensor, dst, group, sync_op=False)


def irecv(tensor: Array, src: int, group: Group | None = None) -> Task:
    """Start a `recv`."""
    return recv(tensor, src, group, sync_op=False)
