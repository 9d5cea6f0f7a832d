"""Deal work to ranks by its bytes, and find out what a writer would read for some of its files."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from planner.checkpoint.chunks.source import Source
from planner.checkpoint.output.interface import Writer
from planner.model.pieces import Piece, StoredArray

Key = TypeVar("Key")


def deal(sizes: Mapping[Key, int], ranks: int) -> list[list[Key]]:
    """Return each rank's share, in the given order. The largest goes first to whoever has least.

    >>> deal({"a": 2, "b": 9, "c": 4, "d": 4}, 2)
    [['b'], ['a', 'c', 'd']]
    """
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        load, owners[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], owners[key]))
    shares: list[list[Key]] = [[] for _ in range(ranks)]
    for key in sizes:
        shares[owners[key]].append(key)
    return shares


class Nowhere:
    """A sink that keeps nothing."""

    def create(self, name: str, size: int) -> None:
        """Do nothing."""

    def append(self, name: str, data: Any) -> None:
        """Do nothing."""

    def end(self, name: str) -> None:
        """Do nothing."""


def rehearse(source: Source, writer: Writer, names: Collection[str]) -> list[StoredArray | Piece]:
    """Return the parts of tensors that some files are made of, in order, without reading any."""
    parts: list[StoredArray | Piece] = []
    source.rehearsed = parts
    try:
        writer.write(names, Nowhere())
    finally:
        source.rehearsed = None
    return parts
