"""Two ways in which searches remember what they have worked out."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class OnDemand(dict[K, V]):
    """A dict that works out a value the first time that it is asked for."""

    def __init__(self, work_out: Callable[[K], V]) -> None:
        self._work_out = work_out

    def __missing__(self, key: K) -> V:
        value = self[key] = self._work_out(key)
        return value


class WeighedCache(Generic[V]):
    """Keeps a function's results between calls, where those are tables that go on growing.

    `lru_cache` counts its results, whatever their size. This weighs them, and starts afresh once
    they are too many or weigh more than `most` together.
    """

    def __init__(self, make: Callable[..., V], weigh: Callable[[V], int], most: int) -> None:
        self._make, self._weigh, self._most = make, weigh, most
        self._kept: dict[tuple[Hashable, ...], V] = {}

    def __call__(self, *arguments: Hashable) -> V:
        kept = list(self._kept.values())  # another thread may be adding to them
        if len(kept) > 32 or sum(map(self._weigh, kept)) > self._most:
            self.cache_clear()
        if (found := self._kept.get(arguments)) is None:
            found = self._kept[arguments] = self._make(*arguments)
        return found

    def cache_clear(self) -> None:
        self._kept = {}
