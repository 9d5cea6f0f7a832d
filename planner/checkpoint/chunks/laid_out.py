"""Tensors whose chunks follow from a Layout: each rank's file has that rank's shard.

A split factor can cut a shard into millions of boxes, and a Partial makes addends of them, so
these keep the Layout in place of a list of boxes.
"""

from __future__ import annotations

from array import array

from placements import Layout
from placements.regions import Shape
from planner.checkpoint.budget import PER_SHARD
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.table import Chunks
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.tensorfile import written_shape

Place = tuple[int, int, Shape | None]  # a file's number, a byte offset, and strides as in a Chunk


class LaidOut(Chunks):
    """A tensor with a layout. `checksums` has one for each distinct shard, between spaces."""

    __slots__ = ("_places", "_strided", "checksums", "layout")

    def __init__(self, layout: Layout, code: str, checksums: str = "") -> None:
        super().__init__(code, layout.shape)
        self.layout, self.checksums = layout, checksums
        # A file's number and an offset for each position in the mesh. Objects would take ten
        # times the memory, and there can be millions of shards.
        self._places = array("q")
        self._strided: dict[int, Shape] | None = None

    def add_to(self, contents: Contents, name: str) -> None:
        """Enter this tensor, whose shards are yet to be found."""
        contents.add_checked(name, self, PER_SHARD * self.layout.mesh.size)

    def put(self, rank: int, file: int, offset: int, strides: Shape | None = None) -> None:
        """Note where a rank's shard is."""
        if not self._places:
            self._places = array("q", [0, 0]) * self.layout.mesh.size
        at = 2 * self.layout.mesh.position_of(rank)
        self._places[at], self._places[at + 1] = file, offset
        if strides is not None:
            self._strided = self._strided or {}
            self._strided[rank] = strides

    def checksum_of(self, rank: int) -> int:
        """Return the checksum of a rank's shard. They are listed row-major, without replicas."""
        mesh, number = self.layout.mesh, 0
        for placement, size, coord in zip(self.layout.placements, mesh.shape, mesh.coords(rank)):
            if not placement.is_replicated():
                number = number * size + coord
        return int(self.checksums[17 * number : 17 * number + 16], 16)  # 16 digits and a space

    def place(self, rank: int) -> Place:
        """Return where a rank's shard is."""
        at = 2 * self.layout.mesh.position_of(rank)
        strides = self._strided.get(rank) if self._strided else None
        return self._places[at], self._places[at + 1], strides


def type_text(code: str, shape: Shape) -> str:
    """Return a type and a shape as in BF16[4, 8]."""
    return f"{code}{written_shape(code, shape)}"


def wrong_shard(name: str, tensor: LaidOut, rank: int, path: str, found: str) -> CheckpointError:
    """Return the error for a shard that does not fit its layout."""
    layout, code = tensor.layout, tensor.code
    return CheckpointError(
        f"{tensor_named(name)} in {path} is {found}, but {type_text(code, layout.shape)} as "
        f"{layout} on mesh {layout.mesh} gives rank {rank} "
        f"{type_text(code, layout.local_shape(rank))}, so its shards do not cover it exactly"
    )
