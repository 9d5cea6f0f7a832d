"""One rank errs. Every rank must raise the same error, keep its data, and be able to go on."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

import planner.spmd as dist
from placements import PlacementError
from planner import PlanError
from planner.spmd import Partial, Replicate, Shard
from tests.spmd.kit import SIZE, raises

LINE = dist.ProcessMesh([0, 1, 2, 3], ["x"])


def refused(call, *words, kind=dist.MismatchError):
    with raises(kind, *words) as caught:
        call()
    messages = []
    dist.all_gather(messages, np.frombuffer(caught[0].encode(), np.uint8))
    assert [message.tobytes().decode() for message in messages] == caught * SIZE
    return caught[0]


def case_mismatched_collectives(rank):
    odd, x = rank == 2, np.full(4, rank, np.float32)
    backwards = dist.get_mesh_group(dist.ProcessMesh([3, 2, 1, 0]))
    for call, words in [
        (
            lambda: dist.broadcast(x, 0) if odd else dist.all_reduce(x),
            ["ranks 0-1, 3: all_reduce(float32[4], op=sum) at cases_errors.py:", "rank 2: broadc"],
        ),
        (lambda: dist.barrier() if odd else dist.all_reduce(x), ["rank 2: barrier"]),
        (lambda: dist.all_reduce(x.reshape(2, 2) if odd else x), ["float32[2, 2]"]),
        (lambda: dist.all_reduce(x.view(np.int32) if odd else x), ["int32[4]"]),
        (lambda: dist.all_reduce(x, "max" if odd else "sum"), ["op=max"]),
        (lambda: dist.all_reduce(x, group=backwards if odd else None), ["different orders"]),
        (lambda: dist.broadcast(x, int(odd)), ["src=1"]),
        (lambda: dist.reduce(x, int(odd)), ["dst=1"]),
        (lambda: dist.gather(x, [], int(odd)), ["dst=1"]),
        (lambda: dist.gather(x), ["gather_list must be"]),
        (lambda: dist.all_gather(x, np.ones(1 + odd, "f4")), ["has an array of shape (4,)"]),
        (lambda: dist.all_gather(np.split(x, 4), np.ones(1 + odd, "f4")), ["has room for"]),
        (lambda: dist.all_gather([], x.astype("f8") if odd else x), ["float64"]),
        (lambda: dist.scatter(x[: 1 + odd], np.ones(4, "f4")), ["rank 2", "room for shape (2,)"]),
        (lambda: dist.reduce_scatter(x[: 1 + odd], np.ones(4, "f4")), ["brings shapes"]),
        (lambda: dist.alltoall(x, np.ones(4 + 4 * odd, "f4")), ["has an array of shape (4,)"]),
        (lambda: dist.all_reduce(x[: 4 - odd], sync_op=False).wait(), ["float32[3]"]),
    ]:
        yield refused(call, *words)
        assert x.tolist() == [rank] * 4


def case_one_rank_brings_a_bad_argument(rank):
    x, out = np.full(4, rank, np.float32), np.zeros((4, 4), np.float32)
    for bad, words in [
        ([1.0] * 4, "plain numpy array, not list"),
        (None, "not NoneType"),
        (np.float32(1), "scalar"),
        (np.broadcast_to(x, 4), "read-only"),
        (as_strided(x, (4,), (0,)), "share memory"),
        (as_strided(x, (2, 2), (4, 4)), "share memory"),
        (np.ma.array(x), "MaskedArray"),
        (x.astype(">f4"), "byte order"),
        (x.astype(object), "unknown dtype"),
    ]:
        given = bad if rank == 1 else x
        yield refused(lambda given=given: dist.all_reduce(given), "rank 1: all_reduce", words)
    for bad, words in [
        ([out[0]] * 4, "[0] and tensor_list[1] share memory"),
        (list(out[:3]), "must have 4 arrays"),
        ([None] * 4, "tensor_list[0] must be"),
        (out.astype("f8"), "must be float32"),
        ((), "must have 4 arrays"),
    ]:
        given = bad if rank == 3 else out
        yield refused(lambda given=given: dist.all_gather(given, x), "rank 3", words)
    assert x.tolist() == [rank] * 4 and not out.any()


def case_every_rank_brings_a_bad_argument(rank):
    x = np.ones(6, np.int32)
    for call, words in [
        (lambda: dist.all_reduce(x, "avg"), "op 'avg' needs a float"),
        (lambda: dist.all_reduce(x, dist.get_group().ranks), "op must be"),
        (lambda: dist.all_reduce(x, sync_op=None), "True or False"),
        (lambda: dist.all_reduce(x, group=0), "group must"),
        (lambda: dist.broadcast(x, 4), "4 is not among ranks 0-3"),
        (lambda: dist.broadcast(x, 1.0), "integer"),
        (lambda: dist.send(x, -1), "-1 is not among"),
        (lambda: dist.alltoall([], x), "must divide among 4"),
        (lambda: dist.new_group([0, 0]), "distinct"),
        (lambda: dist.new_group([]), "one or more"),
        (lambda: dist.new_group([4]), "only ranks 0-3"),
        (lambda: dist.new_group(backend="nccl"), "launcher chooses"),
        (lambda: dist.new_group(timeout=0), "above 0"),
        (lambda: dist.shard_tensor(x, dist.ProcessMesh([4]), []), "only ranks 0-3"),
        (lambda: dist.shard_tensor(x, LINE), "give placements"),
        (lambda: dist.shard_tensor([[1], []], LINE, []), "nested lists"),
        (lambda: dist.shard_tensor(x, LINE, [Shard(1)]), "at least 2 dims"),
        (lambda: dist.dtensor_from_fn(np.ones, LINE, []), "give the whole shape"),
        (
            lambda: dist.dtensor_from_fn(lambda shape, index: x, LINE, "S(0)", 8),
            "asked for shape (2,)",
        ),
        (lambda: dist.reshard(x, LINE, []), "expected a DistTensor"),
        (lambda: np.asarray(dist.shard_tensor(x, LINE, [])), ".local"),
    ]:
        yield refused(call, words, kind=(PlanError, PlacementError))


def case_following_the_advice_gives_the_right_result(rank):
    mine = np.full(2, rank, "float32")
    for x in (mine[0], np.broadcast_to(mine[0], 2), as_strided(mine, (2,), (0,))):
        with raises(PlanError, "x = numpy.array(x)"):
            dist.all_reduce(x)
        dist.all_reduce(x := np.array(x))
        assert (x == 6).all()
    with raises(PlanError, "astype('float32')"):
        dist.all_reduce(swapped := mine.astype(">f4"))
    dist.all_reduce(x := swapped.astype("float32"))
    assert x.tolist() == [6, 6]

    six = np.arange(6)
    with raises(PlanError, "array_split"):
        dist.reduce_scatter(np.zeros(2, int), six)
    pieces = np.array_split(six, SIZE)
    dist.reduce_scatter(out := np.empty_like(pieces[rank]), pieces)
    assert out.tolist() == [[0, 4], [8, 12], [16], [20]][rank]

    for make in (dist.shard_tensor, dist.dtensor_from_local):
        with raises(PlanError, "Shard(dim)", "Partial()"):
            make(mine, LINE, [Replicate()])
    addends = dist.dtensor_from_local(mine, LINE, [Partial()])
    with raises(PlanError, "use reshard"):
        dist.shard_tensor(addends, LINE, [Replicate()])
    assert dist.reshard(addends, LINE, [Replicate()]).local.tolist() == [6, 6]


def case_mismatched_send_and_recv(rank):
    x = np.full(2 + rank % 2, rank)
    with raises(dist.MismatchError, "send(int64[2]", "recv(int64[3]") as caught:
        (dist.recv if rank % 2 else dist.send)(x, rank ^ 1)
    assert set(x.tolist()) == {rank}
    yield caught


def case_mismatched_tensors(rank):
    odd, whole = rank == 2, np.arange(16.0).reshape(4, 4)
    rows = dist.shard_tensor(whole, LINE, [Shard(0)])

    def fails_on_one(shape):
        return np.ones(shape) * (1 // (not odd))

    for call, words in [
        (lambda: dist.shard_tensor(whole + odd, LINE, [Shard(0)]), "other data than rank 0"),
        (lambda: dist.shard_tensor(whole, LINE, [Shard(int(odd))]), "S(1)"),
        (lambda: dist.reshard(rows, LINE, [Partial() if odd else Shard(1)]), "P(sum)"),
        (lambda: dist.reshard(rows, LINE, [Shard(2 * odd)]), "at least 3 dims"),
        (lambda: dist.reshard(rows, LINE, "R", out=np.zeros((4, 4 + odd))), "out is float64[4, 5]"),
        (lambda: dist.reshard(rows, rows.layout, out=rows.local if odd else None), "overlaps"),
        (lambda: dist.all_reduce(whole) if odd else dist.unshard_dtensor(rows), "unshard_dtensor"),
        (lambda: dist.dtensor_from_local(whole + odd, LINE, [Replicate()]), "replica of rank 0"),
        (lambda: dist.dtensor_from_local(whole[:, odd:], LINE, [Shard(0)]), "has shape (4, 3)"),
        (lambda: dist.dtensor_from_local(whole[0] if odd else whole, LINE, "S(0)"), "1-d"),
        (lambda: dist.dtensor_from_local(whole[odd:], LINE, [Partial()]), "has shape (3, 4)"),
        (lambda: dist.dtensor_from_fn(fails_on_one, LINE, [], 3), "ZeroDivisionError"),
    ]:
        yield refused(call, "rank 2", words)
    with raises(PlanError, "arguments given"):
        dist.dtensor_from_fn(np.eye, LINE, [Shard(0)], (4, 4))
    assert dist.unshard_dtensor(rows).tolist() == np.arange(16.0).reshape(4, 4).tolist()
    dist.dtensor_from_local(whole + odd, LINE, [], check=False)
    dist.shard_tensor(whole + odd, LINE, [], check=False)
