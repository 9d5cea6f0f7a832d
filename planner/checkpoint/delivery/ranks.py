"""The processes that write one checkpoint together. If one of them fails, they all do."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from placements import Layout, PlacementError
from placements.errors import brief
from planner.checkpoint.storage.checksums import Checksum
from planner.checkpoint.storage.urls import StoreFailure
from planner.errors import PlanError

Value = TypeVar("Value")
_NAP_SECONDS = 1e-3


class Ranks:
    """The processes of `comm`, or this one alone. `verb` says what they do, as in "save".

    They meet only in `exchange`. Inside `together`, a rank that fails brings its error to the
    others' next exchange, whichever that is, so that none is left waiting.
    """

    def __init__(self, comm: Any, verb: str) -> None:
        self.rank, self.size, self._verb = 0, 1, verb
        self._has_failed = False
        self._allgather: Callable[[Any], list[Any]] = lambda value: [value]
        self.are_torch = type(comm).__module__.startswith("torch")
        if self.are_torch:
            dist = importlib.import_module("torch.distributed")
            self.rank, self.size = dist.get_rank(comm), dist.get_world_size(comm)

            def allgather(value: Any) -> list[Any]:
                values = [None] * self.size
                dist.all_gather_object(values, value, group=comm)
                return values

            self._allgather = allgather
        elif all(hasattr(comm, name) for name in ("rank", "size", "allgather")):
            self.rank, self.size, self._allgather = comm.rank, comm.size, comm.allgather
            if hasattr(comm, "Ibarrier"):
                self._allgather = partial(_allgather_after_napping, comm)
        elif comm is not None:
            raise PlanError(
                f"comm must be an mpi4py communicator or a torch process group, not {brief(comm)}"
            )

    def exchange(self, value: Value) -> list[Value]:
        """Wait for all ranks, and return the value of each."""
        self._has_failed = True  # as it stays if the exchange itself fails
        outcomes = self._allgather((value, None))
        for rank, (_, report) in enumerate(outcomes):
            if report is not None:
                raise report[0](f"rank {rank} could not {self._verb}: {report[1]}")
        self._has_failed = False
        return [value for value, _ in outcomes]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave a block when all ranks do, and with an error if any of them had one."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self._allgather((None, _report(error)))
            raise
        self.exchange(None)

    def agree(self, given: Mapping[str, object], advice: str) -> None:
        """Refuse to go on unless all ranks have the same value for each key, which names it."""
        if self.size == 1:
            return
        first, *others = self.exchange({key: _digest(value) for key, value in given.items()})
        for rank, own in enumerate(others, 1):
            if odd := [key for key in first if own.get(key) != first[key]]:
                raise PlanError(f"ranks 0 and {rank} were given different {odd[0]}; {advice}")


def _allgather_after_napping(comm: Any, value: Any) -> list[Any]:
    """MPI's own waits keep a core busy, and a rank may wait for minutes while others write."""
    everyone = comm.Ibarrier()
    while not everyone.Test():
        time.sleep(_NAP_SECONDS)
    values: list[Any] = comm.allgather(value)
    return values


def _report(error: Exception) -> tuple[type[Exception], str]:
    if isinstance(error, PlanError | PlacementError):
        return type(error), str(error)
    return PlanError, str(error) if isinstance(error, StoreFailure) else repr(error)


def _digest(value: object) -> bytes:
    digest = Checksum()
    for key, item in value.items() if isinstance(value, Mapping) else [("", value)]:
        if isinstance(item, Layout):
            item = item.dtype, item.shape, str(item), str(item.mesh)
        elif hasattr(item, "arguments"):  # Rules, which are imported only where they are used
            item = item.arguments()
        digest.update(ascii((key, item)).encode())
    return digest.digest()
