"""Work out which bytes of which files some parts of tensors are in, before they are read.

A store is then asked for them early, and in few requests. These are only hints: a range that is
too wide or is left out costs time, and changes no result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from placements.regions import Region, box_region, hull
from planner.checkpoint.chunks.pieces import split_array
from planner.checkpoint.chunks.reading import TensorReader
from planner.checkpoint.chunks.slabs import slabs_of_box
from planner.checkpoint.chunks.source import Source
from planner.model.pieces import Piece, StoredArray, whole_piece

Part = StoredArray | Piece | tuple[str, Region]  # the last is a tensor's name and a region of it
_SLAB_BYTES = 2**23


def foresee(source: Source, parts: Iterable[Part], rank: int | None = None) -> None:
    """Say what will be read, in order. `rank` is as for a PieceReader. A local input ignores it."""
    if source.inputs.is_remote:
        source.inputs.foresee(byte_ranges(source, parts, rank))


def whole_tensors(source: Source) -> Iterator[Piece]:
    """Yield each tensor as one piece."""
    for name, tensor in source.tensors.items():
        yield whole_piece(name, tensor.layout.shape)


def byte_ranges(
    source: Source, parts: Iterable[Part], rank: int | None = None
) -> Iterator[tuple[int, int, int]]:
    """Yield a file's number, a start and a stop for each stretch that holds some of the parts."""
    readers: dict[str, TensorReader] = {}
    for part in parts:
        for name, region in _regions(source, part):
            if name not in readers:
                if len(readers) > 8:
                    readers.clear()
                readers[name] = source.reader(name, rank)
            if all(runs and runs[0][0] < runs[-1][1] for runs in region):
                yield from readers[name].byte_ranges(region)


def _regions(source: Source, part: Part) -> Iterator[tuple[str, Region]]:
    """Cut a part into slabs. Its shards are read by turns, and so must be fetched by turns."""
    if isinstance(part, StoredArray):
        for _, slab in split_array(part, _SLAB_BYTES // part.dtype.itemsize):
            yield from ((piece.tensor, piece.region) for piece in slab.pieces)
        return
    name, region = (part.tensor, part.region) if isinstance(part, Piece) else part
    if all(len(runs) == 1 for runs in region):
        most = _SLAB_BYTES // source.stored_dtype(name).itemsize
        yield from ((name, box_region(slab)) for slab in slabs_of_box(hull(region), most))
    else:
        yield name, region
