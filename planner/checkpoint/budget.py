"""Share a memory limit between a checkpoint's tables and the buffers that stream its data."""

from placements.errors import whole
from planner.errors import PlanError
from planner.units import bytes_text

DEFAULT_MAX_MEMORY = 2**30
# What Python objects take, rounded up from measurements of peak resident memory.
PER_JSON_BYTE = 14
PER_TENSOR = 700
PER_SHARD = 40

_SLACK = 2**20  # tables this small fit in memory that the interpreter has already
_BEST_SLAB = 2**20  # larger ones fall out of the processor's cache between reading and writing
_LEAST = 2**10


class Budget:
    """A limit on memory. Whoever is about to build a table asks first."""

    def __init__(self, limit: int = 2**62) -> None:
        self._limit = whole(limit, "max_memory")
        if self._limit < _LEAST:
            raise PlanError(f"the memory limit must be at least 1 KiB, not {limit} bytes")
        self._kept = 0

    def borrow(self, count: int, what: str) -> None:
        """Check that there is room for `count` bytes that will soon be freed."""
        needed = (self._kept + count) * 4 // 3  # the last quarter is for buffers
        if needed > max(self._limit, _SLACK):
            raise PlanError(
                f"{what} needs about {bytes_text(needed)} of memory, and the limit is "
                f"{bytes_text(self._limit)}; raise --max-memory"
            )

    def keep(self, count: int, what: str) -> None:
        """Set `count` bytes aside until the end."""
        self.borrow(count, what)
        self._kept += count

    def slab_bytes(self, buffers: int, shards: int) -> int:
        """Return how much of a tensor to handle at once, if that takes `buffers` copies of it.

        Slabs grow with the number of shards, which keeps each read and write large.
        """
        return min(max(_BEST_SLAB, shards * 2**17), self._limit // 4 // buffers)
