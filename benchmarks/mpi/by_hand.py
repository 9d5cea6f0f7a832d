"""The four reshards of a square float32 tensor, written straight on mpi4py.

Each function takes a rank's two arrays, makes all its buffers and types, and yields (name, call).
"obvious" is the one MPI call for the job. The rest are the fastest ways that were found: whole
or in chunks that stay in cache, packed by numpy or by a datatype, received in place or staged.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from mpi4py import MPI

Ways = Iterator[tuple[str, Callable[[], object]]]

COMM = MPI.COMM_WORLD
ME, SIZE = COMM.rank, COMM.size
TURNS = [((ME + hop) % SIZE, (ME - hop) % SIZE) for hop in range(1, SIZE)]
CHUNK_BYTES = (2**19, 2**21)


def chunkings(block: np.ndarray) -> Iterator[tuple[str, list[slice]]]:
    """Yield ways to cut a block's rows: not at all, and into each chunk size that is smaller."""
    yield "whole", [slice(0, len(block))]
    for size in CHUNK_BYTES:
        if size < block.nbytes:
            rows = size // block[0].nbytes
            yield f"{size >> 10} KiB", [slice(at, at + rows) for at in range(0, len(block), rows)]


def in_turn(calls: list[Callable[[], object]]) -> Callable[[], None]:
    def run() -> None:
        for call in calls:
            call()

    return run


def swap(send: object, to: int, receive: object, source: int) -> Callable[[], object]:
    return partial(COMM.Sendrecv, send, to, 0, receive, source, 0)


def alltoallw(local: np.ndarray, out: np.ndarray, columns: int) -> Callable[[], object]:
    """mpi4py-fft's method: one Alltoallw, with a subarray type for each peer."""
    block = (len(local), columns)
    sent, received = (
        [MPI.FLOAT.Create_subarray(array.shape, block, start).Commit() for start in starts]
        for array, starts in (
            (local, [(0, peer * columns % local.shape[1]) for peer in range(SIZE)]),
            (out, [(peer * len(local), 0) for peer in range(SIZE)]),
        )
    )
    counts = ([1] * SIZE, [0] * SIZE)
    return partial(COMM.Alltoallw, [local, counts, sent], [out, counts, received])


def rows_to_columns(local: np.ndarray, out: np.ndarray) -> Ways:
    mine, theirs = np.hsplit(local, SIZE), np.vsplit(out, SIZE)
    packed = np.empty((SIZE, *mine[0].shape), local.dtype)
    by_peer = local.reshape(len(local), SIZE, -1).swapaxes(0, 1)
    pack = partial(np.copyto, packed, by_peer)
    yield "obvious", in_turn([pack, partial(COMM.Alltoall, packed, out)])
    yield "Alltoallw", alltoallw(local, out, out.shape[1])
    for name, chunks in chunkings(mine[0]):
        calls, stage = [], packed[0][chunks[0]]
        for rows in chunks:
            for to, source in TURNS:
                calls.append(partial(np.copyto, stage, mine[to][rows]))
                calls.append(swap(stage, to, theirs[source][rows], source))
            calls.append(partial(np.copyto, theirs[ME][rows], mine[ME][rows]))
        yield f"pack, {name}", in_turn(calls)
    strided = MPI.FLOAT.Create_vector(len(local), out.shape[1], local.shape[1]).Commit()
    calls = [
        swap([local.ravel()[to * out.shape[1] :], 1, strided], to, theirs[source], source)
        for to, source in TURNS
    ]
    yield "vector type", in_turn([*calls, partial(np.copyto, theirs[ME], mine[ME])])


def gather(local: np.ndarray, out: np.ndarray) -> Ways:
    theirs = np.vsplit(out, SIZE)
    yield "obvious", partial(COMM.Allgather, local, out)
    yield "Alltoallw", alltoallw(local, out, out.shape[1])
    keep = partial(np.copyto, theirs[ME], local)
    yield "in place", in_turn([keep, partial(COMM.Allgather, MPI.IN_PLACE, out)])
    for name, chunks in chunkings(local):
        calls = []
        for rows in chunks:
            calls.append(partial(np.copyto, theirs[ME][rows], local[rows]))
            calls += [swap(local[rows], to, theirs[source][rows], source) for to, source in TURNS]
        yield f"Sendrecv, {name}", in_turn(calls)


def _adding(local: np.ndarray, total: np.ndarray, rows: slice, stage: np.ndarray, direct: bool):
    """Yield the calls that leave the sum of some rows of this rank's block in `total`."""
    addends = np.vsplit(local, SIZE)
    so_far = addends[ME][rows]
    for turn, (to, source) in enumerate(TURNS):
        into = total[rows] if direct and not turn else stage
        yield swap(addends[to][rows], to, into, source)
        yield partial(np.add, so_far, into, total[rows])
        so_far = total[rows]


def reduce_scatter(local: np.ndarray, out: np.ndarray) -> Ways:
    yield "obvious", partial(COMM.Reduce_scatter_block, local, out)
    for name, chunks in chunkings(out):
        stage = np.empty_like(out[chunks[0]])
        for direct in (True, False)[: len(chunks)]:
            calls = [call for rows in chunks for call in _adding(local, out, rows, stage, direct)]
            yield f"add{'' if direct else ' staged'}, {name}", in_turn(calls)


def all_reduce(local: np.ndarray, out: np.ndarray) -> Ways:
    yield "obvious", partial(COMM.Allreduce, local, out)
    sums = np.vsplit(out, SIZE)
    for name, chunks in chunkings(sums[ME]):
        calls, stage = [], np.empty_like(sums[ME][chunks[0]])
        for rows in chunks:
            calls += _adding(local, sums[ME], rows, stage, True)
            calls += [swap(sums[ME][rows], to, sums[source][rows], source) for to, source in TURNS]
        yield f"add, {name}", in_turn(calls)
        if len(chunks) == 1:
            finish = partial(COMM.Allgather, MPI.IN_PLACE, out)
            yield "add, Allgather", in_turn([*calls[: -len(TURNS)], finish])


WAYS = {
    ("S(0)", "S(1)"): rows_to_columns,
    ("S(0)", "R"): gather,
    ("P", "S(0)"): reduce_scatter,
    ("P", "R"): all_reduce,
}
