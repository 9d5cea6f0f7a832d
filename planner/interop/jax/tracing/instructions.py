"""What a rank does to run a traced function. Instructions name ops by their place in the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from planner.graph.strategies import Strategy
from planner.interop.jax.collectives import Rank

Ops = list[int]
Compute = Callable[[Sequence[Any], Strategy, Rank], Sequence[Any]]  # from a rank's shards


class Constant(NamedTuple):
    """A number or an array that every rank has."""

    op: int
    array: Any


class Apply(NamedTuple):
    """One op, and the equation that it came from."""

    op: int
    compute: Compute
    eqn: Any


class Barrier(NamedTuple):
    """Values that the compiler may not see through, as at the start of a recomputation."""

    ops: Ops


class Body(NamedTuple):
    """The inside of a loop or a branch, with the ops by which values enter and leave it."""

    entries: Ops
    instructions: list[Instruction]
    exits: Ops


class Scan(NamedTuple):
    """The entries are constants, carries and stacks; the exits are carries and stacks."""

    body: Body
    constants: int
    carries: int
    options: dict[str, Any]


class While(NamedTuple):
    """Both bodies' entries are constants and then the carries."""

    test: Body
    body: Body
    eqn: Any


class Switch(NamedTuple):
    """The branches' exits are cut alike, and the first branch's give the results."""

    chooser: int
    branches: list[Body]
    eqn: Any


Instruction = Constant | Apply | Barrier | Scan | While | Switch
