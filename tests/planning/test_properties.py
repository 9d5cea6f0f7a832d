"""Random reshards against the oracle. `python -m tests.stress` runs many more."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placements import Layout, Partial, ProcessMesh, Shard
from planner import PlanError, plan_reshard
from planner.plan.baselines import paddle_rule, replicate_then_slice
from tests import stress
from tests.support import checks, oracle, problems

REGULAR = {"slice", "to_partial", "scale", "all_gather", "reduce_scatter", "all_reduce"}
REGULAR |= {"all_to_all", "permute"}


@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_results_bytes_and_figures_are_right(rng):
    stress.one(rng)


@given(problems.drawn(problems.even_pair, 24))
def test_even_pairs_always_have_a_regular_plan_within_the_larger_end(pair):
    plan, free = plan_reshard(*pair, ops="regular"), plan_reshard(*pair)
    assert {step.kind for step in plan.steps} <= REGULAR
    assert free.traffic_bytes <= plan.traffic_bytes
    checks.check_run(plan)
    if not plan.dst.partial_status:
        ends = max(math.prod(end.local_shape(0)) for end in pair) * 4
        assert plan.largest_shard_bytes == free.largest_shard_bytes == ends
    for index, step in enumerate(plan.steps):
        sizes = {}
        for t in plan.transfers():
            if t.step == index:
                size = math.prod(sum(b - a for a, b in runs) for runs in t.region)
                sizes[t.sender, t.receiver] = sizes.get((t.sender, t.receiver), 0) + size
        within = {(a, b) for group in step.groups() for a in group for b in group if a != b}
        assert set(sizes) <= within
        if step.kind in ("all_to_all", "all_gather", "reduce_scatter"):
            assert set(sizes) == within and len(set(sizes.values())) == 1
        if step.kind == "permute":
            assert len(sizes) == len({a for a, _ in sizes}) == len({b for _, b in sizes})


@given(problems.drawn(problems.pair))
def test_the_floor_is_at_least_the_documented_bounds(pair):
    src, dst = pair
    if dst.partial_status or not src.nbytes:
        return
    held, wanted = (
        {
            rank: set(oracle.flat_indices(layout, coords))
            for rank, coords in oracle.coordinates(layout.mesh).items()
        }
        for layout in pair
    )
    addends = math.prod(src.mesh.shape[axis] for axis in src.partial_status)
    if addends == 1:
        least = max(len(need - held.get(rank, set())) for rank, need in wanted.items())
        for rank, own in held.items():
            alone = own.difference(*(other for r, other in held.items() if r != rank))
            needed = set().union(*(need for r, need in wanted.items() if r != rank))
            least = max(least, len(alone & needed))
    else:
        copies = sum(map(len, wanted.values())) // math.prod(src.shape)
        spread = math.prod(src.shape) * (addends + copies - 2) / len(held | wanted)
        least = max(spread, *map(len, wanted.values()))
    assert plan_reshard(src, dst).floor_bytes >= least * src.dtype.itemsize


@settings(max_examples=80)
@given(problems.drawn(problems.pair))
def test_baselines_are_right_and_never_cheaper(pair):
    best = plan_reshard(*pair)
    for plan in filter(None, [replicate_then_slice(*pair), paddle_rule(*pair)]):
        checks.check_run(plan)
        risky = any(step.may_overflow for step in plan.steps)  # as frameworks do in float16
        assert risky or plan.traffic_bytes >= best.traffic_bytes


def test_the_floor_counts_what_some_replicas_of_an_addend_keep():
    """The 3 holders of an addend's 24 elements want 6 of them, so each must send 18 / 3."""
    mesh = ProcessMesh.from_shape([2, 2, 3])
    src = Layout(mesh, [Partial(), Shard(0)], shape=(6, 8), dtype="int8")
    plan = plan_reshard(
        src, Layout(mesh, [Shard(1), Shard(1), Shard(0)], shape=(6, 8), dtype="int8")
    )
    assert plan.floor_bytes == 6
    checks.check_figures(plan)


def test_regular_says_what_to_use_when_it_has_no_plan():
    src = Layout(ProcessMesh([0]), shape=(8,))
    dst = Layout(ProcessMesh([0, 1, 2, 3]), [Shard(0)], shape=(8,))
    with pytest.raises(PlanError, match='ops="any"'):
        plan_reshard(src, dst, ops="regular")


def test_regular_parks_axes_rather_than_gathering_a_dim_whose_cuts_do_not_nest():
    mesh = ProcessMesh.from_shape({"x": 4})
    src, dst = (Layout(mesh, [Shard(0)], shape=(10, 64), split=s) for s in ("chunk", "balanced"))
    plan = plan_reshard(src, dst, ops="regular")
    assert [step.kind for step in plan.steps] == ["all_to_all", "all_to_all"]
    checks.check_run(plan)


def test_a_mesh_and_its_refinement_are_one_mesh():
    mesh = ProcessMesh.from_shape({"tp": 8})
    heads = Layout(mesh.split_axis("tp", {"kv": 4, "rep": 2}), [Shard(0)], shape=(16, 4))
    plan = plan_reshard(Layout(mesh, [Shard(0)], shape=(16, 4)), heads, ops="regular")
    assert [(step.kind, step.groups()) for step in plan.steps] == [
        ("all_gather", ((0, 1), (2, 3), (4, 5), (6, 7)))
    ]


@pytest.mark.parametrize("ops", ["any", "regular"])
@pytest.mark.parametrize("ranks", [(1, 0, 3, 2), (0, 2, 1, 3)])
def test_addends_in_another_order_need_no_traffic(ranks, ops):
    meshes = (ProcessMesh.from_shape([2, 2], ranks=order) for order in (range(4), ranks))
    plan = plan_reshard(*(Layout(mesh, [Partial()] * 2, shape=(8,)) for mesh in meshes), ops=ops)
    assert plan.traffic_bytes == 0
    checks.check_run(plan)


def test_equivalent_layouts_need_no_traffic():
    mesh, turned = ProcessMesh([[0, 1], [2, 3]]), ProcessMesh([[0, 2], [1, 3]])
    a = Layout(mesh, [Shard(0), Partial("max")], shape=(5, 3))
    b = Layout(turned, [Partial("max"), Shard(0)], shape=(5, 3))
    assert a.equivalent(b) and plan_reshard(a, b).traffic_bytes == 0
    checks.check_run(plan_reshard(a, b))
    assert plan_reshard(a, a).steps == ()
