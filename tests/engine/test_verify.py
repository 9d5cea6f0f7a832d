"""`--verify` runs the code that MPI runs, so a fault planted anywhere in that code fails it."""

import shlex

import pytest

from planner.backends import interpreter, numpy_arrays
from planner.cli import run
from planner.program import lowering, trading, writer

SMALL = "--mesh x=2,y=4 --shape 64,64 --src 'S(0),P(sum)' --dst '[None, (y, x)]'"


def wrapped(owner, name, change):
    real = getattr(owner, name)
    return owner, name, lambda *arguments: change(real, *arguments)


def overlapping_scratch(real, one):
    starts, end = real(one)
    return dict.fromkeys(starts, 0), end


def reversed_slots(real, *arguments):
    view, slots = real(*arguments)
    return view, slots._replace(starts=slots.starts[::-1], counts=slots.counts[::-1])


def one_row_short(real, copy):
    return [
        view._replace(shape=(view.shape[0] - 1, *view.shape[1:])) if view.shape else view
        for view in real(copy)
    ]


def last_chunk_lost(real, *arguments):
    return list(real(*arguments))[:-1]


FAULTS = {
    "the lowering drops an addend": (
        SMALL,
        wrapped(writer, "Reduce", lambda real, out, addends, *rest: real(out, addends[:-1], *rest)),
    ),
    "the interpreter overlaps buffers": (
        SMALL,
        wrapped(interpreter, "_laid_out", overlapping_scratch),
    ),
    "a compiled copy is short": (SMALL, wrapped(numpy_arrays, "by_rows", one_row_short)),
    "a collective has its slots mixed up": (
        "--mesh x=32 --shape 32,32 --src S0 --dst S1 --ops regular",
        wrapped(trading.Trader, "_covering", reversed_slots),
    ),
    "a chunk is lost": (
        "--mesh x=2 --shape 4096,2048 --src S0 --dst S1",
        wrapped(lowering, "tiles", last_chunk_lost),
    ),
    "a chunk of a tensor too large to emulate is lost": (
        "--mesh x=2 --shape 65536,65536 --src S0 --dst S1",
        wrapped(lowering, "tiles", last_chunk_lost),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_fails(fault, monkeypatch, capsys):
    problem, patch = FAULTS[fault]
    command = shlex.split(f"plan {problem} --verify")
    assert run(command) == 0
    monkeypatch.setattr(*patch)
    assert run(command) == 1 and "verification failed" in capsys.readouterr().err
