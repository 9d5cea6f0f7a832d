"""Read a store's files by ranges: merged, several at a time, and before they are needed.

Readers ask for a row, a header or a slab at a time, and a request for each would be far too slow.
So bytes are fetched in blocks, which stay in memory for a while. Whoever knows what will be read
says so with `foresee`. Given these ranges, in this order:

    a: 0 to 1 MiB     b: 0 to 1 MiB     a: 1 to 2 MiB     b: 5 to 6 MiB

three requests start at once: a from 0 to 2 MiB, and the two of b. More start as those are used.

A read that nobody foresaw is still right. It fetches a small block, or ever larger ones if it
goes on where the last ended.
"""

from __future__ import annotations

from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from operator import attrgetter

from planner import extras
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.storage.urls import driver, store_errors

Range = tuple[str, int, int]  # a file, and the bytes from a start up to a stop

GAP = 2**16  # ranges that are closer than this are one request
_SMALLEST, _LARGEST = 2**16, 2**23  # bytes in a block
_AT_ONCE = 8  # requests; botocore keeps 10 connections
_MOST_BYTES_AHEAD, _MOST_BLOCKS_AHEAD = 2**27, 256
_FIRST_ROOM = 2**24  # while headers are read
_start = attrgetter("start")


@dataclass(eq=False, slots=True)
class _Block:
    url: str
    start: int
    stop: int
    data: Future[bytes] | None = None  # until its request starts, it can still grow
    streak: int = 0  # how many unforeseen bytes were fetched in a row, up to its end


class Fetcher:
    """Fills buffers from stores. `size_of` and `files_like` come from the folders' listings."""

    def __init__(
        self, size_of: Callable[[str], int], files_like: Callable[[str], list[str]]
    ) -> None:
        self._size_of, self._files_like = size_of, files_like
        self._blocks: dict[str, list[_Block]] = {}  # of each file, in order and with no overlap
        self._ahead: dict[_Block, int] = {}  # foreseen and unread, each with its round
        self._used: dict[_Block, None] = {}  # the rest, from the least recently read on
        self._ahead_bytes = self._used_bytes = self._round = self._widest = 0
        self._room = _FIRST_ROOM
        self._foreseen: Iterator[Range] | None = None
        self._pool: ThreadPoolExecutor | None = None
        self._last_opened = ""

    @property
    def _window(self) -> int:
        return min(self._room // 2, _MOST_BYTES_AHEAD)

    @property
    def _block_bytes(self) -> int:
        return min(max(self._window // _AT_ONCE, _SMALLEST), _LARGEST)

    def foresee(self, ranges: Iterable[Range], room: int) -> None:
        """Start to fetch ranges that will be read in about this order, within `room` bytes."""
        for block in list(self._ahead):
            self._use(block)
        self._room, self._widest = max(room, 4 * _SMALLEST), 0
        self._foreseen = self._cut(ranges)
        self._look_ahead()

    def read(self, url: str, offset: int, out: memoryview) -> None:
        """Fill a buffer from a file."""
        if offset + len(out) > self._size_of(url):
            raise CheckpointError(f"{url} was truncated while it was being read")
        while out:
            block = self._at(url, offset) or self._unforeseen(url, offset, len(out))
            if (in_round := self._ahead.get(block)) is not None:
                # Those of a much earlier round were foreseen wrongly, and must not hold up more.
                while self._ahead[oldest := next(iter(self._ahead))] < in_round - 2:
                    self._use(oldest)
            self._use(block)
            data = memoryview(self._started(block).result())
            count = min(len(out), block.stop - offset)
            out[:count] = data[offset - block.start : offset - block.start + count]
            out, offset = out[count:], offset + count
            if block.streak > 2 * self._block_bytes:
                self._go_on_after(block)
            self._look_ahead()

    def close(self) -> None:
        """Drop all blocks, and the requests that have not started."""
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = self._foreseen = None
        self._blocks, self._ahead, self._used = {}, {}, {}
        self._ahead_bytes = self._used_bytes = 0

    def _before(self, url: str, offset: int) -> _Block | None:
        """Return the last block that starts at or before an offset."""
        blocks = self._blocks.get(url, [])
        at = bisect_right(blocks, offset, key=_start)
        return blocks[at - 1] if at else None

    def _at(self, url: str, offset: int) -> _Block | None:
        block = self._before(url, offset)
        return block if block and offset < block.stop else None

    def _free_until(self, url: str, start: int, stop: int) -> int:
        """Return `stop`, or where the file ends or the next block starts if that is sooner."""
        blocks = self._blocks.get(url, [])
        at = bisect_right(blocks, start, key=_start)
        return min(stop, blocks[at].start if at < len(blocks) else self._size_of(url))

    def _add(self, url: str, start: int, stop: int, streak: int = 0) -> _Block:
        block = _Block(url, start, self._free_until(url, start, stop), streak=streak)
        insort(self._blocks.setdefault(url, []), block, key=_start)
        return block

    def _started(self, block: _Block) -> Future[bytes]:
        if block.data is None:
            self._pool = self._pool or ThreadPoolExecutor(_AT_ONCE)
            block.data = self._pool.submit(_fetch, block.url, block.start, block.stop)
        return block.data

    def _use(self, block: _Block) -> None:
        """Make a block the most recently used, and drop the least recently used."""
        if self._ahead.pop(block, None) is not None:
            self._ahead_bytes -= block.stop - block.start
        if block in self._used:
            del self._used[block]
        else:
            self._used_bytes += block.stop - block.start
        self._used[block] = None
        # A transposed tensor is read from end to end for each slab, so all of it should stay.
        most = min(max(self._window, self._widest + 2 * _LARGEST), self._room - self._ahead_bytes)
        while self._used_bytes > most and (oldest := next(iter(self._used))) is not block:
            del self._used[oldest]
            self._blocks[oldest.url].remove(oldest)
            self._used_bytes -= oldest.stop - oldest.start

    def _cut(self, ranges: Iterable[Range]) -> Iterator[Range]:
        for url, start, stop in ranges:
            stop, step = min(stop, self._size_of(url)), self._block_bytes
            self._widest = max(self._widest, stop - start)
            yield from ((url, at, min(at + step, stop)) for at in range(start, stop, step))

    def _has_room_ahead(self, share: float) -> bool:
        return (
            self._ahead_bytes < share * self._window
            and len(self._ahead) < share * _MOST_BLOCKS_AHEAD
        )

    def _look_ahead(self) -> None:
        """Start a round of requests. Waiting until there is room for many lets them merge."""
        if self._foreseen is None or not self._has_room_ahead(0.5):
            return
        # Working out the next range may itself read a header, which must not come back here.
        ranges, self._foreseen = self._foreseen, None
        self._round += 1
        for url, start, stop in ranges:
            while start < stop:
                start = (self._at(url, start) or self._plan(url, start, stop)).stop
            if not self._has_room_ahead(1):
                self._foreseen = ranges
                break
        for block in self._ahead:
            self._started(block)

    def _plan(self, url: str, start: int, stop: int) -> _Block:
        """Return a block for the byte at `start`: the one before it, grown, or a new one."""
        block = self._before(url, start)
        is_near = block and block.data is None and start - block.stop < GAP
        if block and is_near and stop - block.start <= self._block_bytes:
            end, block.stop = block.stop, self._free_until(url, start, stop)
            self._ahead_bytes += block.stop - end
            return block
        block = self._add(url, start, stop)
        self._ahead[block] = self._round
        self._ahead_bytes += block.stop - block.start
        return block

    def _unforeseen(self, url: str, offset: int, length: int) -> _Block:
        before, size = self._before(url, offset), self._size_of(url)
        streak = before.streak if before and offset - before.stop < GAP else 0
        length = min(max(length, _SMALLEST, 2 * streak), self._block_bytes)
        # A zip is read backwards from its end.
        start = max(min(offset, size - length), before.stop if before else 0)
        block = self._add(url, start, start + length, streak + length)
        self._started(block)
        if offset == 0:
            self._open_next_files(url)
        return block

    def _go_on_after(self, block: _Block) -> None:
        """Keep a few requests ahead of an unforeseen read that has gone on for long."""
        streak, at = block.streak, block.stop
        block.streak = 2 * self._block_bytes  # so that its next read does not come here again
        for _ in range(_AT_ONCE // 2):
            if at < self._size_of(block.url) and not self._at(block.url, at):
                self._speculate(block.url, at, at + self._block_bytes, streak)
            at += self._block_bytes

    def _open_next_files(self, url: str) -> None:
        """After the headers of two files of one set, fetch those of the next few together."""
        previous, self._last_opened = self._last_opened, url
        alike = self._files_like(url)
        if previous != url and previous in alike and url in alike:
            first = alike.index(url) + 1
            for other in alike[first : first + min(4 * _AT_ONCE, self._window // _SMALLEST // 4)]:
                ends = [0] if url.endswith(".safetensors") else [0, self._size_of(other) - GAP]
                for start in ends:
                    if start >= 0 and not self._at(other, start):
                        self._speculate(other, start, start + _SMALLEST, _SMALLEST)

    def _speculate(self, url: str, start: int, stop: int, streak: int) -> None:
        self._started(block := self._add(url, start, stop, streak))
        self._use(block)


def _fetch(url: str, start: int, stop: int) -> bytes:
    system, path = driver(url)
    # A driver with no cat_file of its own opens a file, which by default reads megabytes ahead.
    is_plain = type(system).cat_file is extras.load("fsspec").AbstractFileSystem.cat_file
    options = {"cache_type": "none"} if is_plain and not system.async_impl else {}
    with store_errors(f"read {url}"):
        data: bytes = system.cat_file(path, start=start, end=stop, **options)
    if len(data) != stop - start:
        raise CheckpointError(
            f"{url} gave {len(data)} bytes where {stop - start} were asked for: it changed while "
            "it was being read, or its server does not serve ranges"
        )
    return data
