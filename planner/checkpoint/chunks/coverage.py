"""Checks that every format shares: chunks lie within their files, and cover each tensor once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.laid_out import LaidOut
from planner.checkpoint.chunks.strided import MAX_REPEATED_BYTES, extent
from planner.checkpoint.chunks.table import FIELDS, FILE, LENGTH, OFFSET, STRIDES, Chunk
from planner.checkpoint.errors import CheckpointError, tensor_named, truncated
from planner.checkpoint.formats.tensorfile import data_size

_MOST_CUT_DIMS = 8


def faults(contents: Contents) -> list[str]:
    """Return a sentence for each missing file, and for each tensor that cannot be read whole."""
    found = list(contents.missing)
    sizes = np.array(contents.inputs.sizes(), np.int64)
    last_cut: tuple[Shape, bytes] | None = None  # neighbours are often cut alike
    cover_fault = ""
    for name, chunks in contents.tensors.items():
        if isinstance(chunks, LaidOut):
            continue  # a layout covers its tensor, and each shard is compared with it
        try:
            if len(chunks) == 1 and (chunk := next(iter(chunks))).shape == chunks.shape:
                check_in_file(contents, name, chunk)
                if not any(chunk.start):
                    continue
            table = chunks.table()
            boxes = table[:, FIELDS:]
            if (cut := (chunks.shape, boxes.tobytes())) != last_cut:
                last_cut, cover_fault = cut, _cover_fault(chunks.shape, boxes)
            if cover_fault:
                raise CheckpointError(f"{tensor_named(name)} {cover_fault}")
            # All rows are screened at once. Only a tensor with a doubtful one is gone through.
            lengths = boxes[:, len(chunks.shape) :].prod(axis=1) * data_size(chunks.code, ())
            lengths = np.where(table[:, LENGTH], table[:, LENGTH], lengths)
            outside = (table[:, OFFSET] > sizes[table[:, FILE]] - lengths) | (lengths < 0)
            if (outside | (table[:, OFFSET] < 0) | (table[:, STRIDES] > 0)).any():
                for chunk in chunks:
                    check_in_file(contents, name, chunk)
        except CheckpointError as error:
            found.append(str(error))
    found += [
        f"{tensor_named(name)} is tied to {tensor_named(target)}, which is not there"
        for name, target in contents.aliases.items()
        if target not in contents.tensors
    ]
    return found


def check_complete(contents: Contents) -> None:
    """Refuse a checkpoint with the first of its faults."""
    if found := faults(contents):
        # A missing file is named together with the first tensor that it leaves incomplete.
        of_tensors = found[len(contents.missing) :]
        if contents.missing and of_tensors:
            raise CheckpointError(f"{found[0]}; {of_tensors[0]}")
        raise CheckpointError(found[0])


def check_in_file(contents: Contents, name: str, chunk: Chunk) -> None:
    """Refuse a chunk that does not lie within its file."""
    if not contents.need_data:
        return
    code, path = contents.tensors[name].code, contents.inputs.paths[chunk.file]
    size, count = contents.inputs.size(chunk.file), data_size(code, chunk.shape)
    length = chunk.length or count
    if chunk.strides is not None and not chunk.length:
        length = data_size(code, (extent(chunk.shape, chunk.strides),))
    if min(chunk.offset, length, *chunk.strides or ()) < 0:
        raise CheckpointError(f"{tensor_named(name)} in {path} has a negative offset or stride")
    if chunk.offset + length > size:
        raise truncated(path, size, name, chunk.offset + length)
    if count > max(length, MAX_REPEATED_BYTES):
        raise CheckpointError(
            f"{tensor_named(name)} in {path} makes {count} bytes out of {length}, by repeating "
            f"them; the limit is {MAX_REPEATED_BYTES}"
        )


def _cover_fault(shape: Shape, boxes: NDArray[Any]) -> str:
    """Say how boxes, each a row of its start and its shape, fail to tile a tensor, or return "".

    Mark each corner of each box +1 or -1, alternating along every dim. The number of boxes that
    hold an element is then the sum of the marks at or before it. So the boxes tile the tensor just
    when their marks cancel down to the tensor's own, and the first mark left over is at the first
    element that is held too seldom or too often. Rows 0:2 and 3:4 of four give +0 -2 +3 -4, and
    the tensor has +0 -4: the first left over is -2, so row 2 is in a gap.
    """
    if not len(boxes):
        return "has a gap: no file holds any of it" if math.prod(shape) else ""
    if not shape:
        return ""
    boxes = boxes[np.lexsort(boxes.T)]
    boxes = boxes[np.append(True, (boxes[1:] != boxes[:-1]).any(axis=1))]  # copies count once
    starts, lengths = np.hsplit(boxes, 2)
    whole = np.array(shape)
    if (bad := ((starts < 0) | (lengths < 0) | (starts > whole - lengths)).any(axis=1)).any():
        start, length = starts[bad][0].tolist(), lengths[bad][0].tolist()
        return f"is {list(shape)}, and has a part of shape {length} at {start}, which is outside it"
    cut = np.flatnonzero((lengths != whole).any(axis=0)).tolist()
    if len(cut) > _MOST_CUT_DIMS:
        return f"is cut on {len(cut)} dims, past the limit of {_MOST_CUT_DIMS}"
    # A corner is one number, with a digit for each dim that is cut. The last row is the tensor.
    kind = np.int64 if math.prod([shape[dim] + 1 for dim in cut]) < 2**63 else object
    starts, lengths = np.vstack([starts, 0 * whole]), np.vstack([lengths, whole])
    corners = np.zeros((1, len(starts)), kind)
    marks = np.append(np.ones(len(boxes), np.int64), -1)[None]
    for dim in cut:
        corners = corners * (shape[dim] + 1) + starts[:, dim]
        corners, marks = np.vstack([corners, corners + lengths[:, dim]]), np.vstack([marks, -marks])
    places, numbers = np.unique(corners.ravel(), return_inverse=True)
    totals = np.bincount(numbers, marks.ravel())
    if not totals.any():
        return ""
    first = np.flatnonzero(totals)[0]
    index, place = [0] * len(shape), int(places[first])
    for dim in reversed(cut):
        place, index[dim] = divmod(place, shape[dim] + 1)
    if totals[first] < 0:
        return f"has a gap: it is {list(shape)}, and no file holds its element {index}"
    return f"has parts that overlap without being copies of each other, at its element {index}"
