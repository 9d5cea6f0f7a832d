"""One rank's part in a job: check its arrays, and find the program that suits them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from placements.errors import brief
from planner.backends.interpreter import Program
from planner.backends.transport import Arrays
from planner.errors import PlanError
from planner.program.instructions import Sizes, Style
from planner.program.jobs import Job, Port

_CACHED_PROGRAMS = 8


class Bound(NamedTuple):
    """A rank's arrays for one run, once they are checked."""

    memory: dict[str, Any]  # by buffer name; the scratch is still to be added
    strides: tuple[Sizes | None, ...]  # port by port
    targets: list[Any]
    like: Any  # one of the arrays, which tells the device


class Part:
    """What a rank works out about a job. It holds no array, so it is cheap to keep."""

    def __init__(self, job: Job, rank: int, arrays: Arrays) -> None:
        self.job, self.rank, self.arrays = job, rank, arrays
        self.ports = job.ports(rank)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self.contiguous: tuple[None, ...] = (None,) * (len(self.ports[0]) + len(self.ports[1]))

    def bind(self, given: Any, out: Any, order: str = "C") -> Bound:
        """Check the caller's arrays, and make any that are missing for the results."""
        arrays, (source_ports, target_ports) = self.arrays, self.ports
        shards, outs = self.job.arrays(self.ports, self.rank, given, out)
        memory, strides, targets, sources, like = {}, [], [], {}, None
        try:
            for port, shard in zip(source_ports, shards):
                like = sources[port.tensor] = arrays.source(port, shard, like)
                memory[port.buffer.name], steps = arrays.memory_of(like)
                strides.append(steps)
            for at, port in enumerate(target_ports):
                if outs is None:
                    targets.append(like := arrays.empty(port, order, like))
                else:
                    like = arrays.target(port, outs[at], sources.get(port.tensor), like)
                    targets.append(outs[at])
                memory[port.buffer.name], steps = arrays.memory_of(like)
                strides.append(steps)
        except PlanError as error:
            raise (
                PlanError(f"tensor {brief(port.tensor)}: {error}") if port.tensor else error
            ) from None
        return Bound(memory, tuple(strides), targets, like)

    def program(
        self, strides: tuple[Sizes | None, ...], style: Style, column_major: bool = False
    ) -> Program:
        """Return the program for arrays with these strides."""
        if (program := self._programs.get(key := (strides, style, column_major))) is None:
            if len(self._programs) >= _CACHED_PROGRAMS:
                self._programs.popitem()
            names = [port.buffer.name for ports in self.ports for port in ports]
            style = style._replace(column_major=column_major)
            rounds = functools.partial(self.job.rounds, self.rank, dict(zip(names, strides)), style)
            program = self._programs[key] = Program(rounds, self.arrays)
        return program

    def suits_column_major(self, strides: Sequence[Sizes | None]) -> bool:
        """Tell whether none of these arrays has its last dim nearer in memory than its first."""
        ports = self.ports[0] + self.ports[1]
        return all(_is_column_major(port, steps) for port, steps in zip(ports, strides))


def _is_column_major(port: Port, strides: Sizes | None) -> bool:
    long = [dim for dim, length in enumerate(port.shape) if length > 1]
    if len(long) < 2 or 0 in port.shape:
        return True
    return strides is not None and abs(strides[long[0]]) < abs(strides[long[-1]])


def checked_order(order: object) -> str:
    """Return the memory order that new results are to have."""
    if not isinstance(order, str) or order not in ("C", "F"):
        raise PlanError(f"order must be 'C' or 'F', not {brief(order)}")
    return order
