"""The memory that the ranks of one host share: one sparse file, with a region for each rank.

A rank takes blocks from its own region and gives them back without telling the others, who map
that region to read it. MPI's own windows would not do: freeing one is collective, and pulls the
memory from under any array that is still in use. Here a block lasts as long as its arrays, and
the file has no name, so the system frees it however the processes end.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from planner.backends.mpi.pages import FileMap, in_pages
from planner.backends.numpy_arrays import HUGE_PAGE, Array, address_of

FOLDER = "/dev/shm"
REGION_BYTES = 2**44  # of addresses: only the blocks in use take memory
LEAST_MAPPED_BYTES = 2**26

# The file starts with a row for each rank, which that rank alone writes.
_ROW = np.dtype([("wants", "i8"), ("is_here", "?"), ("gave_up", "?")], align=True)


class Arena:
    """One rank's view of the file. `ranks` are all that may open it, and `rank` is this one."""

    def __init__(self, path: str, ranks: Sequence[int], rank: int) -> None:
        self.rank, self._indices = rank, {other: index for index, other in enumerate(ranks)}
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._close_file = weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, (len(ranks) + 1) * REGION_BYTES + HUGE_PAGE)
        os.posix_fallocate(self._file, 0, len(ranks) * _ROW.itemsize)
        self._rows = np.frombuffer(mmap.mmap(self._file, len(ranks) * _ROW.itemsize), _ROW)
        self._gave_up = self._rows["gave_up"]
        self._rows["is_here"][self._indices[rank]] = True
        self._own: list[FileMap] = []  # of this rank's region, each longer than the one before
        self._others: dict[int, FileMap] = {}
        self._taken: dict[int, int] = {}  # where each block in use starts and ends
        self._gap = (0, 0)  # the start and end of the free stretch where the next blocks go

    def close(self) -> None:
        """Let go of the file. Blocks that are in use stay valid."""
        self._close_file()
        self._own, self._others = [], {}

    def present(self) -> list[int]:
        """Return the ranks that have opened this file. Two machines may have one name."""
        return [rank for rank, index in self._indices.items() if self._rows["is_here"][index]]

    def set_wanted(self, nbytes: int) -> None:
        """Tell the host how much this rank is about to take."""
        self._rows["wants"][self._indices[self.rank]] = min(nbytes, 2**62)

    def total_wanted(self) -> int:
        """Return how much all the host's ranks are about to take."""
        return sum(self._rows["wants"].tolist())

    def give_up(self) -> None:
        """Tell the host that this rank has left a run, so that its arrays may change."""
        self._gave_up[self._indices[self.rank]] = True

    def gave_up(self) -> list[int]:
        """Return the ranks that have called `give_up`."""
        if 1 not in self._gave_up.tobytes():  # every run asks, and this is the quick way
            return []
        return [rank for rank, index in self._indices.items() if self._gave_up[index]]

    def take(self, nbytes: int) -> Array:
        """Return a block of bytes, or raise OSError. It goes back when its last view is dropped."""
        size = in_pages(max(nbytes, 1))
        page = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
        if in_pages(self._gap[0], page) + size > self._gap[1]:
            self._gap = self._widest_gap(size + page)
        start, mapping = in_pages(self._gap[0], page), self._own[-1]
        mapping.reserve(start, size)
        self._gap, self._taken[start] = (start + size, self._gap[1]), start + size
        block = mapping.view(start, nbytes)
        weakref.finalize(block, _give_back, mapping, self._taken, start, os.getpid()).atexit = False
        return block

    def _widest_gap(self, size: int) -> tuple[int, int]:
        """Return the widest gap between the blocks in use. Map more if it is less than `size`."""
        blocks = sorted(self._taken.copy().items())  # the garbage collector may drop one meanwhile
        starts = [0, *[end for _, end in blocks]]
        ends = [*[start for start, _ in blocks], self._own[-1].length if self._own else 0]
        start, end = max(zip(starts, ends), key=lambda gap: gap[1] - gap[0])
        if end - start >= size:
            return start, end
        self._own.append(self._mapped(self.rank, starts[-1] + size))
        return starts[-1], self._own[-1].length

    def _mapped(self, rank: int, least: int) -> FileMap:
        """Map the start of a rank's region, with room to grow. Each mapping holds a descriptor."""
        length = max(LEAST_MAPPED_BYTES, 1 << (least - 1).bit_length())
        offset = (self._indices[rank] + 1) * REGION_BYTES
        return FileMap(self._file, offset, length, writable=rank == self.rank)

    def find(self, memory: Array) -> int | None:
        """Return where some bytes start in this rank's region, or None if they lie elsewhere."""
        address = address_of(memory)
        for mapping in self._own:
            if 0 <= address - mapping.address < mapping.length:
                return address - mapping.address
        return None

    def read(self, rank: int, start: int, nbytes: int) -> Array:
        """Return some bytes of a rank's region. Those of another rank cannot be written."""
        mapping = self._own[-1] if rank == self.rank else self._others.get(rank)
        if mapping is None or mapping.length < start + nbytes:
            mapping = self._others[rank] = self._mapped(rank, start + nbytes)
        return mapping.view(start, nbytes)


def _give_back(mapping: FileMap, taken: dict[int, int], start: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must not wipe its parent's arrays
        mapping.release(start, taken[start] - start)
        del taken[start]


def free_bytes() -> int:
    """Return how much the host can still share. The folder may claim more than the machine has."""
    folder = os.statvfs(FOLDER)
    limits = [folder.f_bavail * folder.f_frsize] if folder.f_blocks else []
    with contextlib.suppress(OSError), open("/proc/meminfo", encoding="ascii") as lines:
        limits += [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable")]
    return min([*limits, REGION_BYTES // 2])
