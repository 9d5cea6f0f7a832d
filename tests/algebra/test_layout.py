import numpy as np
import pytest
from hypothesis import given

from placements import (
    Layout,
    Partial,
    PlacementError,
    ProcessMesh,
    Replicate,
    Shard,
    StridedShard,
    parse_layout,
)
from tests.support import oracle, problems

MESH = ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
LINE = ProcessMesh.from_shape({"x": 4})


def test_views_of_one_layout():
    a = Layout(MESH, [Shard(0), Partial("sum")], shape=(8, 6), dtype="float32")
    b = Layout.from_dims_mapping(MESH, [-1, [1, 0]], shape=(8, 6))
    assert a == Layout.from_dims_mapping(MESH, ["x", None], shape=(8, 6), partial={"y": "sum"})
    assert a == parse_layout("S(0),P(sum)", mesh=MESH, shape=(8, 6))
    assert a.placements == (Shard(0), Partial("sum"))
    assert (a.dims_mapping, a.sharding_specs) == ((0, -1), ("x", None))
    assert a.partial_status == {1: "sum"}
    assert (a.owned(3), a.local_shape(3)) == ((((4, 8),), ((0, 6),)), (4, 6))
    assert b.multi_dims_mapping == ((), (1, 0))
    assert b.placements == (Shard(1, shard_order=1), Shard(1, shard_order=0))


def test_predicates():
    assert Shard(1).is_shard() and Shard(1).is_shard(1) and not Shard(1).is_shard(0)
    assert StridedShard(1, split_factor=2).get_dim() == 1
    assert Replicate().is_replicated() and not Replicate().is_partial()
    assert Partial().is_partial() and not Partial().is_shard()
    assert Partial("product").reduce_type == "prod"


@pytest.mark.parametrize(
    ("rule", "over_4", "over_2x2"),
    [
        ("chunk", [3, 3, 3, 1], [3, 2, 3, 2]),
        ("balanced", [3, 3, 2, 2], [3, 2, 3, 2]),
        ("padded", [3, 3, 3, 1], [3, 3, 3, 1]),
    ],
)
def test_split_rules(rule, over_4, over_2x2):
    for mesh, expected in ((LINE, over_4), (MESH, over_2x2)):
        layout = Layout(mesh, [Shard(0)] * mesh.ndim, shape=(10,), split=rule)
        assert [layout.local_shape(rank)[0] for rank in range(4)] == expected


def test_sizes_with_a_split_factor_are_in_global_order():
    mesh = ProcessMesh.from_shape({"tp": 2})
    qkv = Layout(mesh, [Shard(0, split_factor=3)], shape=(12,), sizes={0: [4, 4, 1, 1, 1, 1]})
    assert qkv.owned(1) == (((4, 8), (9, 10), (11, 12)),)


def test_equality_is_of_normalised_descriptions():
    def made(*placements, **options):
        return Layout(MESH, placements, shape=(8, 6), **options)

    assert made(Shard(-1)) == made(Shard(1, shard_order=3), Replicate())
    assert made(Shard(0, shard_order=2), Shard(0, shard_order=5)) == made(Shard(0), Shard(0))
    assert made(StridedShard(0)) == made(Shard(0))
    assert len({made(Shard(0)), made(Shard(-2)), made(Shard(0), dtype=np.float32)}) == 1
    strided, ordered = (
        made(StridedShard(0, split_factor=2), Shard(0)),
        made(Shard(0, shard_order=1), Shard(0)),
    )
    assert strided != ordered and strided.equivalent(ordered)
    assert not made(Partial("sum")).equivalent(made(Partial("max")))
    assert not made(Partial(), Replicate()).equivalent(made(Replicate(), Partial()))
    one = ProcessMesh.from_shape({"x": 1})
    assert Layout(one, [Partial("max")], shape=(2,)).placements == (Replicate(),)


@given(problems.drawn(problems.pair))
def test_ownership_equals_plain_slicing_and_tiles_the_tensor(pair):
    layout = pair[0]
    count = np.zeros(layout.shape, int)
    for rank, coords in oracle.coordinates(layout.mesh).items():
        owned = [[i for run in runs for i in range(*run)] for runs in layout.owned(rank)]
        assert owned == [list(indices) for indices in oracle.indices(layout, coords)]
        count[np.ix_(*[np.array(indices, int) for indices in owned])] += 1
    copies = [n for n, p in zip(layout.mesh.shape, layout.placements) if not p.is_shard()]
    assert (count == np.prod(copies)).all()


@given(problems.drawn(problems.pair))
def test_conversions_round_trip(pair):
    layout = pair[0]
    options = {"shape": layout.shape, "dtype": layout.dtype}
    assert parse_layout(str(layout), mesh=str(layout.mesh), **options) == layout
    options |= {"split": layout.split, "sizes": layout.sizes}
    assert Layout(layout.mesh, layout.placements, **options) == layout
    kinds = {type(p) for p in layout.placements if p.is_shard() and p.split_factor > 1}
    options |= {"partial": layout.partial_status, "split_factor": layout.split_factors}
    if len(kinds) < 2 and not any(p.is_shard() and p.block_size for p in layout.placements):
        mappings = [layout.multi_dims_mapping] + ([] if kinds else [layout.sharding_specs])
        for mapping in mappings:
            strided = StridedShard in kinds
            made = Layout.from_dims_mapping(layout.mesh, mapping, strided=strided, **options)
            assert made == layout


@given(problems.drawn(problems.pair, 4))
def test_equivalent_compares_what_ranks_hold(pair):
    def held(layout):
        ranks = oracle.coordinates(layout.mesh).items()
        return {rank: oracle.flat_indices(layout, coords) for rank, coords in ranks}

    a, b = pair
    if not (a.partial_status or b.partial_status):
        assert a.equivalent(b) == (held(a) == held(b))


def mapped(mapping, **options):
    return Layout.from_dims_mapping(MESH, mapping, shape=(8, 6), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout(MESH, [Shard(2)], shape=(8, 6)), r"at least 3 dims.*\(8, 6\) has 2"),
        (lambda: Layout(MESH, [Shard(-3)], shape=(8, 6)), "at least 3 dims"),
        (lambda: Layout(MESH, [Replicate()] * 3, shape=(8,)), "at most 2"),
        (lambda: Layout(MESH, ["S(0)"], shape=(8,)), "not a placement"),
        (lambda: Layout(MESH, shape=(8, -1)), "at least 0"),
        (lambda: Layout(MESH, shape=(8.0,)), "integer"),
        (lambda: Layout(MESH, shape=(1,) * 33), "at most 32 dims"),
        (lambda: Layout(MESH, shape=(2**40, 2**40)), "past the limit"),
        (lambda: Layout(MESH, [Shard(0, split_factor=2**40)], shape=(8,)), "past the limit"),
        (lambda: Layout(MESH, shape=(8,), dtype="str"), "unknown dtype"),
        (lambda: Layout(MESH, shape=(8,), dtype=object), "unknown dtype"),
        (lambda: Layout(MESH, shape=(8,), split="even"), "chunk, balanced, padded"),
        (lambda: Layout([0, 1], shape=(8,)), "must be a ProcessMesh"),
        (lambda: Shard(0, split_factor=0), "at least 1"),
        (lambda: Partial("xor"), "sum, avg, max"),
        (lambda: mapped([0, 0]), "'x' is used twice"),
        (lambda: mapped([0, -1], partial={0: "sum"}), "'x' is used twice"),
        (lambda: mapped(["w", None]), "no axis 'w'"),
        (lambda: mapped([2, -1]), "axes 0 to 1"),
        (lambda: mapped([-2, -1]), "out of range"),
        (lambda: mapped([0]), "one entry a dim"),
        (lambda: mapped([0, -1], split_factor={1: 2}), "cuts no dim"),
        (lambda: mapped([0, -1], sizes={0: [4, 3]}), "adds up to 7"),
        (lambda: mapped([0, -1], sizes={0: [4, 2, 2]}), "2 here"),
        (lambda: mapped([0, -1], sizes={0: [9, -1]}), "at least 0"),
        (lambda: mapped([-1, -1], partial={0: "avg"}, dtype="int32"), "float or complex"),
        (lambda: mapped([-1, -1], partial={0: "any"}), "bool"),
        (lambda: mapped([-1, -1], partial={0: "max"}, dtype="complex64"), "real dtype"),
        (lambda: mapped([[0, 1], []]).dims_mapping, "multi_dims_mapping"),
        (lambda: mapped([0, -1], split_factor={0: 2}).dims_mapping, "split factor"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(PlacementError, match=message):
        make()


def test_a_short_dtype_name_counts_bits_and_one_in_doubt_is_refused():
    names = {"i8": "int8", "s32": "int32", "f16": "float16", "F32": "float32", "int": "int32"}
    assert {name: Layout(MESH, shape=(8,), dtype=name).dtype.name for name in names} == names
    for name, numpys in {"f4": "float32", "i1": "int8", "f8": "float64"}.items():
        with pytest.raises(PlacementError, match=f"in full; numpy's is {numpys}"):
            Layout(MESH, shape=(8,), dtype=name)
