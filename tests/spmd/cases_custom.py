"""Custom collectives in reshard, unshard_dtensor and einsum."""

import numpy as np

import planner.spmd as dist
from planner import CustomCollective, PlanError, Topology
from tests.spmd.kit import SIZE, raises, reduced, same, strided, values

LINE = dist.ProcessMesh([2, 0, 3, 1], ["x"])
GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
H100 = Topology.preset("h100")


def options(kind, function, name="mine"):
    custom = CustomCollective(name, kind, function=function, cost=lambda step: 0.0)
    return {"topology": H100, "collectives": [custom]}


def swap(rows, group):
    """Send row i to member i, and return the rows that they send."""
    found = np.array(rows)
    others = [at for at in range(len(group.ranks)) if at != group.index]
    group.exchange({at: rows[at] for at in others}, {at: found[at] for at in others})
    return found


def backwards_sum(send, out, group):
    """No built-in step adds in this order, so the bits show that this function ran."""
    rows = send if send.ndim == 2 else [send] * len(group.ranks)
    out[...] = reduced(swap(rows, group)[::-1])


def case_custom_reductions_give_their_own_bits(rank):
    addends = [values(peer, (8, 5000)) for peer in LINE.process_ids]
    expected, at = reduced(addends[::-1]), LINE.process_ids.index(rank)
    assert not np.array_equal(expected, reduced(addends))
    tensor = dist.dtensor_from_local(strided(addends[at]), LINE, "P")
    mine = options("all_reduce", backwards_sum)
    yield same(dist.reshard(tensor, LINE, "R", **mine).local, expected)
    yield same(dist.unshard_dtensor(tensor, **mine), expected)
    out = strided(np.zeros((2, 5000), np.float32))
    dist.reshard(tensor, LINE, "S(0)", out=out, **options("reduce_scatter", backwards_sum))
    yield same(out, expected[2 * at : 2 * at + 2])
    yield same(dist.unshard_dtensor(tensor), reduced(addends))


def case_custom_moves_beside_a_task(rank):
    whole, total, ran = values(5, (8, 4)), np.ones(3), []

    def move(send, out, group):
        ran.append(group.ranks)
        out[...] = swap(send if send.ndim == 2 else [send] * len(group.ranks), group)

    task = dist.all_reduce(total, group=dist.new_group(), sync_op=False)
    rows = dist.shard_tensor(whole, GRID, "R,S(0)")
    columns = dist.reshard(rows, GRID, "R,S(1)", **options("all_to_all", move))
    yield same(columns.local, np.hsplit(whole, 2)[rank % 2])
    yield same(dist.unshard_dtensor(columns, **options("all_gather", move)), whole)
    assert ran == [(rank & 2, rank | 1)] * 2 and task.wait() and total.tolist() == [SIZE] * 3


def case_a_custom_function_in_einsum_may_make_calls_itself(rank):
    ran = []

    def nested(send, out, group):
        ran.append(group.op)
        out[...] = send
        dist.all_reduce(out)

    a, b = np.arange(16.0).reshape(2, 8), np.arange(24.0).reshape(8, 3)
    left, right = dist.shard_tensor(a, LINE, "S(1)"), dist.shard_tensor(b, LINE, "S(0)")
    product = dist.einsum("ij,jk->ik", left, right, placements="R", **options("all_reduce", nested))
    yield same(product.local, a @ b)
    assert ran == ["sum"]


def case_ranks_with_different_custom_collectives_all_raise(rank):
    tensor = dist.dtensor_from_local(np.ones(8), LINE, "P")
    mine = options("all_reduce", backwards_sum)
    for odd in ({}, options("all_reduce", backwards_sum, "other"), {"collectives": [1]}):
        with raises(dist.MismatchError, "rank 1: reshard", "custom all_reduce 'mine'"):
            dist.reshard(tensor, LINE, "R", **(odd if rank == 1 else mine))
    with raises(PlanError, "need a topology"):
        dist.reshard(tensor, LINE, "R", collectives=mine["collectives"])
    yield same(dist.unshard_dtensor(tensor, **mine), np.full(8, 4.0))


def misfit():
    """Rank 1 sends rank 0 too much, which ends the run."""

    def function(send, out, group):
        peer = 1 - group.index
        group.exchange({peer: np.zeros(1 + group.index)}, {peer: np.zeros(1)})

    pair = dist.ProcessMesh([0, 1])
    tensor = dist.dtensor_from_local(np.ones(8), pair, "P")
    dist.reshard(tensor, pair, "R", **options("all_reduce", function))
