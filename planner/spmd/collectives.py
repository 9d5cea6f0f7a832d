"""The collectives of paddle.distributed, on numpy arrays. `src` and `dst` are global ranks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from enum import Enum, IntEnum
from functools import lru_cache, partial

import numpy as np

from placements import PlacementError
from placements.errors import brief, listed, whole
from placements.reductions import check_op, op_name
from planner.backends.numpy_arrays import Array
from planner.errors import PlanError
from planner.spmd import lowering
from planner.spmd.agreement import Side, collective
from planner.spmd.arguments import (
    Destination,
    DType,
    array_text,
    dtype_name,
    misfit,
    pieces_of,
    readable,
    writable,
)
from planner.spmd.tasks import Task, Work
from planner.spmd.team import Team
from planner.spmd.world import Group, Members, resolve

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


class ReduceType(Enum):
    """Paddle's names for the op of a Partial, as in `Partial(ReduceType.kRedMax)`."""

    kRedSum, kRedMax, kRedMin, kRedProd, kRedAvg, kRedAny, kRedAll = range(7)


_OPS = {op.name.lower(): op for op in ReduceOp}


def _op_name(op: object, dtype: DType) -> str:
    if not isinstance(op, ReduceOp) and hasattr(type(op), "__members__"):
        op = op_name(op)  # a member of another enum, which may number the ops differently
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


def _member(group: Members, rank: int, what: str) -> int:
    if (index := group.index.get(whole(rank, what), -1)) < 0:
        raise PlanError(f"{what} is a global rank, and {brief(rank)} is not among {group}")
    return index


def barrier(group: Group | None = None) -> None:
    """Return once every member has arrived."""
    collective(group, "barrier", lambda _: Side("", lambda team: None))


def _reduce(tensor: Array, op: object, dst: int | None, members: Members) -> Side:
    root = None if dst is None else _member(members, dst, "dst")
    gets = root in (None, members.me)
    array = (writable if gets else readable)(tensor, "tensor")
    name = _op_name(op, array.dtype)
    terms = array_text(array) + ("" if dst is None else f", dst={dst}") + f", op={name}"
    body = partial(lowering.reduce, array=array, op=name, root=root)
    return Side(terms, body, None, [array], [array] if gets else [])


def all_reduce(
    tensor: Array,
    op: ReduceOp | str = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Replace `tensor` by the reduction of all the members' tensors."""
    return collective(group, "all_reduce", partial(_reduce, tensor, op, None), sync_op)


def reduce(
    tensor: Array,
    dst: int,
    op: ReduceOp | str = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Replace `tensor` on `dst` by the reduction of all. The others' tensors stay as they are."""
    return collective(group, "reduce", lambda m: _reduce(tensor, op, whole(dst, "dst"), m), sync_op)


def reduce_scatter(
    tensor: Array,
    tensor_list: Arrays,
    op: ReduceOp | str = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Fill `tensor` on member i with the reduction of every member's `tensor_list[i]`."""

    def prepare(members: Members) -> Side:
        out = writable(tensor, "tensor")
        pieces = pieces_of(tensor_list, members.size, "tensor_list", out)
        name = _op_name(op, out.dtype)

        def body(team: Team) -> Work:
            wanted = tuple([shape for shape, _ in team.details])
            team.refuse(
                {
                    at: f"brings shapes {brief(list(shapes))} for outputs of {brief(list(wanted))}"
                    for at, (_, shapes) in enumerate(team.details)
                    if shapes != wanted
                }
            )
            return lowering.reduce_scatter(team, pieces, out, name)

        detail = (out.shape, tuple([piece.shape for piece in pieces]))
        return Side(f"{dtype_name(out.dtype)}, op={name}", body, detail, pieces, [out])

    return collective(group, "reduce_scatter", prepare, sync_op)


def _gather(name: str, tensor: Array, into: object, dst: int | None, members: Members) -> Side:
    root = None if dst is None else _member(members, dst, "dst")
    array = readable(tensor, "tensor")
    gets = root in (None, members.me)
    out = Destination(into, members.size, name, array.dtype) if gets else None

    def body(team: Team) -> Work:
        shapes = [shape for shape, _ in team.details]
        faults = {room: misfit(room, shapes) for room in {room for _, room in team.details} if room}
        team.refuse({at: faults.get(room) for at, (_, room) in enumerate(team.details)})
        readers = range(team.size) if root is None else [root]
        places = {} if out is None else dict(enumerate(out.places(shapes)))
        return lowering.exchange(team, dict.fromkeys(readers, array), places)

    terms = dtype_name(array.dtype) + ("" if dst is None else f", dst={dst}")
    return Side(terms, body, (array.shape, out and out.room), [array], out.arrays if out else ())


def all_gather(
    tensor_list: Arrays, tensor: Array, group: Group | None = None, sync_op: bool = True
) -> Task:
    """Put every member's `tensor` in `tensor_list`: an empty list, a list of arrays or an array."""
    prepare = partial(_gather, "tensor_list", tensor, tensor_list, None)
    return collective(group, "all_gather", prepare, sync_op)


def gather(
    tensor: Array,
    gather_list: Arrays | None = None,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Put every member's `tensor` in the `gather_list` of `dst`. The others' lists are ignored."""
    return collective(
        group,
        "gather",
        lambda m: _gather("gather_list", tensor, gather_list, whole(dst, "dst"), m),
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

    def prepare(members: Members) -> Side:
        root, out = _member(members, src, "src"), writable(tensor, "tensor")
        gives = members.me == root
        pieces = pieces_of(tensor_list, members.size, "tensor_list", out) if gives else []

        def body(team: Team) -> Work:
            sizes = zip([shape for shape, _ in team.details], team.details[root][1])
            team.refuse(
                {
                    at: f"has room for shape {room}, and is sent {sent}"
                    for at, (room, sent) in enumerate(sizes)
                    if room != sent
                }
            )
            return lowering.exchange(team, dict(enumerate(pieces)), {root: out})

        detail = (out.shape, [piece.shape for piece in pieces])
        return Side(f"{dtype_name(out.dtype)}, src={src}", body, detail, pieces, [out])

    return collective(group, "scatter", prepare, sync_op)


def alltoall(
    out_tensor_list: Arrays,
    in_tensor_list: Arrays,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Put member i's `in_tensor_list[j]` in member j's `out_tensor_list[i]`."""

    def prepare(members: Members) -> Side:
        pieces = pieces_of(in_tensor_list, members.size, "in_tensor_list")
        return _trade(
            pieces, Destination(out_tensor_list, members.size, "out_tensor_list", pieces[0].dtype)
        )

    return collective(group, "alltoall", prepare, sync_op)


def alltoall_single(
    out_tensor: Array,
    in_tensor: Array,
    in_split_sizes: Sequence[int] | None = None,
    out_split_sizes: Sequence[int] | None = None,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Do `alltoall` on parts of two arrays' first dims: equal ones, or of the given lengths."""

    def prepare(members: Members) -> Side:
        source = readable(in_tensor, "in_tensor")
        target = writable(out_tensor, "out_tensor", source.dtype)
        pieces = _parts(source, in_split_sizes, members.size, "in")
        places = _parts(target, out_split_sizes, members.size, "out")
        return _trade(pieces, Destination(places, members.size, "out_tensor", source.dtype))

    return collective(group, "alltoall_single", prepare, sync_op)


def _parts(array: Array, sizes: Sequence[int] | None, count: int, side: str) -> list[Array]:
    what = f"{side}_split_sizes"
    lengths = [
        whole(size, f"each of {what}", 0) for size in listed(() if sizes is None else sizes, what)
    ]
    if not lengths:
        return pieces_of(array, count, f"{side}_tensor")
    if len(lengths) != count or (sum(lengths),) != array.shape[:1]:
        raise PlanError(
            f"{what} must be {count} lengths that add up to the first dim of {array_text(array)}, "
            f"not {brief(lengths)}"
        )
    return np.split(array, list(itertools.accumulate(lengths[:-1])))


def wait(tensor: Array, group: Group | None = None, use_calc_stream: bool = True) -> None:
    """Return once this rank's tasks that use `tensor` have completed, on whichever group."""
    local = getattr(tensor, "local", tensor)
    if local is not None:
        resolve(group).scheduler.finish_using(readable(local, "tensor"))


def _trade(pieces: list[Array], out: Destination) -> Side:
    """Return a rank's side of an all-to-all."""

    def body(team: Team) -> Work:
        rows, rooms = zip(*team.details)
        columns = list(zip(*rows))
        team.refuse(dict(enumerate(map(misfit, rooms, columns))))
        places = dict(enumerate(out.places(columns[team.me])))
        return lowering.exchange(team, dict(enumerate(pieces)), places)

    detail = ([piece.shape for piece in pieces], out.room)
    return Side(dtype_name(pieces[0].dtype), body, detail, pieces, out.arrays)


def _copy(tensor: Array, gets: bool, route: str, order: Sequence[int]) -> Side:
    """Return a rank's side of copying the tensor of member `order[0]` to the others."""
    array = (writable if gets else readable)(tensor, "tensor")
    body = partial(lowering.broadcast, array=array, members=order)
    return Side(f"{array_text(array)}, {route}", body, None, [array], [array] if gets else [])


def broadcast(tensor: Array, src: int, group: Group | None = None, sync_op: bool = True) -> Task:
    """Fill every member's `tensor` with that of `src`."""

    def prepare(members: Members) -> Side:
        root = _member(members, src, "src")
        order = [*range(root, members.size), *range(root)]
        return _copy(tensor, members.me != root, f"src={src}", order)

    return collective(group, "broadcast", prepare, sync_op)


def _transfer(name: str, tensor: Array, peer: int, group: Group | None, sync_op: bool) -> Task:
    members, gets = resolve(group), name == "recv"
    if members.me >= 0:
        peer = members.ranks[_member(members, peer, "src" if gets else "dst")]
    me = members.scheduler.link.rank
    route = f"from {peer} to {me}" if gets else f"from {me} to {peer}"
    return collective(group, name, lambda _: _copy(tensor, gets, route, [0, 1]), sync_op, peer)


def send(tensor: Array, dst: int = 0, group: Group | None = None, sync_op: bool = True) -> Task:
    """Send `tensor` to `dst`. However small it is, this completes only once `dst` receives."""
    return _transfer("send", tensor, dst, group, sync_op)


def recv(tensor: Array, src: int = 0, group: Group | None = None, sync_op: bool = True) -> Task:
    """Fill `tensor` with what `src` sends next."""
    return _transfer("recv", tensor, src, group, sync_op)


def isend(tensor: Array, dst: int, group: Group | None = None) -> Task:
    """Start a `send`."""
    return send(tensor, dst, group, sync_op=False)


def irecv(tensor: Array, src: int, group: Group | None = None) -> Task:
    """Start a `recv`."""
    return recv(tensor, src, group, sync_op=False)
