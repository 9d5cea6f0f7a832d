"""Read and write more files than a process may have open at once."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.storage.checksums import FileChecksums, RangeChecksum
from planner.checkpoint.storage.files import (
    Stamp,
    exists,
    is_url,
    look_again,
    open_descriptor,
    stamp_of,
)
from planner.checkpoint.storage.store import view
from planner.errors import PlanError

_WRITE_BEHIND = 2**23
_HELD_BACK = 8  # bytes at the start of a new file
_PER_KEPT = 160  # bytes of memory
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE


class _Descriptors:
    """Keeps files open, up to a quarter of the process's allowance."""

    def __init__(self, opener: Callable[[str], int]) -> None:
        self._opener = opener
        self._open: dict[str, int] = {}
        allowance = os.sysconf("SC_OPEN_MAX")
        self._most = max(allowance // 4, 1) if allowance > 0 else 2**12

    def get(self, path: str) -> int:
        if path not in self._open:
            if len(self._open) == self._most:
                # Files are visited in a cycle, so the newest is the last to be needed again.
                os.close(self._open.popitem()[1])
            self._open[path] = self._opener(path)
        return self._open[path]

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])


class Inputs:
    """Files whose headers were read, and which must not change while their data is."""

    def __init__(self, budget: Budget) -> None:
        self.paths: list[str] = []
        self._budget, self._fetcher = budget, view().fetcher
        self.is_remote = False  # whether the files are in a store
        self._is_postponing = False
        self._kept: dict[int, dict[int, bytes]] = {}  # by a file's number and an offset
        self._stamps: list[Stamp] = []
        self._descriptors = _Descriptors(open_descriptor)
        self.checksums: dict[int, FileChecksums] = {}
        # Whether to read all of a stretch for its checksum when any of it is read: in every
        # file, or else in those that nothing but their data can vouch for.
        self.thorough = False
        self.doubted: set[int] = set()

    def add(self, path: str, stamp: Stamp) -> int:
        """Note a file and return its number."""
        self.paths.append(path)
        self.is_remote = is_url(path)
        self._stamps.append(stamp)
        return len(self.paths) - 1

    def stamp(self, number: int) -> Stamp:
        """Return what `add` was given for a file."""
        return self._stamps[number]

    def size(self, number: int) -> int:
        """Return how many bytes a file had when it was noted."""
        return self._stamps[number].size

    def sizes(self) -> list[int]:
        """Return the size of every file."""
        return [stamp.size for stamp in self._stamps]

    def expect(self, number: int, expected: RangeChecksum) -> None:
        """Note that a stretch of a file has a checksum, which reads will be held to."""
        if number not in self.checksums:
            self.checksums[number] = FileChecksums(self.paths[number], expected.kind)
        self.checksums[number].add(expected)

    def foresee(self, ranges: Iterable[tuple[int, int, int]]) -> None:
        """Say which ranges will be read next, each as a file's number, a start and a stop."""
        self._fetcher.foresee(
            ((self.paths[number], start, stop) for number, start, stop in ranges),
            self._budget.spare() // 4,
        )

    def keep(self, number: int, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch tiny ranges from all over a store's file together, for any later read of them."""
        if not self.is_remote or number in self._kept:
            return
        wanted = sorted(it for it in ranges if it[1] <= self.size(number))
        self._budget.keep(_PER_KEPT * len(wanted), f"the headers in {self.paths[number]}")
        self.foresee((number, start, stop) for start, stop in wanted)
        kept = self._kept[number] = {}
        for start, stop in wanted:
            self._read(number, start, memoryview(data := bytearray(stop - start)))
            kept[start] = bytes(data)

    def read(self, number: int, offset: int, out: Any) -> None:
        """Fill a contiguous buffer from a file."""
        self._read(number, offset, data := memoryview(out).cast("B"))
        if checksums := self.checksums.get(number):
            thoroughly = self.thorough or number in self.doubted
            checksums.observe(offset, data, partial(self._read, number), thoroughly=thoroughly)
            if self._is_postponing:
                checksums.note_touched(offset, len(data))

    def read_bytes(self, number: int, offset: int, length: int) -> bytes:
        """Return some bytes of a file."""
        self.read(number, offset, buffer := bytearray(length))
        return bytes(buffer)

    def postpone(self) -> None:
        """Leave the checksums that reads do not finish by themselves to `owed` and `check`."""
        self.thorough, self._is_postponing = False, True

    def owed(self) -> Iterator[tuple[int, RangeChecksum]]:
        """Yield each stretch that was read only in part, with its file's number."""
        for number, checksums in self.checksums.items():
            yield from ((number, expected) for expected in checksums.unfinished())

    def check(self, stretches: list[tuple[int, RangeChecksum]]) -> None:
        """Read some stretches, and compare each with its checksum."""
        if self.is_remote:
            self.foresee((number, it.start, it.stop) for number, it in stretches)
        for number, expected in stretches:
            checksums = FileChecksums(self.paths[number], expected.kind)
            checksums.add(expected)
            checksums.finish(partial(self._read, number), untouched=True)

    def _read(self, number: int, offset: int, rest: memoryview) -> None:
        path = self.paths[number]
        try:
            if self.is_remote:
                if len(kept := self._kept.get(number, {}).get(offset, b"")) == len(rest):
                    rest[:] = kept
                else:
                    self._fetcher.read(path, offset, rest)
                return
            descriptor = self._descriptors.get(path)
            while rest:
                if not (count := os.preadv(descriptor, [rest], offset)):
                    raise CheckpointError(f"{path} was truncated while it was being read")
                rest, offset = rest[count:], offset + count
        except OSError as error:
            raise PlanError(f"cannot read {path}: {error.strerror}") from None

    def finish(self, *, untouched: bool = False) -> None:
        """Complete the checksums that reads began, and refuse a file that changed meanwhile.

        With `untouched`, also read the stretches that no read touched.
        """
        for number, checksums in self.checksums.items():
            if self.thorough or number in self.doubted:
                checksums.finish(partial(self._read, number), untouched=untouched)
        if self.is_remote:
            look_again()
        for path, stamp in zip(self.paths, self._stamps):
            if not exists(path) or stamp_of(path) != stamp:
                raise CheckpointError(f"{path} changed while it was being read; try again")

    def close(self) -> None:
        """Close whatever is open."""
        self._descriptors.close()


def _reserve(descriptor: int, size: int) -> None:
    """Claim a file's blocks, which makes writes faster and shows a full disk at the start.

    Not os.posix_fallocate: where a file system cannot do this, that writes to every block.
    """
    fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate64", None)
    failed = fallocate and fallocate(
        descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size)
    )
    if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(code, os.strerror(code))


class _Flusher:
    """Starts writing to the disk from a second thread, so that the last fsync has little to do.

    On Linux, POSIX_FADV_DONTNEED starts the writing of new pages. It also frees those that are
    written, so a large output does not push everything else out of the page cache.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[str, int] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def flush(self, path: str, end: int) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        self._work.put((path, end))

    def _run(self) -> None:
        for path, end in iter(self._work.get, None):
            start = max(end - 8 * _WRITE_BEHIND, 0)
            # This is only advice, which macOS lacks. Any fault of the disk shows in fsync.
            with contextlib.suppress(OSError, AttributeError), open(path, "rb", 0) as file:
                os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        if self._thread is not None:
            self._work.put(None)
            self._thread.join()
            self._thread = None


class FolderSink:
    """New files in a local folder, written from front to back. Names may have slashes.

    A file's first 8 bytes stay zero until `finish`, so nothing opens it too early.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptors = _Descriptors(lambda name: os.open(self._path(name), os.O_WRONLY))
        self._starts: dict[str, bytearray] = {}
        self._ends: dict[str, int] = {}
        self._flusher = _Flusher()

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def create(self, name: str, size: int) -> None:
        """Start a file of about `size` bytes."""
        if "/" in name:
            os.makedirs(os.path.dirname(self._path(name)), exist_ok=True)
        os.close(os.open(self._path(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        self._starts[name], self._ends[name] = bytearray(), _HELD_BACK
        if size >= _WRITE_BEHIND:
            _reserve(self._descriptors.get(name), size)

    def append(self, name: str, data: Any) -> None:
        """Add a contiguous buffer to a file."""
        if not (rest := memoryview(data)).nbytes:
            return
        descriptor, rest = self._descriptors.get(name), rest.cast("B")
        if lacking := _HELD_BACK - len(self._starts[name]):
            self._starts[name] += rest[:lacking]
            rest = rest[lacking:]
        start = end = self._ends[name]
        while rest:
            count = os.pwrite(descriptor, rest, end)
            rest, end = rest[count:], end + count
        self._ends[name] = end
        if start // _WRITE_BEHIND < end // _WRITE_BEHIND:
            self._flusher.flush(self._path(name), end - end % _WRITE_BEHIND)

    def end(self, name: str) -> None:
        """Note that a file has all its bytes."""

    def amend(self, name: str, offset: int, data: bytes) -> None:
        """Replace a few bytes that were already written."""
        os.pwrite(self._descriptors.get(name), data, offset)

    def finish(self, names: Iterable[str]) -> None:
        """Make some files valid, and wait until they are on the disk."""
        for name in (names := list(names)):
            self.amend(name, 0, bytes(self._starts[name]))
        for name in names:
            os.fsync(self._descriptors.get(name))

    def close(self) -> None:
        """Close whatever is open."""
        self._descriptors.close()
        self._flusher.close()
