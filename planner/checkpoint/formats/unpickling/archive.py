"""Find the members of the zip that torch.save writes, so that they can be read where they lie.

`zipfile` does not tell where a member's data starts, and a distributed checkpoint has a zip for
every chunk, inside a larger file. The records are those of PKWARE's APPNOTE, section 4.3.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from placements.errors import brief
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.unpickling.values import FileRange
from planner.checkpoint.storage.checksums import Crc

MAGIC = b"PK\x03\x04"

_END = struct.Struct("<4s6xHII2x")  # members, the directory's size, its offset
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s28xQQQ")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_IN_EXTRA = 0xFFFFFFFF  # a number that is too large for its field


class Archive:
    """A zip's directory. Names lack the one folder that torch puts everything in."""

    def __init__(self, region: FileRange, budget: Budget) -> None:
        self.region = region
        self.folder = ""  # the name that the file was saved under, without its suffix
        # For each name: its header's offset, its size, its CRC, and whether it lies there as it is.
        self.members: dict[str, tuple[int, int, int, bool]] = {}
        try:
            members, size, self._data_end = self._find_directory()
            budget.borrow(8 * size, f"the directory of {region.what}")
            self._list(self._read(self._data_end, size), members)
        except struct.error:
            raise self._damaged("its directory is cut short") from None

    def _damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.region.what} is a damaged zip: {fault}")

    def _read(self, offset: int, length: int) -> bytes:
        read, start, stop, _ = self.region
        if offset < 0 or start + offset + length > stop:
            raise self._damaged("it points past its own end")
        return read(start + offset, length)

    def _find_directory(self) -> tuple[int, int, int]:
        size = self.region.stop - self.region.start
        for reach in (128, 2**16 + 128):  # a comment may follow, though torch writes none
            tail = self._read(max(size - reach, 0), min(size, reach))
            if (at := tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))) >= 0:
                break
        else:
            raise CheckpointError(f"{self.region.what} is truncated: its zip has no directory")
        _, members, length, offset = _END.unpack_from(tail, at)
        if at >= _LOCATOR.size and tail.startswith(b"PK\x06\x07", at - _LOCATOR.size):
            where = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[1]
            magic, members, length, offset = _END64.unpack(self._read(where, _END64.size))
            if magic != b"PK\x06\x06":
                raise self._damaged("its zip64 record is not where it says")
        if offset + length > size:
            raise self._damaged("it points past its own end")
        return members, length, offset

    def _list(self, directory: bytes, members: int) -> None:
        at = 0
        for _number in range(members):
            magic, flags, method, crc, packed, size, name_bytes, extra_bytes, comment, offset = (
                _ENTRY.unpack_from(directory, at)
            )
            if magic != b"PK\x01\x02":
                raise self._damaged("its directory has a stray entry")
            name_end = at + _ENTRY.size + name_bytes
            path = directory[at + _ENTRY.size : name_end].decode(errors="replace")
            self.folder, _, name = path.partition("/")
            at = name_end + extra_bytes + comment
            if not name:
                continue
            if _IN_EXTRA in (size, packed, offset):
                extra = directory[name_end : name_end + extra_bytes]
                size, packed, offset = _widened([size, packed, offset], extra)
            if name in self.members:
                raise self._damaged(f"it has {brief(name)} twice")
            self.members[name] = offset, size, crc, not (method or flags & 1) and size == packed

    def find(self, name: str) -> FileRange:
        """Return where a member's bytes are in the file."""
        read, start, _, what = self.region
        if name not in self.members:
            raise CheckpointError(
                f"{what} lacks {brief(name)}, which torch.save would have written"
            )
        offset, size, _, plain = self.members[name]
        if not plain:
            raise CheckpointError(
                f"{brief(name)} in {what} is compressed or encrypted, and would swell to {size} "
                "bytes; torch.save compresses nothing, so use its file, or repack with zip -0"
            )
        header = self._read(offset, _LOCAL.size)
        if not header.startswith(MAGIC):
            raise self._damaged(f"{brief(name)} is not where the directory says")
        offset += _LOCAL.size + sum(_LOCAL.unpack(header)[1:])
        if offset + size > self._data_end:
            raise self._damaged(f"{brief(name)} runs into the directory")
        return FileRange(read, start + offset, start + offset + size, what)

    def headers(self) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each member's header, which `find` reads."""
        for offset, *_ in self.members.values():
            yield self.region.start + offset, self.region.start + offset + _LOCAL.size

    def crc_of(self, name: str) -> int | None:
        """Return a member's CRC, or None if torch was told to skip it and so wrote 0."""
        return self.members[name][2] or None

    def find_checked(self, name: str) -> FileRange:
        """Find a member and compare it with its CRC."""
        region, crc = self.find(name), Crc()
        for at in range(region.start, region.stop, 2**20):
            crc.update(region.read(at, min(2**20, region.stop - at)))
        if self.crc_of(name) not in (None, crc.intdigest()):
            raise self._damaged(f"{name} fails its checksum")
        return region


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Replace the numbers that overflowed with those of the zip64 field among an entry's extras."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", extra, at + 4))
    return [next(wide) if number == _IN_EXTRA else number for number in numbers]
