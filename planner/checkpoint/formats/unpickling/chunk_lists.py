"""Read the two long lists in the .metadata of torch.distributed.checkpoint, a record at a time.

A million chunks are 70 million opcodes and 17 million memo entries. But the opcodes of one chunk
are those of the next, apart from their operands, so a regular expression takes a whole record and
only its numbers are kept. A record that does not match, such as one that a FRAME interrupts, goes
through the opcodes one by one. So does a record to whose memo entries the pickle later refers.
"""

from __future__ import annotations

import re
import struct
from array import array
from bisect import bisect_right
from typing import Any, TypeVar

from placements.regions import Shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.unpickling.machine import LOOKAHEAD, Machine
from planner.checkpoint.formats.unpickling.values import FileRange, Record, counts, is_a

# 0x94 is MEMOIZE. An operand is either spelt out, or fetched from the memo.
_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f]|\x8a\x06.....[\x00-\x7f])"
_TUPLE = rb"(?:%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,32}t)" % ((_INT,) * 4)
_PARTS = {
    b"new": rb"(%s)\)\x81\x94}\x94\(" % _GET,
    b"key": rb"(%s)" % _GET,
    b"size": rb"(%s(?:%s\x94\x85\x94R\x94)?)" % (_GET, _TUPLE),
    b"text": rb"(%s|\x8c.[ -~]{0,255}\x94)" % _GET,
    b"int": rb"(%s)" % _INT,
    b"hint": rb"(?:N|%s)" % _INT,
}
_CHUNK = re.compile(rb"%(new)s%(key)s%(size)s%(key)s%(size)sub" % _PARTS, re.DOTALL)
_CHUNK_WORDS = ["ChunkStorageMetadata", "offsets", "sizes"]
_PLACE = re.compile(
    rb"%(new)s%(key)s%(text)s%(key)s%(hint)s%(key)s%(size)sub"
    rb"%(new)s%(key)s%(text)s%(key)s%(int)s%(key)s%(int)sub" % _PARTS,
    re.DOTALL,
)
_PLACE_WORDS = ["MetadataIndex", "fqn", "index", "offset"]
_PLACE_WORDS += ["_StorageInfo", "relative_path", "offset", "length"]
_INTS = re.compile(_INT, re.DOTALL)
_MOST_CACHED = 2**15
_T = TypeVar("_T")
_PER_RECORD = 48  # bytes of memory, in the tables here


class ChunkRun(list[Shape]):
    """A run of chunks in a tensor's list: the first's start, its shape, the second's start..."""


class Places:
    """Where one tensor's chunks are: for each start, a file's number, an offset and a length."""

    __slots__ = ("numbers", "starts")

    def __init__(self) -> None:
        self.starts: list[Shape | None] = []
        self.numbers = array("q")


class MetadataMachine(Machine):
    """Leaves `ChunkRun` in the lists of chunks, and puts entries of `storage_data` in `places`."""

    def __init__(self, region: FileRange, budget: Budget) -> None:
        super().__init__(region, budget)
        self.places: dict[str, Places] = {}
        self.files: dict[str, int] = {}
        self._sizes: dict[bytes, tuple[Shape, int]] = {}
        self._texts: dict[bytes, tuple[str, int]] = {}
        self._spellings: set[tuple[bytes, ...]] = set()
        # For each record that was taken whole: its first memo index, its offset, its BUILDs.
        self._firsts, self._offsets, self._builds = array("I"), array("I"), bytearray()

    def add_place(self, name: str, start: Shape | None, file: str, at: int, length: int) -> None:
        """Note an entry of `storage_data`."""
        if (places := self.places.get(name)) is None:
            places = self.places[name] = Places()
            self.extra_bytes += 400 + len(name)
        if (number := self.files.get(file)) is None:
            number = self.files[file] = len(self.files)
            self.extra_bytes += 200 + len(file)
        places.starts.append(start)
        places.numbers.fromlist([number, at, length])

    def after_build(self, window: bytes, at: int, base: int, stack: list[Any]) -> int:
        """Take as many chunks, or entries of `storage_data`, as follow in the window."""
        before = len(self._firsts)
        if base + len(window) < 2**32:
            if is_a(stack[-1], "ChunkStorageMetadata"):
                at = self._take_chunks(window, at, base, stack)
            elif is_a(stack[-1], "_StorageInfo"):
                at = self._take_places(window, at, base)
        self.extra_bytes += _PER_RECORD * (len(self._firsts) - before)
        return at

    def _take_chunks(self, window: bytes, at: int, base: int, stack: list[Any]) -> int:
        boxes, sizes = ChunkRun(), self._sizes
        while match := _CHUNK.match(window, at):
            kind, key1, raw_start, key2, raw_shape = match.groups()
            words: tuple[bytes, ...] = kind, key1, key2
            if words not in self._spellings and not self._spells(words, _CHUNK_WORDS):
                break
            start = sizes.get(raw_start) or self._size(raw_start)
            shape = sizes.get(raw_shape) or self._size(raw_shape)
            if not (start and shape):
                break
            boxes += start[0], shape[0]
            self._pass_over(base + at, 1, start[1] + shape[1])
            at = match.end()
        if boxes:
            stack.append(boxes)
        return at

    def _take_places(self, window: bytes, at: int, base: int) -> int:
        sizes, texts = self._sizes, self._texts
        while match := _PLACE.match(window, at):
            a, b, raw_name, c, d, raw_start, e, f, raw_file, g, offset, h, length = match.groups()
            words = a, b, c, d, e, f, g, h
            if words not in self._spellings and not self._spells(words, _PLACE_WORDS):
                break
            name = texts.get(raw_name) or self._text(raw_name)
            file = texts.get(raw_file) or self._text(raw_file)
            start = sizes.get(raw_start) or self._size(raw_start)
            if not (name and file and start):
                break
            self.add_place(name[0], start[0], file[0], _number(offset), _number(length))
            self._pass_over(base + at, 2, name[1] + file[1] + start[1])
            at = match.end()
        return at

    def _pass_over(self, offset: int, objects: int, operand_entries: int) -> None:
        self._firsts.append(self.memoized)
        self._offsets.append(offset)
        self._builds.append(objects)
        self.memoized += 2 * objects + operand_entries  # an object and its dict have one each

    def _get(self, raw: bytes) -> Any:
        """Return what a GET fetches, or None if that is an entry of the record that it is in."""
        index = raw[1] if raw[0] == 0x68 else struct.unpack_from("<I", raw, 1)[0]
        if index >= self.memoized:
            return None
        return self.memo[index] if index in self.memo else self.recall(index)

    def _spells(self, gets: tuple[bytes, ...], words: list[str]) -> bool:
        """Tell whether GETs fetch the names of the expected classes and fields."""
        for value, word in zip(map(self._get, gets), words):
            is_class = word[0] == "_" or word[0].isupper()
            if not (is_a(value, word) if is_class else value == word):
                return False
        if len(self._spellings) < _MOST_CACHED:
            self._spellings.add(gets)
        return True

    def _size(self, raw: bytes) -> tuple[Shape, int] | None:
        """Return a torch.Size, and how many memo entries its opcodes make."""
        first, rest = self._get(raw), raw[2 if raw[0] == 0x68 else 5 :]
        if not rest and type(first) is tuple:
            try:
                found = counts(first, ""), 0
            except CheckpointError:
                return None
        elif rest and type(first) is Record and first.name == "torch.Size":
            found = tuple(map(_number, _INTS.findall(rest[:-6].removeprefix(b"(")))), 3
        else:
            return None
        self.extra_bytes += 56 + 40 * len(found[0])
        return _cached(self._sizes, raw, found)

    def _text(self, raw: bytes) -> tuple[str, int] | None:
        """Return a string, and how many memo entries its opcodes make."""
        if raw[0] == 0x8C:
            fits = raw[1] == len(raw) - 3
            return _cached(self._texts, raw, (raw[2:-1].decode(), 1)) if fits else None
        value = self._get(raw)
        return _cached(self._texts, raw, (value, 0)) if type(value) is str else None

    def recall(self, index: int) -> Any:
        """Make a memo entry by following the opcodes of the record that was passed over."""
        record = bisect_right(self._firsts, index) - 1
        if record < 0 or index >= self.memoized:
            return super().recall(index)
        memoized, self.memoized = self.memoized, self._firsts[record]
        self.run(self._offsets[record], self._offsets[record] + LOOKAHEAD, self._builds[record])
        self.memoized = memoized
        return self.memo[index] if index in self.memo else super().recall(index)


def _number(raw: bytes) -> int:
    return int.from_bytes(raw[2:] if raw[0] == 0x8A else raw[1:], "little")


def _cached(cache: dict[bytes, _T], raw: bytes, value: _T) -> _T:
    if len(cache) == _MOST_CACHED:
        cache.clear()
    cache[raw] = value
    return value
