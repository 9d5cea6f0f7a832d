"""What the frameworks print, against what each printout was made from."""

import contextlib
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placements import (
    Layout,
    PlacementError,
    ProcessMesh,
    Shard,
    StridedShard,
    parse_layout,
    parse_mesh,
)
from placements.text.pairs import sides
from planner import PlanError
from planner.cli.options import read_pair
from tests.support import data

FORMS = data.load("printed_forms")["cases"]
FIELD = {case["id"]: case for case in data.load("field_cases")["cases"] if "printed" in case}
WITH_MESH = {"TensorDistAttr", "DistAttr", "tensor", "pir_dist_attr", "pir_type", "spec_repr"}
WITH_MESH |= {"NamedSharding"}
WITH_SHAPE = {"pir_type", "spec_str", "spec_repr", "aval"}


def mesh_of(meaning):
    shape, names = meaning.get("mesh_shape", [2, 2]), meaning.get("dim_names")
    return ProcessMesh.from_shape(shape, dim_names=names, ranks=meaning.get("mesh_ids"))


def label(case):
    return f"{case['framework']}-{case['kind']}"


@pytest.mark.parametrize("case", [c for c in FORMS if "mesh" in c["kind"]], ids=label)
def test_printed_meshes(case):
    found, wanted = parse_mesh(case["text"]), mesh_of(case["meaning"])
    assert (found.shape, found.dim_names) == (wanted.shape, wanted.dim_names)
    assert found.process_ids == ((0, 2) if "stride=(2,)" in case["text"] else wanted.process_ids)


@pytest.mark.parametrize(
    "case", [c for c in FORMS if {"placement", "placements"} & c["meaning"].keys()], ids=label
)
def test_printed_layouts(case):
    text, meaning = case["text"], case["meaning"]
    kind = StridedShard if case["framework"] == "torch" else Shard
    entries = meaning.get("placements") or [meaning["placement"]]
    mesh, shape = mesh_of(meaning), meaning.get("shape", (12, 6))
    dtype = "bool" if entries[0] in ("P(any)", "P(all)") else "float32"
    wanted = Layout(mesh, [data.placement(e, kind) for e in entries], shape=shape, dtype=dtype)
    assert parse_layout(text, mesh=mesh, shape=shape, dtype=dtype) == wanted
    if case["kind"] in WITH_MESH:
        found = parse_layout(text, shape=shape)
        assert found.placements == wanted.placements and found.equivalent(wanted)
    if case["kind"] in WITH_SHAPE or label(case) == "paddle-tensor":
        assert parse_layout(text, mesh=mesh) == wanted


def test_no_printed_form_is_left_out():
    rest = [c["text"] for c in FORMS if "mesh" not in c["kind"] and len(c["meaning"]) == 1]
    assert [text for text in rest if "UNCONSTRAINED" in text] == ["P(UNCONSTRAINED, 'x')"]
    with pytest.raises(PlacementError, match=r"leaves dim 0 to the compiler.*put None or an axis"):
        parse_layout("P(UNCONSTRAINED, 'x')", mesh="x=2", shape=(4, 4))


# For each printed string of a field case, which end it is. Others are meshes, or prose.
ENDS = {"jaxblog-4": "sdsd", "jaxblog-1": "s-sd", "jax-27808": "d", "paddle-67756": "-"}
ENDS |= {"paddle-63836": "-", "nemorl-2808-dsv3": "-"}


@pytest.mark.parametrize("name", FIELD)
def test_field_cases(name):
    case = FIELD[name]
    wanted = dict(zip("sd", data.field_pair(case)))
    texts = [side for text in case["printed"] for side in sides(text)]
    for end, text in zip(ENDS.get(name, "sd"), texts):
        if end == "-":
            continue
        layout = wanted[end]
        # No framework prints these, and this report's rule is not the one that its tool has now.
        if layout.split != "chunk" or name == "paddle-56149":
            text += "; split=balanced"
        assert parse_layout(
            text, mesh=layout.mesh, shape=layout.shape, dtype=layout.dtype
        ).equivalent(layout)


def test_field_meshes():
    assert parse_mesh(FIELD["paddle-67756"]["printed"][0]) == ProcessMesh([0, 1], ["dp"])
    assert parse_mesh(FIELD["jaxblog-1"]["printed"][1]) == ProcessMesh.from_shape({"X": 2, "Y": 4})
    both = [parse_mesh(side).process_ids for side in sides(FIELD["paddle-63836"]["printed"][0])]
    assert both == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_xla_text_gives_what_jax_recorded():
    cases = [case for case in data.load("jax_layouts")["cases"] if "owned" in case]
    assert len(cases) > 50
    for case in cases:
        mesh = ProcessMesh.from_shape(case["mesh_shape"], ranks=case["mesh_ids"])
        on_mesh = parse_layout(case["hlo"], mesh=mesh, shape=case["shape"])
        assert on_mesh.mesh == mesh
        for rank, owned in zip(case["mesh_ids"], case["owned"]):
            assert [list(map(list, runs)) for runs in on_mesh.owned(rank)] == owned, case["hlo"]


@given(st.randoms(use_true_random=True))
def test_any_tile_assignment_on_any_mesh(rng):
    """The device at each place of XLA's grid holds that padded tile, whatever the mesh is."""
    sizes = [rng.choice([2, 2, 3, 4]) for _ in range(rng.randint(1, 3))]
    order, count = rng.sample(range(len(sizes)), len(sizes)), math.prod(sizes)

    def factors(number):
        found = [1] * number
        for prime in [p for size in sizes for p in ([2, 2] if size == 4 else [size])]:
            found[rng.randrange(number)] *= prime
        return found

    tiles, devices = factors(3), np.arange(count).reshape(sizes).transpose(order).ravel()
    listed = f"<={sizes}T({str(order)[1:-1]})"
    if rng.random() < 0.4:
        devices = np.array(rng.sample(range(count), count)) if rng.random() < 0.5 else devices
        listed = ",".join(map(str, devices))
    ranks = rng.sample(range(99), count)
    mesh = rng.choice([None, ProcessMesh.from_shape(factors(2), ranks=ranks)])
    shape = [rng.choice([24, 5, 13]) for _ in range(2)]
    text = f"{{devices={tiles}{listed} last_tile_dim_replicate}}"
    layout = parse_layout(text, mesh=mesh, shape=shape)
    for index, position in np.ndenumerate(devices.reshape(tiles)):
        owned = layout.owned(ranks[position] if mesh else int(position))
        for runs, length, parts, at in zip(owned, shape, tiles, index):
            step = -(-length // parts)
            held = [i for start, stop in runs for i in range(start, stop)]
            assert held == list(range(length))[at * step : (at + 1) * step], text


def test_sub_axes():
    text = (
        'sdy.mesh @m = <["x"=8]>\ntensor<4x8xbf16> #sdy.sharding<@m, [{"x":(4)2}, {"x":(1)2, ?}p1]>'
    )
    layout = parse_layout(text)
    assert (str(layout.mesh), layout.dtype.name) == ("x_0=2,x_1=2,x_2=2", "bfloat16")
    for rank in range(8):
        row, column = 2 * (rank % 2), 4 * (rank // 4)
        assert layout.owned(rank) == (((row, row + 2),), ((column, column + 4),))


@pytest.mark.parametrize(
    ("text", "mesh", "short"),
    [
        ('<mesh<["a"=2, "b"=2], device_ids=[3, 2, 1, 0]>, [{"b"}, {?}]>', "a=2,b=2@3-0", "R,S0"),
        ('#sdy.sharding_per_value<[<mesh<["a"=2]>, [{}, {}], replicated={"a"}>]>', "a=2", "R"),
        ("{mesh['a'=2,'b'=2], [{'b'}, {'a'}]}", "a=2,b=2", "S1,S0"),
        ('tensor<?x6xf32> {mhlo.sharding = "{devices=[1,2]<=[2]}"}', "2", "S1"),
        ("GSPMDSharding({devices=[2,2]0,2,1,3}, memory_kind=device)", "2x2", "S1,S0"),
        ("{devices=[1,1,2,2]<=[4] last_tile_dims={replicated, unreduced}}", "2x2", "R,P"),
        ("SingleDeviceSharding(device=CpuDevice(id=3), memory_kind=device)", "1@3", "R"),
        ("{maximal device=3}", "1@3", "R"),
        ("NamedSharding(mesh={'x': 2}, spec=PartitionSpec(None, 'x'))", "x=2", "S1"),
        (
            "NamedSharding(Mesh(device_ids=array([1, 0]), axis_names=('x',)), P('x'))",
            "x=2@1,0",
            "S0",
        ),
        (
            "DTensor(device_mesh=DeviceMesh('cuda', [[4], [5]]), placements=(S(1), R))",
            "2x1@4,5",
            "S1",
        ),
        (
            "DTensorSpec(mesh=DeviceMesh((a=2), stride=(1,), Mesh: [7, 5]), placements=(R,))",
            "a=2@7,5",
            "R",
        ),
        (
            "{process_mesh: {shape: [2], process_ids: [0,1], dim_names: [x]}, "
            "dims_mappings: [-1,-1], partial: [Partial(dims:0, MAX), ].}",
            "x=2",
            "P(max)",
        ),
    ],
)
def test_other_versions_and_wrappings(text, mesh, short):
    assert parse_layout(text, shape=(8, 6)) == parse_layout(short, mesh=mesh, shape=(8, 6))


SPEC = "Spec(bf16[8, 4](S(0)R))"
NAMED = "NamedSharding(mesh=Mesh('x': 2, 'y': 2), spec=P('y',))"
PIR = "pd_dist.tensor<-1x4xf16, mesh_shape:[2],process_ids:[4,5],dims_mappings:[0,-1]>"


@pytest.mark.parametrize(
    ("text", "given", "reason"),
    [
        ("S(0)", {}, "the mesh or the shape; pass --mesh x=2,y=4 --shape"),
        (SPEC, {}, "not give the mesh; pass --mesh"),
        (NAMED, {}, "not give the shape; pass --shape"),
        (PIR, {}, "pass --shape 4096,4 "),
        (SPEC, {"mesh": "2x2", "shape": (8, 5)}, "has the shape [8, 4], and [8, 5] was given"),
        (SPEC, {"mesh": "2x2", "dtype": "f32"}, "has the dtype bfloat16, and float32 was given"),
        (NAMED, {"mesh": "x=4", "shape": (8,)}, "has the mesh 'x=2,y=2', and 'x=4' was given"),
        (NAMED, {"mesh": "y=2,x=2", "shape": (8,)}, "has the mesh"),
        (PIR, {"mesh": "x=2", "shape": (8, 4)}, "has the mesh 'd0=2@4,5'"),
        ("{devices=[2,2]<=[4]}", {"shape": (8,)}, "has the shape [?, ?], and [8] was given"),
        ("{devices=[4]<=[4]}", {"mesh": "x=2", "shape": (8,)}, "over 4 devices"),
        ("{devices=[2]0,0}", {"shape": (8,)}, "0 to 1 once each"),
        ("{devices=[2,2]<=[4] last_tile_dims={manual}}", {"shape": (8,)}, "inside shard_map"),
        ("{{replicated}, {devices=[2]<=[2]}}", {"shape": (8,)}, "one at a time"),
        (f"{NAMED} {NAMED}", {"shape": (8,)}, "one layout at a time"),
        ('<@m, [{"x":(1)3}]>', {"mesh": "x=4", "shape": (8,)}, "does not divide axis 'x'"),
        ('<@m, [{"x":(1)2, "x"}]>', {"mesh": "x=4", "shape": (8,)}, "used twice"),
        ("[3{x}8]", {"mesh": "x=4"}, "4 tiles of 3 do not make 8"),
        ("S0 -> R", {"mesh": "x=4", "shape": (8,)}, "joins two layouts"),
    ],
)
def test_what_is_lacking_or_in_conflict(text, given, reason):
    with pytest.raises(PlacementError, match=re.escape(reason)):
        parse_layout(text, **given)


def test_an_argument_supplies_what_the_text_leaves_out():
    assert str(parse_layout(NAMED, mesh="x=2,y=2@4-7", shape=(8,)).mesh) == "x=2,y=2@4-7"
    layout = parse_layout(PIR, mesh="tp=2@4,5", shape=(6, 4))
    assert (str(layout.mesh), layout.shape, layout.dtype) == ("tp=2@4,5", (6, 4), np.float16)


@pytest.mark.parametrize(
    "text",
    [
        "pd_dist.tensor<8x6xf32, mesh_shape:[2,3],dims_mappings:[-1,1]>",
        "mesh_shape:[2, 3], dims_mappings:[-1, 1]",
        "{process_mesh: {shape: [2,3], dim_names: [d0,d1]}, dims_mappings: [-1,1]}",
        "{mesh:{shape:[2,3]},result(0):{mesh_shape:[2,3],dims_mappings:[-1,1]}}",
    ],
)
def test_a_paddle_mesh_with_no_process_ids(text):
    assert parse_layout(text, shape=(8, 6)) == parse_layout("R,S(1)", mesh="2x3", shape=(8, 6))
    assert parse_mesh(text).process_ids == (0, 1, 2, 3, 4, 5)


def test_ranks_that_paddle_left_out_may_be_given():
    text = "pd_dist.tensor<8x6xf32, mesh_shape:[2],dims_mappings:[-1,-1],partial(0,SUM)>"
    assert parse_layout(text, mesh="x=2@4,5") == parse_layout("P", mesh="x=2@4,5", shape=(8, 6))
    with pytest.raises(PlacementError, match="has the mesh"):
        parse_layout(text, mesh="x=4")


PIECES = re.compile(r"\w+|\W")
TEXTS = [case["text"] for case in FORMS] + [t for c in FIELD.values() for t in c["printed"]]
TEXTS += [SPEC, PIR, '<mesh<["a"=4], device_ids=[3,2,1,0]>, [{"a":(2)2}, {?}]>', "[[0,1],[2,3]]"]
TEXTS += ["Spec(S(0)R on (12, 6))", "SingleDeviceSharding(id=1)", "{devices=[2,3]5,4,3,2,1,0}"]
TEXTS += ["DeviceMesh('cpu', [0, 1], mesh_dim_names=('a',))", "R; partial=x:max; sizes=0:1/11"]
ODD = [
    "0",
    "1",
    "-1",
    "7",
    "9" * 19,
    "9" * 40,
    "",
    " ",
    "\u0663",
    "\u00b2",
    "\0",
    "None",
    "[]",
    "()",
]


def damaged(rng):
    pieces = PIECES.findall(rng.choice(TEXTS))
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randint(0, len(pieces)), PIECES.findall(rng.choice(TEXTS))
        start = rng.randrange(len(other))
        new = rng.choice([[], [rng.choice(ODD)], other[start : start + rng.choice([1, 1, 6])]])
        pieces[at : at + rng.choice([0, 1, 1, 1, 2, 9])] = new
    return "".join(pieces)


def read_every_way(text, other):
    for mesh in (None, "x=2,y=3", "x=2,y=2"):
        with contextlib.suppress(PlacementError):
            parse_layout(text, mesh=mesh, shape=(12, 6))
    with contextlib.suppress(PlacementError):
        parse_mesh(text)
    nothing = dict.fromkeys(["mesh", "dst_mesh", "shape", "dtype"])
    with contextlib.suppress(PlanError):
        read_pair(nothing | {"src": text, "dst": other})


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_damaged_text_raises_only_our_error(rng):
    for _ in range(40):
        read_every_way(damaged(rng), rng.choice(TEXTS))
