"""Read and write more files than a process may have open at once."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.storage.checksums import Expected, FileChecksums
from planner.checkpoint.storage.files import Stamp, open_descriptor, stamp_of
from planner.errors import PlanError

_WRITE_BEHIND = 2**23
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

    def __init__(self) -> None:
        self.paths: list[str] = []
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

    def expect(self, number: int, expected: Expected) -> None:
        """Note that a stretch of a file has a checksum, which reads will be held to."""
        if number not in self.checksums:
            self.checksums[number] = FileChecksums(self.paths[number], expected.kind)
        self.checksums[number].add(expected)

    def read(self, number: int, offset: int, out: Any) -> None:
        """Fill a contiguous buffer from a file."""
        self._read(number, offset, data := memoryview(out).cast("B"))
        if checksums := self.checksums.get(number):
            thoroughly = self.thorough or number in self.doubted
            checksums.observe(offset, data, partial(self._read, number), thoroughly=thoroughly)

    def _read(self, number: int, offset: int, rest: memoryview) -> None:
        path = self.paths[number]
        try:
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
        for path, stamp in zip(self.paths, self._stamps):
            if not os.path.exists(path) or stamp_of(path) != stamp:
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


class Outputs:
    """New safetensors files, written from front to back.

    A file's first 8 bytes stay zero until all its data is there, so nothing opens it too early.
    """

    def __init__(self) -> None:
        self._descriptors = _Descriptors(lambda path: os.open(path, os.O_WRONLY))
        self._header_bytes: dict[str, int] = {}
        self._ends: dict[str, int] = {}
        self._flusher = _Flusher()

    def create(self, path: str, header: bytearray, data_bytes: int) -> None:
        """Start a file."""
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        self._header_bytes[path], self._ends[path] = len(header), 8
        if data_bytes >= _WRITE_BEHIND:
            _reserve(self._descriptors.get(path), 8 + len(header) + data_bytes)
        self.append(path, header)

    def append(self, path: str, data: Any) -> None:
        """Add a contiguous buffer to a file."""
        descriptor, rest = self._descriptors.get(path), memoryview(data).cast("B")
        start = end = self._ends[path]
        while rest:
            count = os.pwrite(descriptor, rest, end)
            rest, end = rest[count:], end + count
        self._ends[path] = end
        if start // _WRITE_BEHIND < end // _WRITE_BEHIND:
            self._flusher.flush(path, end - end % _WRITE_BEHIND)

    def overwrite(self, path: str, offset: int, data: bytes) -> None:
        """Replace a few bytes that were already written."""
        os.pwrite(self._descriptors.get(path), data, offset)

    def finish(self) -> None:
        """Make every file valid, and wait until it is on the disk."""
        for path, length in self._header_bytes.items():
            self.overwrite(path, 0, length.to_bytes(8, "little"))
        for path in self._header_bytes:
            os.fsync(self._descriptors.get(path))

    def close(self) -> None:
        """Close whatever is open."""
        self._descriptors.close()
        self._flusher.close()
