"""Record what DTensor redistributes in a step, and compare each call site with our plans."""

from __future__ import annotations

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from placements import Layout, PlacementError
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch import internals
from planner.interop.torch.objects import from_mesh, read_layout
from planner.search.reshard import plan_reshard
from planner.units import bytes_text, table_text

# For each collective, what a rank moves among k ranks, in k-ths of its input. A plan counts alike.
_SHARES: dict[str, Callable[[int], int]] = {
    "all_gather_into_tensor": lambda k: k * (k - 1),
    "reduce_scatter_tensor": lambda k: k - 1,
    "all_reduce": lambda k: 2 * (k - 1),
    "all_to_all_single": lambda k: k - 1,
    "shard_dim_alltoall": lambda k: k - 1,
}
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


class _Event(NamedTuple):
    site: str
    backward: bool
    change: str
    ends: tuple[Layout, Layout] | None  # None if a Layout cannot express one of them
    moved_bytes: int


class _Row(NamedTuple):
    site: str
    backward: bool
    change: str
    calls: int
    moved_bytes: int
    planned_bytes: int | None


class Recording:
    """The redistributions of one rank. Print it for a table by call site, the costliest first."""

    def __init__(self, events: Counter[_Event]) -> None:
        self._events = events

    @property
    def rows(self) -> list[_Row]:
        """One row for each change of layout at each call site. Bytes add up over its calls."""
        rows = []
        for (site, backward, change, ends, moved), calls in self._events.items():
            planned = None if ends is None else plan_reshard(*ends).traffic_bytes * calls
            rows.append(_Row(site, backward, change, calls, moved * calls, planned))
        return sorted(rows, key=lambda row: -row.moved_bytes)

    @property
    def moved_bytes(self) -> int:
        """What DTensor's collectives moved on this rank."""
        return sum(event.moved_bytes * calls for event, calls in self._events.items())

    @property
    def planned_bytes(self) -> int:
        """The traffic of our plans. A change that we cannot plan counts as DTensor's bytes."""
        return sum(r.moved_bytes if r.planned_bytes is None else r.planned_bytes for r in self.rows)

    def __str__(self) -> str:
        if not self._events:
            return "no redistribution of a DTensor moved anything between ranks"
        lines = [["call site", "pass", "redistribution", "calls", "DTensor", "planned"]]
        for site, backward, change, calls, moved, planned in self.rows:
            ours = "no plan" if planned is None else bytes_text(planned)
            way = "backward" if backward else "forward"
            lines.append([site, way, change, str(calls), bytes_text(moved), ours])
        totals = map(bytes_text, (self.moved_bytes, self.planned_bytes))
        return table_text([*lines, ["total", "", "", "", *totals]], right=[3, 4, 5])


def _stack() -> Iterator[tuple[str, int, str]]:
    """Yield the file, line and function of each caller, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back


def _call_site(node: Any) -> str:
    """Return the innermost line of the user's code. For a gradient, that of its forward op."""
    libraries = tuple(os.path.dirname(path) + os.sep for path in (load("torch").__file__, __file__))
    recorded = [] if node is None else node.metadata.get("traceback_", [])
    forward = [(match[1], int(match[2])) for text in recorded if (match := _FRAME.match(text))]
    places: list[tuple[str, int]] = []
    for path, line, function in _stack():
        if function == internals.RUNS_BACKWARD:
            places += forward[::-1]
        places.append((path, line))
    for path, line in places + forward[::-1]:  # on a GPU, gradients have a thread of their own
        if not path.startswith(libraries):
            return f"{path.removeprefix(os.getcwd() + os.sep)}:{line}"
    return "unknown"


def _described(local: Any, src: Any, dst: Any) -> tuple[str, tuple[Layout, Layout] | None]:
    """Return text for the change between two DTensorSpecs, and their layouts."""
    tensor = f"{str(local.dtype).removeprefix('torch.')}{list(src.shape)}"
    try:
        mesh = from_mesh(src.mesh)
        old, new = (
            read_layout(mesh, spec.placements, src.shape, local.dtype, internals.reading_of(spec))
            for spec in (src, dst)
        )
    except PlacementError:
        before, after = (",".join(map(str, spec.placements)) for spec in (src, dst))
        return f"{tensor} {before} -> {after}", None
    return f"{tensor} {old} -> {new}", (old, new)


def _moved_by(operator: Any, args: Any) -> int:
    """Return what this rank moves in one of torch's operators: 0 unless it is a collective."""
    name = operator.overloadpacket.__name__
    if name not in _SHARES:
        return 0
    # On a CPU, DTensor gathers in place of an all-to-all. Count what it would do on a GPU.
    if any(function == "shard_dim_alltoall" for _, _, function in _stack()):
        name = "shard_dim_alltoall"
    ranks = internals.group_size(args[-1])
    return int(args[0].numel() * args[0].element_size() * _SHARES[name](ranks) // ranks)


@contextmanager
def record_redistributions(*, quiet: bool = False) -> Iterator[Recording]:
    """Record DTensor's redistributions, also inside ops and in the backward pass, and print them.

    It changes no result and sends nothing. Rank 0 prints at the end, unless `quiet`.
    """
    torch, events = load("torch"), Counter[_Event]()
    if not hasattr(torch.distributed, "is_initialized") or not torch.distributed.is_initialized():
        raise PlanError("recording needs torch.distributed.init_process_group first")

    def recorded(original: Any, local: Any, src: Any, dst: Any, **options: Any) -> Any:
        if internals.is_traced(local) and torch.compiler.is_compiling():
            return original(local, src, dst, **options)
        moved: list[int] = []
        with internals.watching_operators(lambda op, args: moved.append(_moved_by(op, args))):
            result = original(local, src, dst, **options)
        if sum(moved):
            node = internals.running_gradient()
            with internals.outside_any_trace():
                change, ends = _described(local, src, dst)
            events[_Event(_call_site(node), node is not None, change, ends, sum(moved))] += 1
        return result

    recording = Recording(events)
    # In anomaly mode, autograd keeps the stack of each forward op, which gives a gradient its line.
    checks_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    with (
        torch.autograd.set_detect_anomaly(True, checks_nan),
        internals.around_redistribution(recorded),
    ):
        yield recording
    if not quiet and torch.distributed.get_rank() == 0:
        print(recording)
