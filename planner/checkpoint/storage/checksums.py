"""Check the checksums that cover a stretch of a file, from the reads that are made anyway.

A zip has a CRC for each storage of torch.save, and a manifest has an XXH3 for each stored array.
Neither lines up with tensors: one of ZeRO's storages has a part of every parameter. So each
stretch keeps a running sum, which advances as reads pass over it. For a stretch of bytes 0 to 100:

    read 0 to 40      the sum covers 0 to 40
    read 50 to 90     40 to 50 is read first, and the sum covers 0 to 90
    finish            90 to 100 is read, and the sum is compared

The two extra reads are made only when a file is read `thoroughly`. Otherwise a stretch is checked
only if the reads happen to cover it in order, so that a rank can load just its own bytes.
"""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash
from zlib_ng import zlib_ng  # the standard library's CRC would take a third of a conversion's time

from planner.checkpoint.errors import CheckpointError, tensor_named

Checksum = xxhash.xxh3_64
PER_STRETCH = 40  # bytes of memory

_PART_BYTES = 2**18
Read = Callable[[int, memoryview], None]  # fills a buffer from an offset in the file


class Crc:
    """A zip's CRC-32, with the methods of `Checksum`."""

    def __init__(self) -> None:
        self._value = 0

    def update(self, data: bytes | memoryview) -> None:
        """Take in the next bytes."""
        self._value = zlib_ng.crc32(data, self._value)

    def intdigest(self) -> int:
        """Return the CRC of all bytes so far."""
        return self._value


class RangeChecksum(NamedTuple):
    """The checksum that bytes `start` to `stop` of a file must have. `name` is a tensor there."""

    name: str
    start: int
    stop: int
    checksum: int
    kind: type[Crc] | type[Checksum] = Checksum


@dataclass(slots=True)
class _Running:
    checksum: Crc | Checksum
    end: int  # the offset up to which it has been fed


class FileChecksums:
    """The stretches of one file that are yet to be checked. They do not overlap."""

    def __init__(self, path: str, kind: type[Crc] | type[Checksum]) -> None:
        self._path, self._kind = path, kind
        # Columns, in the order of the file, since a checkpoint can have a million stretches.
        self._starts, self._stops, self._checksums = array("q"), array("q"), array("Q")
        self._names: list[str] = []
        self._running: dict[int, _Running] = {}  # by the stretch's start
        self._touched: set[int] = set()  # the starts of those that `note_touched` was told of

    def add(self, expected: RangeChecksum) -> None:
        """Note a stretch. Views of one storage may each note it."""
        at = bisect_left(self._starts, expected.start)
        is_known = at < len(self._starts) and self._starts[at] == expected.start
        if not is_known and expected.start < expected.stop:
            self._starts.insert(at, expected.start)
            self._stops.insert(at, expected.stop)
            self._checksums.insert(at, expected.checksum)
            self._names.insert(at, sys.intern(expected.name))

    def observe(self, offset: int, data: memoryview, read: Read, *, thoroughly: bool) -> None:
        """Take in bytes that were just read from `offset`."""
        first = bisect_right(self._stops, offset)
        # From last to first, as a stretch leaves the columns once it is checked.
        for at in reversed(range(first, bisect_left(self._starts, offset + len(data)))):
            start = self._starts[at]
            running = self._running.get(start) or _Running(self._kind(), start)
            if running.end < offset and not thoroughly:
                continue
            self._running[start] = running
            _read_up_to(offset, running, read)
            if running.end < (end := min(offset + len(data), self._stops[at])):
                running.checksum.update(data[running.end - offset : end - offset])
                running.end = end
            if running.end == self._stops[at]:
                self._compare(at)

    def note_touched(self, offset: int, length: int) -> None:
        """Remember the unchecked stretches that a read met."""
        first, stop = bisect_right(self._stops, offset), bisect_left(self._starts, offset + length)
        self._touched.update(self._starts[first:stop])

    def unfinished(self) -> Iterator[RangeChecksum]:
        """Yield the stretches that were begun or touched, and are yet to be checked."""
        for fields in zip(self._names, self._starts, self._stops, self._checksums):
            if fields[1] in self._touched or fields[1] in self._running:
                yield RangeChecksum(*fields, self._kind)

    def finish(self, read: Read, *, untouched: bool) -> None:
        """Read the rest of each stretch that was begun, or with `untouched` of every one."""
        for at in reversed(range(len(self._starts))):
            start = self._starts[at]
            if untouched or start in self._running:
                running = self._running.setdefault(start, _Running(self._kind(), start))
                _read_up_to(self._stops[at], running, read)
                self._compare(at)

    def _compare(self, at: int) -> None:
        found = self._running.pop(self._starts.pop(at)).checksum.intdigest()
        name, expected = self._names.pop(at), self._checksums.pop(at)
        del self._stops[at]
        if found == expected:
            return
        if self._kind is not Crc:
            raise failed_checksum(name, self._path, f"{found:016x}", f"{expected:016x}")
        raise CheckpointError(
            f"{tensor_named(name)} in {self._path} fails its checksum: the data gives the CRC "
            f"{found:08x} and the zip has {expected:08x}, so the file is damaged"
        )


def _read_up_to(stop: int, running: _Running, read: Read) -> None:
    if running.end >= stop:
        return
    buffer = memoryview(bytearray(min(stop - running.end, _PART_BYTES)))
    while part := buffer[: stop - running.end]:
        read(running.end, part)
        running.checksum.update(part)
        running.end += len(part)


def failed_checksum(name: str, path: str, found: str, expected: str) -> CheckpointError:
    """Return the error for data that is not what a manifest says was written."""
    return CheckpointError(
        f"{tensor_named(name)} in {path} fails its checksum: the data gives {found} and the "
        f"manifest has {expected}"
    )
