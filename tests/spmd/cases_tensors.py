"""DistTensor against the oracle. Each case runs on every rank, and yields what it got."""

import random
import tracemalloc

import numpy as np

import planner.spmd as dist
from planner import PlanError, plan_reshard
from planner.backends import Emulator
from planner.spmd import Partial, Replicate, Shard
from tests.einsum import einsums
from tests.spmd.kit import DTYPES, SETTINGS, SIZE, raises, reduced, same, strided, values
from tests.support import oracle, problems

LINE = dist.ProcessMesh([0, 1, 2, 3], ["x"])
GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])


def check(tensor, layout, expected, tolerance=0.0):
    """Bring every shard to every rank, for the oracle to judge."""
    assert tensor.layout == layout
    assert (tensor.local is None) == (dist.get_rank() not in layout.mesh)
    shards = []
    dist.all_gather(shards, np.zeros(0, layout.dtype) if tensor.local is None else tensor.local)
    held = {rank: shards[rank] for rank in layout.mesh.process_ids}
    oracle.check(layout, held, expected, tolerance=tolerance)
    return tensor.local


def pairs():
    for seed in range(SETTINGS["random_cases"]):
        yield seed, *problems.pair(random.Random(seed), SIZE)


def case_random_reshards_match_the_oracle_and_the_plan_emulator(rank):
    for seed, src, dst in pairs():
        expected, shards = oracle.make(src, seed)
        local, out = shards.get(rank), None
        if seed % 2 and local is not None:
            local = strided(local)
        if seed % 3 == 0 and rank in dst.mesh:
            out = strided(np.zeros(dst.local_shape(rank), dst.dtype))
        result = dist.reshard(dist.dtensor_from_local(local, src), dst, out=out)
        yield check(result, dst, expected, oracle.tolerance(src))
        assert out is None or result.local is out
        if local is not None:
            same(local, shards[rank])
        if rank in dst.mesh:
            same(result.local, Emulator().run(plan_reshard(src, dst), shards)[rank])


def case_random_layouts_from_data_and_from_a_function(rank):
    for seed, layout, _ in pairs():
        whole = values(seed, layout.shape, layout.dtype)
        if layout.partial_status and layout.dtype.kind in "fVc":
            whole = np.array(whole.real.astype(float).round()).astype(layout.dtype)
        made = dist.dtensor_from_fn(lambda shape, index, whole=whole: whole[index], layout)
        for tensor in (dist.shard_tensor(whole, layout), made):
            yield check(tensor, layout, whole.astype(float) if whole.dtype.kind == "V" else whole)
        back = dist.unshard_dtensor(made)
        assert (back is None) == (rank not in layout.mesh)
        if back is not None:
            same(back, whole)


def case_random_layouts_are_inferred_from_their_shards(rank):
    for seed, layout, _ in pairs():
        if rank in layout.mesh and not (layout.sizes and layout.split_factors):
            local = oracle.make(layout, seed)[1][rank]
            found = dist.dtensor_from_local(
                local, layout.mesh, layout.placements, split=layout.split
            )
            assert found.local is local and found.layout.equivalent(layout)


def case_every_dtype_as_paddle_would_write_it(rank):
    for dtype in DTYPES:
        whole = values(5, (5, 3), dtype)
        rows = dist.shard_tensor(strided(whole), LINE, [Shard(0)])
        assert (rows.shape, rows.dtype, rows.process_mesh) == ((5, 3), dtype, LINE)
        same(rows.local, whole[2 * rank : 2 * rank + 2])
        columns = dist.reshard(rows, LINE, [Shard(1)])
        assert columns.placements == (Shard(1),)
        yield same(columns.local, whole[:, rank : rank + 1])


def case_a_partial_reduces_to_the_bits_of_all_reduce(rank):
    for dtype in ("float32", "bfloat16"):
        local = values(rank, (9, 5), dtype)
        whole = dist.unshard_dtensor(dist.dtensor_from_local(local, LINE, [Partial()]))
        dist.all_reduce(local)
        yield same(same(whole, local), reduced([values(r, (9, 5), dtype) for r in range(SIZE)]))


def case_pipeline_stages_on_separate_meshes(rank):
    first, second, whole = GRID[0], dist.ProcessMesh([2]), values(6, (6, 4))
    half = whole[3 * rank : 3 * rank + 3] if rank < 2 else None
    for tensor in (
        dist.shard_tensor(whole, first, "S(0)"),
        dist.dtensor_from_local(half, first, [Shard(0)], shape=(6, 4), dtype="float32"),
        dist.dtensor_from_local(whole[:3] if half is None else half, first, [Shard(0)]),
    ):
        if rank != 3:  # in neither mesh, so it need not call
            moved = dist.reshard(tensor, second, [Replicate()])
            assert (moved.local is None) == (rank < 2)
            if rank == 2:
                same(moved.local, whole)


def case_reshard_options(rank):
    whole = values(7, (10, 4000))
    rows = dist.shard_tensor(whole, LINE, [Shard(0)], split="balanced")
    same(rows.local, np.array_split(whole, SIZE)[rank])
    ragged = dist.reshard(rows, LINE, [Shard(0)], sizes={0: [0, 7, 1, 2]})
    same(ragged.local, np.split(whole, [0, 7, 8])[rank])
    columns = dist.reshard(rows, LINE, "S(1)", max_scratch="20KiB")
    assert plan_reshard(rows.layout, columns.layout, max_scratch="20KiB").rounds > 1
    yield same(columns.local, np.split(whole, SIZE, axis=1)[rank])
    again = dist.reshard(rows, rows.layout)
    assert not np.shares_memory(same(again.local, rows.local), rows.local)
    assert not np.shares_memory(rows.local, whole)
    cast = dist.shard_tensor([[1, 2], [3, 4]], GRID, [Shard(0), Shard(1)], "bf16")
    same(cast.local, np.array([[rank + 1]], "bfloat16"))


def case_from_fn_builds_only_the_shard(rank):
    tracemalloc.start()
    ones = dist.dtensor_from_fn(np.ones, LINE, [Shard(0)], shape=[4096, 1024], dtype="int8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    same(ones.local, np.ones((1024, 1024), "int8"))
    assert peak < 1.2 * ones.local.nbytes, peak
    sevens = dist.dtensor_from_fn(np.full, GRID, [Partial(), Shard(0)], 5, 7)
    same(dist.unshard_dtensor(sevens), np.full(5, 7))


def case_from_fn_is_what_the_function_returns(rank):
    seeded = np.random.default_rng
    for fn, args, kwargs, expected in [
        (np.fromfunction, [lambda i: i], {"shape": (6,)}, np.arange(6.0)),
        (seeded(7).normal, [], {"size": (6, 3)}, seeded(7).normal(size=(6, 3))),
        (seeded(rank).permutation, [9], {}, seeded(0).permutation(9)),
        (np.eye, [5], {}, np.eye(5)),
        (np.arange, [2, 9], {}, np.arange(2, 9)),
        (np.full, [(4, 2), [[1], [2], [3], [4]]], {}, np.repeat([[1], [2], [3], [4]], 2, 1)),
        (lambda: np.tri(4), [], {}, np.tri(4)),
        (lambda shape: np.arange(*shape), [6], {}, np.arange(6)),
    ]:
        made = dist.dtensor_from_fn(fn, GRID, [Shard(0), Partial()], *args, **kwargs)
        same(dist.unshard_dtensor(made), expected)


def case_from_fn_leaves_the_callers_array_alone(rank):
    mine = np.full(3, rank)
    tensor = dist.dtensor_from_fn(lambda shape: mine, LINE, [Replicate()], 3)
    assert tensor.local.tolist() == [0] * 3 and mine.tolist() == [rank] * 3
    assert not np.shares_memory(tensor.local, mine)


def case_einsum_matches_numpy(rank):
    for seed in range(SETTINGS["random_cases"] // 4):
        equation, layouts, dst = einsums.problem(random.Random(seed), SIZE)
        wholes, shards = zip(*[oracle.make(layout, n) for n, layout in enumerate(layouts)])
        tensors = [dist.DistTensor(held.get(rank), at) for held, at in zip(shards, layouts)]
        result = dist.einsum(equation, *tensors, placements=dst)
        expected = einsums.expected(equation, wholes, result.dtype)
        yield check(result, dst or result.layout, expected, einsums.tolerance(layouts))


def case_matmul_matches_numpy(rank):
    for shapes in ([(5, 6), (6, 3)], [(6,), (2, 6, 3)], [(2, 1, 5, 6), (3, 6, 2)], [(6,), (6,)]):
        a, b = (values(seed, shape, "int64") for seed, shape in enumerate(shapes))
        result = dist.shard_tensor(a, GRID, [Shard(-1)]) @ dist.shard_tensor(b, GRID, "R,S(0)")
        yield check(result, result.layout, a @ b)


def case_einsum_refuses_on_every_rank(rank):
    square, row = (dist.shard_tensor(np.ones(shape), LINE, "S(0)") for shape in [(4, 4), (1, 4)])
    with raises(dist.MismatchError, "'ij,jk'", "'ij,kj'"):
        dist.einsum("ij,kj" if rank == 2 else "ij,jk", square, square)
    with raises(PlanError, "cannot multiply shapes (4, 4) @ (1, 4)"):
        square @ row
    with raises(dist.MismatchError, "checksum"):
        square @ np.full((4, 4), rank)
    total = dist.einsum("ij->", square, placements="R")
    yield same(total.local, np.array(16.0))
