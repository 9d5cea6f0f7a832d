"""Each collective against numpy. Each case runs on every rank, and yields what it got."""

import itertools
import time

import numpy as np

import planner.spmd as dist
from planner.spmd import world
from tests.spmd.kit import DTYPES, FORMS, SIZE, ops_for, reduced, same, strided, values

RANKS = range(SIZE)
SHAPES = [(), (0, 3), (7,), (3, 5), (4099,)]


def variants():
    """Every dtype, and every shape in every memory order."""
    return zip(DTYPES, itertools.cycle(SHAPES), itertools.cycle(FORMS))


def case_all_reduce_every_dtype_and_op(rank):
    for dtype in DTYPES:
        for op in ops_for(dtype):
            x = values(rank, 11, dtype)
            dist.all_reduce(x, dist.ReduceOp[op.upper()])
            yield same(x, reduced([values(peer, 11, dtype) for peer in RANKS], op))


def case_reductions_of_every_shape(rank):
    for root, (dtype, shape, form) in zip(itertools.cycle(RANKS), variants()):
        op = ops_for(dtype)[0]
        inputs = [values(peer, shape, dtype) for peer in RANKS]
        x, y = form(inputs[rank]), form(inputs[rank])
        dist.all_reduce(x, op)
        dist.reduce(y, root, op)
        yield same(x, reduced(inputs, op))
        yield same(y, x if rank == root else inputs[rank])


def case_reductions_of_several_batches(rank):
    group = dist.new_group([0, 2, 3])
    for dtype in ("float64", "float16") * group.is_member():
        inputs = [values(peer, 2_200_007 // np.dtype(dtype).itemsize, dtype) for peer in (0, 2, 3)]
        x, y, expected = inputs[group.rank].copy(), inputs[group.rank].copy(), reduced(inputs)
        dist.all_reduce(x, group=group)
        dist.reduce(y, 3, group=group)
        yield same(x, expected)
        yield same(y, expected if rank == 3 else inputs[group.rank])


def case_reduce_scatter(rank):
    for dtype, shape, form in variants():
        op = ops_for(dtype)[-1]
        inputs = [values(peer, (SIZE, *shape), dtype) for peer in RANKS]
        mine, expected = inputs[rank], reduced(inputs, op)[rank, ...]
        for given in (form(mine), [form(mine[at, ...]) for at in RANKS]):
            out = form(np.zeros(shape, dtype))
            dist.reduce_scatter(out, given, op)
            yield same(out, expected)
            same(np.array(given), mine)


def case_reduce_scatter_uneven_and_in_place(rank):
    cuts, expected = [5, 5, 8], reduced([values(peer, (12, 2)) for peer in RANKS])
    for form in FORMS:
        pieces = np.split(form(values(rank, (12, 2))), cuts)
        dist.reduce_scatter(pieces[rank], pieces)
        yield same(pieces[rank], np.split(expected, cuts)[rank])
        whole = form(values(rank, (12, 2)))
        dist.reduce_scatter(whole[1:4], whole)
        yield same(whole[1:4], expected[3 * rank : 3 * rank + 3])


def case_all_gather_and_gather(rank):
    for root, (dtype, shape, form) in zip(itertools.cycle(RANKS), variants()):
        expected = values(1, (SIZE, *shape), dtype)
        x, blank = form(expected[rank, ...]), np.zeros_like(expected)
        for out in ([], [form(blank[at, ...]) for at in RANKS], form(blank)):
            kept = list(out) if isinstance(out, list) else out
            dist.all_gather(out, x)
            yield same(np.array(kept if len(kept) else out), expected)
        out = [] if rank == root else None
        dist.gather(x, out, root)
        if rank == root:
            yield same(np.array(out), expected)


def case_gathers_uneven_and_in_place(rank):
    whole, cuts = values(2, (9, 2)), [4, 4, 5]
    pieces, found = np.split(whole, cuts), []
    dist.all_gather(found, pieces[rank])
    yield from map(same, found, pieces)
    for form in FORMS:
        out = form(np.zeros_like(whole))
        own = np.split(out, cuts)[rank]
        own[...] = pieces[rank]
        dist.all_gather(out, own)
        yield same(out, whole)
        out = form(np.zeros_like(whole))
        out[2 : 2 + len(own)] = pieces[rank]
        dist.gather(out[2 : 2 + len(own)], out, dst=3)
        if rank == 3:
            yield same(out, whole)


def case_broadcast_and_scatter(rank):
    for root, (dtype, shape, form) in zip(itertools.cycle(RANKS), variants()):
        x = form(values(rank, shape, dtype))
        x.flags.writeable = rank != root
        dist.broadcast(x, root)
        yield same(x, values(root, shape, dtype))
        whole = values(3, (SIZE, *shape), dtype)
        for given in (form(whole), [form(whole[at, ...]) for at in RANKS]):
            out = form(np.zeros(shape, dtype))
            dist.scatter(out, given if rank == root else None, root)
            yield same(out, whole[rank, ...])
    pieces = np.split(np.arange(6), [1, 1, 4])
    out = np.zeros_like(pieces[rank])
    dist.scatter(out, pieces)
    yield same(out, pieces[rank])


def case_alltoall(rank):
    for dtype, shape, form in variants():
        table = values(4, (SIZE, SIZE, *shape), dtype)
        found, x = [], form(table[rank])
        dist.alltoall(found, [x[at, ...] for at in RANKS])
        yield same(np.array(found), table[:, rank])
        dist.alltoall(x, x)
        yield same(x, table[:, rank])


def case_alltoall_uneven(rank):
    def piece(sender, receiver):
        return values([sender, receiver], ((sender + 2 * receiver) % 3, 2))

    expected = [piece(peer, rank) for peer in RANKS]
    for out in ([], [np.zeros_like(x) for x in expected], np.zeros_like(np.concatenate(expected))):
        dist.alltoall(out, [piece(rank, peer) for peer in RANKS])
        yield same(np.vstack(out), np.concatenate(expected))


def case_send_and_recv(rank):
    for dtype, shape, form in variants():
        x = form(values(rank, shape, dtype))
        (dist.send if rank < 2 else dist.recv)(x, rank ^ 2)
        yield same(x, values(rank % 2, shape, dtype))


def case_sends_keep_their_order_beside_collectives(rank):
    for shift in (1, 0):
        inbox, total = np.zeros((5, 3), int), np.ones(3, int)
        tasks = [dist.isend(np.full(3, 10 * rank + at), (rank + shift) % SIZE) for at in range(5)]
        dist.all_reduce(total)
        tasks += [dist.irecv(row, (rank - shift) % SIZE) for row in inbox]
        assert all(task.wait() for task in reversed(tasks)) and total.tolist() == [SIZE] * 3
        assert inbox.T.tolist() == [[10 * ((rank - shift) % SIZE) + at for at in range(5)]] * 3


def case_a_group_of_one(rank):
    group, x, found = dist.new_group([rank]), strided(values(rank, 3, "float16")), []
    dist.all_reduce(x, "avg", group)
    dist.broadcast(x, rank, group)
    dist.all_gather(found, x, group)
    out = np.zeros_like(x)
    dist.reduce_scatter(out, found, group=group)
    yield same(out, values(rank, 3, "float16"))


def case_barrier_holds_every_rank(rank):
    time.sleep(0.03 * (rank == 2))
    arrived = np.array(time.time())
    dist.barrier()
    left = time.time()
    dist.all_reduce(arrived, dist.ReduceOp.MAX)
    assert left >= arrived


def case_messages_are_split_at_the_backends_limit(rank):
    transport = world.current().scheduler.link
    start, sizes = transport.start, []

    def spy(sends, receives):
        sizes.extend(len(message[2]) for message in (*sends, *receives))
        return start(sends, receives)

    transport.max_message_bytes, transport.start = 37, spy
    x, whole = values(rank, 50), values(9, (9, 10))
    dist.all_reduce(x)
    yield same(x, reduced([values(peer, 50) for peer in RANKS]))
    tensor = dist.shard_tensor(whole, dist.ProcessMesh([0, 1, 2, 3]), [dist.Shard(1)])
    yield same(dist.unshard_dtensor(tensor), whole)
    del transport.max_message_bytes, transport.start
    assert max(sizes) == 37
