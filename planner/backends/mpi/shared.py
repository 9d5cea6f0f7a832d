"""A backend's shared memory: `MPIBackend.empty`, and the scratch that other ranks may read."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from placements import Layout, PlacementError
from placements.errors import brief
from planner.backends.mpi import arena
from planner.backends.mpi.agreement import Agreement
from planner.backends.mpi.arena import Arena
from planner.backends.mpi.pages import in_pages
from planner.backends.mpi.wire import Wire
from planner.backends.numpy_arrays import Array
from planner.backends.part import checked_order, keep
from planner.errors import PlanError
from planner.program.instructions import Sizes
from planner.program.jobs import Subject, full_layout_text
from planner.units import bytes_text

KEPT_SCRATCH_BYTES = 2**25  # a block up to this size is kept, as new pages are slow to share
KEPT_NOTES = 64

_Result = TypeVar("_Result")
_Wanted = dict[Any, tuple[Sizes, np.dtype[Any]]]  # this rank's arrays; a lone one is under None


class SharedMemory:
    """Hands out one backend's blocks of shared memory.

    The arena is None until the first call of `empty`, which opens it on all ranks or on none.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire, self._openings = wire, 0
        self.arena: Arena | None = None
        self._scratch = weakref.WeakValueDictionary[str, Array]()
        self._kept_scratch: dict[str, Array] = {}
        self._notes: dict[bytes, Array] = {}

    def close(self) -> None:
        """Free all but the arrays that the caller still has."""
        self._kept_scratch, self._notes = {}, {}
        if self.arena is not None:
            self.arena.close()

    def empty(self, what: Any, order: Any) -> Any:
        """Do `MPIBackend.empty`. The ranks wait for one another after each stage.

        They check their arguments, open the arena if this is the first call, say how much they
        want, and then take it if the host has that much.
        """
        wire = self._wire
        stages = _Stages(wire, what)

        def check() -> _Wanted:
            checked_order(order)
            return _arrays_wanted(what, wire.rank, wire.size)

        wanted = stages.do(check)
        opened = self.arena = self.arena or self._open_arena(stages)
        sizes = {key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in wanted.items()}
        opened.set_wanted(sum(map(in_pages, sizes.values())))
        free = stages.do(arena.free_bytes)
        made = {}

        def take() -> None:
            if (needed := opened.total_wanted()) > free:
                raise PlanError(
                    f"too little shared memory: the ranks on {wire.hosts[wire.rank]} need "
                    f"{bytes_text(needed)}, and {bytes_text(free)} is free in {arena.FOLDER}; "
                    "make that larger (in Docker, with --shm-size), or use ordinary arrays"
                )
            for key, (shape, dtype) in wanted.items():
                made[key] = np.ndarray(shape, dtype, opened.take(sizes[key]), order=order)

        try:
            stages.do(take)
        except BaseException:
            made.clear()  # the traceback would keep them
            raise
        return made if isinstance(what, Mapping) else made.get(None)

    def _open_arena(self, stages: _Stages) -> Arena:
        """Open one file on each host. It has a name only until all the ranks have it."""
        wire, host = self._wire, self._wire.hosts[self._wire.rank]
        self._openings += 1
        name = hashlib.blake2b(f"{host} {self._openings}".encode(), key=wire.name, digest_size=16)
        path = os.path.join(arena.FOLDER, f"reshard-{name.hexdigest()}")
        ranks = [rank for rank, other in enumerate(wire.hosts) if other == host]
        try:
            return stages.do(lambda: Arena(path, ranks, wire.rank))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def scratch(self, name: str, nbytes: int) -> Array:
        """Return a block for the scratch buffer of this name. Runs take turns, so they share it."""
        assert self.arena is not None
        if (block := self._scratch.get(name)) is None or len(block) < nbytes:
            block = self._scratch[name] = self.arena.take(nbytes)
            if nbytes <= KEPT_SCRATCH_BYTES:
                self._kept_scratch[name] = block
        return block

    def note_block(self, text: bytes) -> Array:
        """Return a block that holds the text of a note, for other ranks to read."""
        assert self.arena is not None
        if (block := self._notes.get(text)) is None:
            block = keep(self._notes, text, self.arena.take(len(text)), KEPT_NOTES)
            block.data[:] = text
        return block


class _Stages:
    """The stages of one call of `empty`. If one fails on any rank, all raise the same error."""

    def __init__(self, wire: Wire, what: Any) -> None:
        items = what.items() if isinstance(what, Mapping) else [("", what)]
        layouts = [(name, it) for name, it in items if isinstance(it, Layout)]
        texts = sorted(f"{name} {full_layout_text(layout)}".strip() for name, layout in layouts)
        digest = hashlib.blake2b(repr(texts).encode(), digest_size=16).digest()
        shown = texts[0][:200] if len(texts) == 1 else f"{len(texts)} layouts"
        if not isinstance(what, Layout | Mapping):
            shown = f"{type(what).__name__} in place of a Layout"
        self._agreement = Agreement(wire, Subject(digest, f"empty({shown})", range(wire.size)))
        self._host = wire.hosts[wire.rank]

    def do(self, stage: Callable[[], _Result]) -> _Result:
        """Do a stage, wait until all ranks have, and return its result."""
        results, complaint = [], None
        try:
            results.append(stage())
        except (PlanError, PlacementError) as error:
            complaint = str(error)
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else brief(error)
            complaint = f"no shared memory could be had in {arena.FOLDER} on {self._host}: {cause}"
        self._agreement.reach(complaint, "", False)
        return results[0]


def _arrays_wanted(what: Any, rank: int, size: int) -> _Wanted:
    """Return the shape and dtype of each array that this rank is to get."""
    wanted = _Wanted()
    for key, item in what.items() if isinstance(what, Mapping) else [(None, what)]:
        if isinstance(item, Layout):
            if (last := max(item.mesh.rank_ids)) >= size:
                raise PlanError(f"the layout uses rank {last}, and there are only {size} ranks")
            if rank in item.mesh:
                wanted[key] = item.local_shape(rank), item.dtype
        elif key is not None and isinstance(item, np.ndarray) and not item.dtype.hasobject:
            wanted[key] = item.shape, item.dtype
        else:
            raise PlanError(
                "empty takes a Layout, such as plan.src, or a dict from name to a Layout or to an "
                f"array of this rank's, not {brief(item)}"
            )
    return wanted
