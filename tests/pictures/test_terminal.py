import os
import pty
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings

from placements import parse_layout
from placements.drawing.grid import Grid
from placements.drawing.terminal import draw
from planner.cli import run
from tests.support import oracle, problems


def drawn(text, mesh, shape, **options):
    return draw(Grid(parse_layout(text, mesh=mesh, shape=shape), **options))


def test_replicas_share_a_cell_and_blocks_are_in_proportion():
    lines = drawn("S0,R; sizes=0:2/6", "x=2,y=2", (8,)).splitlines()
    assert lines[:4] == [
        "0     2                 8",
        "+-----+-----------------+",
        "| 0,1 |       2,3       |",
        "+-----+-----------------+",
    ]


def test_partial_is_marked():
    assert "max(0,2|1,3)" in drawn("R,P(max)", "x=2,y=2", (4, 4))


@pytest.mark.parametrize(
    ("width", "label"),
    [(1, "sum(0..|..)"), (16, "sum(0..|1..|..)"), (20, "sum(0..|1..|2..|3..)")],
)
def test_a_shortened_partial_never_shows_replicas_as_addends(width, label):
    grid = Grid(parse_layout("R,P", mesh="x=6,y=4", shape=(3,)))
    assert grid.label(grid.holders(0, 0), width) == label


@pytest.mark.parametrize(
    ("mesh", "text", "note"),
    [
        ("4", "S0", "rank 3"),
        ("1024", "S0", "ranks 3-1023"),
        ("100x8", "R,S0", "ranks 3-7,11-15,19-23,27-31 and 480 more"),
    ],
)
def test_empty_shards_are_listed_in_a_few_runs(mesh, text, note):
    assert f"empty shards: {note}" in drawn(text, mesh, (3,)).splitlines()


def test_a_fixed_dim_is_not_drawn_by_default_and_counts_from_either_end():
    for index in (3, -1):
        text = drawn("S0,S1,S2", "2x2x2", (4, 4, 4), at={0: index})
        assert re.findall(r"\| (\d) ", text) == ["4", "5", "6", "7"]


@pytest.mark.parametrize("bad", [["--mesh", "x=1000000000000"], ["--dtype", "foo"]])
def test_errors_name_the_flag_at_fault(capsys, bad):
    assert run(["show", "S0", "--mesh", "2", "--shape", "4", *bad]) == 2
    assert capsys.readouterr().err.startswith(f"error: {bad[0]} ")


def test_any_two_dims_of_a_larger_tensor():
    text = drawn("S0,S2,S1", "2x2x2", (4, 4, 4), dims=(2, 0), at={1: 3})
    assert re.findall(r"\| (\d) ", text) == ["1", "5", "3", "7"]
    assert "slice at dim 1 = 3" in text


def test_a_thousand_ranks_fit_a_terminal():
    lines = drawn("S0,S1", "32x32", (4096, 4096)).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) <= 40
    assert "1023" in lines[-5] and "32 by 32" in lines[-1]


def test_long_labels_shrink_to_fit_a_narrow_terminal():
    grid = Grid(parse_layout("R,S0", mesh="x=16,y=8", shape=(8,)))
    assert max(map(len, draw(grid, width=30).partition("\n\n")[0].splitlines())) <= 30


@settings(max_examples=60)
@given(problems.drawn(problems.pair))
def test_cells_name_the_ranks_that_hold_them(pair):
    layout = pair[0]
    grid = Grid(layout)
    assert draw(grid) and layout._repr_html_()
    held = {r: oracle.indices(layout, at) for r, at in oracle.coordinates(layout.mesh).items()}
    for row, top in enumerate(grid.rows.bounds[:-1] if layout.nbytes else []):
        for column, left in enumerate(grid.columns.bounds[:-1]):
            point = grid.at | dict(zip(grid.dims[::-1], (left, top)))
            expected = [r for r, own in held.items() if all(i in own[d] for d, i in point.items())]
            assert sorted(r for ranks in grid.holders(row, column) for r in ranks) == sorted(
                expected
            )


def test_colour_only_on_a_terminal_and_never_with_no_color():
    command = [sys.executable, "-m", "planner", "show", "S0", "--mesh", "2", "--shape", "4"]
    plain = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {
        "TERM": "xterm"
    }

    def on_terminal(env):
        ours, theirs = pty.openpty()
        subprocess.run(command, stdout=theirs, env=env, check=True)
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen:
            return screen.read(4096)

    assert b"\x1b[" in on_terminal(plain)
    assert b"\x1b" not in on_terminal(plain | {"NO_COLOR": "1"})
    assert b"\x1b" not in subprocess.check_output(command, env=plain)


@pytest.mark.parametrize(
    "extra",
    [
        "--dims 0,0",
        "--dims 5",
        "--at 2=9",
        "--at 2=-5",
        "--at x",
        "--dims 0 --at 0=1",
        "--dims 0,1\x1c",
        "--at 2\x1c=1",
    ],
)
def test_bad_choices_of_dims(capsys, extra):
    assert run(["show", "S0,S1", "--mesh", "2x2", "--shape", "4,4,4", *extra.split(" ")]) == 2
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.parametrize(
    "command", ["show S0", "plan --src S0,P --dst S1,S0", "table", "table --format csv"]
)
def test_axis_names_cannot_steer_the_terminal(capsys, command):
    assert run([*command.split(), "--mesh", '"\\u001b[2J\\n"=2,"=1+1"=2', "--shape", "4,4"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and not re.search(r'(^|,)"?=1', out.partition("\n")[2], re.MULTILINE)
