"""Share a memory limit between a checkpoint's tables and the buffers that stream its data."""

from collections.abc import Mapping

from planner.errors import PlanError
from planner.units import byte_count, bytes_text

DEFAULT_MAX_MEMORY = 2**30
# What Python objects take, rounded up from measurements of peak resident memory.
PER_TENSOR = 800
PER_SHARD = 40
PER_ENTRY = 1000  # a tensor's line of a manifest or a header while it is parsed, less its name
PER_RUN = 300  # a stretch of a dim that a shard holds: its place in tables, and in a slab

_INTERPRETER = 40 * 2**20  # Python, numpy and this package
_SLACK = 2**20  # tables this small fit in memory that the interpreter has already
_BEST_SLAB = 2**20  # larger ones fall out of the processor's cache between reading and writing
_LARGEST_SLAB = 2**24
_MOST_SPARE = 2**34
_LEAST = 2**10


class Budget:
    """A limit on memory. Whoever is about to build a table asks first."""

    def __init__(self, limit: int | str = 2**62) -> None:
        self._limit = byte_count(limit, "max_memory")
        if self._limit < _LEAST:
            raise PlanError(f"the memory limit must be at least 1 KiB, not {self._limit} B")
        self._kept = 0
        # An eighth is for buffers. A limit too small for the interpreter still bounds the rest.
        self._room = max(self._limit * 7 // 8 - _INTERPRETER, self._limit // 4, _SLACK)

    def borrow(self, count: int, what: str) -> None:
        """Check that there is room for `count` bytes that will soon be freed."""
        if (tables := self._kept + count) > self._room:
            needed = (tables + _INTERPRETER) * 8 // 7
            needed += needed // 100  # the three digits that are printed must not round down
            raise PlanError(
                f"{what} needs at least {bytes_text(needed)} of memory, and the limit is "
                f"{bytes_text(self._limit)}; raise --max-memory"
            )

    def borrow_to_parse(self, text: bytes | bytearray, what: str) -> None:
        """Check that there is room for a JSON text, its decoded copy and its values."""
        self.borrow(3 * len(text) + 100 * (text.count(b":") + text.count(b",")), what)

    def check_reading_back(self, count: int) -> None:
        """Refuse to write a checkpoint whose tables, of `count` bytes, this limit cannot read."""
        Budget(self._limit).borrow(count, "reading the output again")

    def keep(self, count: int, what: str) -> None:
        """Set `count` bytes aside until the end."""
        self.borrow(count, what)
        self._kept += count

    def spare(self) -> int:
        """Return what the tables leave, for the bytes on their way to and from a store."""
        return min(self._room - self._kept, _MOST_SPARE)

    def slab_bytes(self, buffers: int, shards: int) -> int:
        """Return how much of a tensor to handle at once, if that takes `buffers` copies of it.

        Slabs grow with the number of shards, which keeps each read and write large.
        """
        return min(max(_BEST_SLAB, shards * 2**17), _LARGEST_SLAB, self._limit // 8 // buffers)


def batches_within(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    """Group names, in order, into batches of at most `most` bytes. A larger one is by itself.

    >>> batches_within({"a": 2, "b": 3, "c": 9, "d": 1}, 5)
    [['a', 'b'], ['c'], ['d']]
    """
    batches: list[list[str]] = [[]]
    taken = 0
    for name, size in sizes.items():
        if batches[-1] and taken + size > most:
            batches.append([])
            taken = 0
        batches[-1].append(name)
        taken += size
    return batches
