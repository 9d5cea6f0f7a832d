"""What a text says about a layout, and how that is joined with what the caller gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from placements.dtypes import as_dtype
from placements.errors import PlacementError, brief
from placements.layout import Layout
from placements.mesh import ProcessMesh, default_names
from placements.placement import Placement
from placements.reading import read_shape
from placements.regions import Shape
from placements.strided import as_order, check_one_meaning
from placements.text.notation import Suffixes

Lengths = tuple[int | None, ...]  # None is a length that the text leaves open
Placed = tuple[ProcessMesh, list[Placement]]


def _unnamed(mesh: ProcessMesh) -> bool:
    return mesh.dim_names == default_names(mesh.ndim)


class PrintedMesh(NamedTuple):
    """A mesh in a text. Most frameworks leave out the ranks, and then they are only a default."""

    mesh: ProcessMesh
    has_ranks: bool

    def settled(self, given: ProcessMesh | None) -> ProcessMesh:
        """Return the mesh, with any names and ranks that it lacks taken from `given`."""
        own = self.mesh
        if given is None:
            return own
        if (
            own.shape != given.shape
            or (self.has_ranks and own.rank_ids != given.rank_ids)
            or (own.dim_names != given.dim_names and not (_unnamed(own) or _unnamed(given)))
        ):
            raise _conflict("mesh", brief(str(own)), brief(str(given)))
        return given.regridded(own.shape, own.dim_names) if _unnamed(given) else given


@dataclass
class Description:
    """A layout as far as its text goes.

    `place` returns the placements and their mesh, which may refine the one that it was given.
    `implied` is a mesh that will do for a text that numbers devices and names no axes.
    `torch` says that torch printed the text, so that a strided shard stands for an order of axes.
    """

    place: Callable[[ProcessMesh, Shape], Placed]
    mesh: PrintedMesh | None = None
    implied: ProcessMesh | None = None
    shape: Lengths | None = None
    dtype: np.dtype[Any] | None = None
    xla: bool = False
    torch: bool = False
    suffixes: Suffixes = field(default_factory=Suffixes)

    def layout(self, mesh: ProcessMesh | None, shape: Lengths | None, dtype: Any) -> Layout:
        """Return the layout. What the text and an argument both give must agree."""
        mesh = self.mesh.settled(mesh) if self.mesh else mesh or self.implied
        lengths = joined_shape(self.shape, shape)
        if mesh is None or lengths is None or None in lengths:
            raise _lacking(mesh, lengths)
        whole = read_shape(lengths, 1)
        dtype = joined_dtype(self.dtype, None if dtype is None else as_dtype(dtype))
        mesh, placements = self.place(mesh, whole)
        suffixes = self.suffixes
        placements = suffixes.applied(placements, mesh)
        options: dict[str, Any] = {
            "dtype": "float32" if dtype is None else dtype,
            "sizes": suffixes.sizes,
        }
        split = "chunk" if suffixes.split is None else suffixes.split
        layout = Layout(mesh, placements, shape=whole, split=split, **options)
        if self.torch and suffixes.split is None and not suffixes.sizes:
            check_one_meaning(layout, counts_strided=True)
            return as_order(layout)
        # XLA's rule differs from the default only where several axes cut an uneven dim.
        if (
            self.xla
            and suffixes.split is None
            and any(len(dim.cuts) > 1 and not dim.is_even for dim in layout.dim_splits)
        ):
            return Layout(mesh, placements, shape=whole, split="padded", **options)
        return layout


def _lacking(mesh: ProcessMesh | None, shape: Lengths | None) -> PlacementError:
    wanted = {} if mesh else {"mesh": "x=2,y=4"}
    if shape is None or None in shape:
        lengths = (4096, 4096) if shape is None else [4096 if n is None else n for n in shape]
        wanted["shape"] = ",".join(map(str, lengths))
    return PlacementError(
        f"the text does not give the {' or the '.join(wanted)}; pass "
        f"{' '.join(f'--{key} {example}' for key, example in wanted.items())} or the like "
        f"({' and '.join(f'{key}=' for key in wanted)} in Python)"
    )


def _conflict(what: str, in_text: str, given: str) -> PlacementError:
    return PlacementError(
        f"the text has the {what} {in_text}, and {given} was given; make them agree, or give "
        f"the {what} once"
    )


def _shape_text(shape: Lengths) -> str:
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"


def joined_shape(in_text: Lengths | None, given: Lengths | None) -> Lengths | None:
    """Return all that two accounts of one shape say."""
    if in_text is None or given is None:
        return given if in_text is None else in_text
    pairs = list(zip(in_text, given))
    if len(in_text) != len(given) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        raise _conflict("shape", _shape_text(in_text), _shape_text(given))
    return tuple(b if a is None else a for a, b in pairs)


def joined_dtype(
    in_text: np.dtype[Any] | None, given: np.dtype[Any] | None
) -> np.dtype[Any] | None:
    """Return the dtype that either account gives."""
    if in_text is not None and given is not None and in_text != given:
        raise _conflict("dtype", in_text.name, given.name)
    return given if in_text is None else in_text
