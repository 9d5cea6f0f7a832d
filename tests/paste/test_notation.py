"""The short notations: as people type them, as the program prints them, and at their limits."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from placements import (
    Layout,
    Partial,
    PlacementError,
    ProcessMesh,
    Replicate,
    Shard,
    StridedShard,
    parse_layout,
    parse_mesh,
)
from placements.limits import MAX_NESTING, MAX_TEXT
from placements.text.meshes import parse_shape
from placements.text.pairs import sides
from planner.cli import run
from tests.support import problems

MESH = ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"])
R = Replicate()
TYPED = [
    ([Shard(0), R], ["S(0),R", "s0,r", "S0", " S ( 0 )  R ", "S0R", "[Shard(0), Replicate()]"]),
    ([Shard(0), R], ["(shard(dim=0), replicate)", "{S[0]}", "dist.Shard(-2),", "S(\u22122)"]),
    ([Shard(0), R], ["[0,-1]", "[x, None]", "X, none", "[['x'], []]", "[\u201cx\u201d, null]"]),
    ([Shard(0), R], ["P('x')", "P(x)", "jax.sharding.PartitionSpec('x', None)", "S(0),B"]),
    ([R, Shard(1)], ["RS1", "RS(1)", "R S(1)", "[-1, 1]", "P(None, 'y')"]),
    ([R, R], ["R", "RR", "[]", "P()", "[-1,-1]", "(B, B)"]),
    ([Partial(), R], ["P", "P(sum)", "p(SUM)", "Partial()", "Partial('sum')", "R; partial=x"]),
    ([Partial("avg"), Partial("prod")], ["P(mean),P(product)", "R; partial=x:avg,1:prod"]),
    ([Partial("max"), R], ["dist.Partial(dist.ReduceType.kRedMax)", "[None, None]; PARTIAL=x:MAX"]),
    ([Shard(0, shard_order=1), Shard(0)], ["S(0,order=1),S(0)", "[[1,0],[]]", "[(y, x), None]"]),
    ([Shard(0, split_factor=2), R], ["S(0,factor=2)", "Shard(0, split_factor=2)"]),
    ([R, StridedShard(0, split_factor=2)], ["R,_S(0,2)", "R_S(0, 2)", "R,_StridedShard(0, sf=2)"]),
]


@pytest.mark.parametrize(("placements", "text"), [(p, t) for p, texts in TYPED for t in texts])
def test_layouts_as_people_type_them(placements, text):
    assert parse_layout(text, mesh=MESH, shape=(8, 6)) == Layout(MESH, placements, shape=(8, 6))


def test_suffixes():
    assert parse_layout("S0; sizes=0:3*5/0*2/1", mesh="x=8", shape=(16,)).sizes == {
        0: (3, 3, 3, 3, 3, 0, 0, 1)
    }
    for count in (0, 10**12):
        with pytest.raises(PlacementError, match="blocks in all"):
            parse_layout(f"S0; sizes=0:1*{count}", mesh="x=8", shape=(16,))
    layout = parse_layout("S(0),S(1); split=Balanced; sizes=0:1/7;", mesh=MESH, shape=(8, 7))
    assert layout.owned(3) == (((1, 8),), ((4, 7),))


@pytest.mark.parametrize(
    "text",
    ["8,6", "8x6", "8X6", "8 6", "(8, 6)", "[8,6,]", "8\u00d76", "8*6", "torch.Size([8, 6])"],
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (8, 6)


@pytest.mark.parametrize(
    ("text", "ids", "names"),
    [
        ("x=2,y=2", [[0, 1], [2, 3]], "xy"),
        (" {'x': 2, \"y\": 2} ", [[0, 1], [2, 3]], "xy"),
        ("(x=2 y=2) @ 4-7", [[4, 5], [6, 7]], "xy"),
        ("x=2,y=2@[3,1,0,2]", [[3, 1], [0, 2]], "xy"),
        ("2x2@3-0", [[3, 2], [1, 0]], ["d0", "d1"]),
        ("[2, 1]", [[0], [1]], ["d0", "d1"]),
        ("mesh=1,process_ids=2", [[0, 1]], ["mesh", "process_ids"]),
    ],
)
def test_meshes_as_people_type_them(text, ids, names):
    assert parse_mesh(text) == ProcessMesh(ids, list(names))


def test_the_command_takes_the_same(capsys):
    flags = [
        "--mesh",
        "X=2",
        "--shape",
        "4096x4096",
        "--dtype",
        "BF16",
        "--src",
        "s0",
        "--dst",
        "r",
    ]
    assert run(["plan", *flags]) == 0
    assert "bfloat16[4096, 4096] (32 MiB) on mesh X=2\nfrom  S(0)\n" in capsys.readouterr().out


def test_a_partial_and_a_partition_spec_are_never_confused():
    def read(text):
        return parse_layout(text, mesh="sum=2,x=2", shape=(8,)).placements

    assert read("P(sum)") == (Partial(), R)
    assert read("P('sum')") == read("PartitionSpec(sum)") == (Shard(0), R)
    assert read("P('x')") == (R, Shard(0))
    assert read("P()") == (R, R)
    with pytest.raises(PlacementError, match="PartitionSpecs, which stand alone"):
        read("R,P('x')")
    with pytest.raises(PlacementError, match="a Partial is written without quotes"):
        read("P('max')")


TRICKY = ["R", "b", "B", "p", "S0", "None", "sum", "x", "X", "partial", "sharding", "mesh", "Spec"]
TRICKY += ["a b", "0", "a->b", "<", "@", "; split=", "Mesh(", "{devices=", '"', "'", "\\", "\u2019"]
TRICKY += ["dims_mapping", "process_ids", "UNCONSTRAINED", "bool", "f32", "\n", "\ud800"]
NAMES = st.lists(st.sampled_from(TRICKY) | st.text(min_size=1), min_size=3, max_size=3, unique=True)


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), NAMES)
def test_every_printed_layout_parses_back_on_its_printed_mesh(rng, names):
    grid = problems.mesh(rng, world=rng.choice([None, 20]))
    mesh = ProcessMesh(grid.mesh, names[: grid.ndim])
    shape, dtype = problems.shape(rng), rng.choice(problems.DTYPES)
    layout = problems.layout(rng, mesh, shape, dtype, plain=rng.random() < 0.6)
    assert sides(str(mesh)) == [str(mesh)] and sides(str(layout)) == [str(layout)]
    assert parse_layout(str(layout), mesh=str(mesh), shape=shape, dtype=dtype) == layout


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "S({})",
        "P({})",
        "[{}, None]",
        "x={}",
        "ProcessMesh({})",
        "ProcessMesh([0], dim_names={})",
        "NamedSharding(spec=P({}))",
        "Spec(f32[8, 6]({}))",
        "dims_mapping = [{}]",
    ],
)
def test_text_is_never_evaluated(form, tmp_path):
    mark = tmp_path / "mark"
    text = form.format(f"open({str(mark)!r}, 'w')")
    for parse in (parse_mesh, parse_shape, lambda t: parse_layout(t, mesh=MESH, shape=(8, 6))):
        with pytest.raises(PlacementError):
            parse(text)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (lambda: " " * MAX_TEXT + "R", "past the limit"),
        (lambda: "[" * (MAX_NESTING + 1) + "]" * (MAX_NESTING + 1), "nested past the limit"),
        (lambda: "S(" * 100_000, "nested past the limit"),
        (lambda: "R," * 100_000, "past the limit"),
        (lambda: "R" * 100_000, "past the limit"),
        (lambda: f"S({'9' * 5000})", "up to 30 digits"),
        (lambda: "{devices=[65536,65536]<=[4294967296]}", "4194304 devices"),
    ],
)
def test_limits_of_a_layout(text, reason):
    with pytest.raises(PlacementError, match=reason):
        parse_layout(text(), mesh=MESH, shape=(8, 6))


@pytest.mark.parametrize(
    "text", ["x=2@0-99999999999", "x=65536,y=65536", "x=1," * 1000, "[" * 100_000], ids=len
)
def test_limits_of_a_mesh(text):
    with pytest.raises(PlacementError, match=r"past the limit|1 to 32 axes"):
        parse_mesh(text)


def test_the_short_notation_loads_no_reader_of_framework_text():
    code = (
        "import sys; from planner.cli import run\n"
        "assert run('plan --mesh x=2 --shape 4 --src S0 --dst R'.split()) == 0\n"
        "assert not [m for m in sys.modules if 'frameworks' in m or 'planner.emit' in m]"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    "text", ["placements=(Shard(dim=1), Replicate())", " spec = P(None, 'x')", "placements: S(1),R"]
)
def test_the_label_of_a_copied_field_is_skipped(text):
    assert parse_layout(text, mesh="x=2,y=2", shape=(8, 6)).local_shape(0) == (8, 3)
