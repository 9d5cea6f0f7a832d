"""A mesh: distinct rank ids, arranged along named axes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from placements.errors import PlacementError, brief, is_sequence, keyed, listed, whole
from placements.kept import kept
from placements.limits import MAX_AXES, MAX_RANK_ID, MAX_RANKS
from placements.text.writing import mesh_text

Ints = NDArray[np.int64]
Ranks = range | tuple[int, ...]


@dataclass(frozen=True, init=False, repr=False)
class ProcessMesh:
    """Ranks on a grid. Build one from nested lists of ids, or with `from_shape`.

    >>> ProcessMesh([[0, 1], [2, 3]], dim_names=["x", "y"]).groups("x")
    ((0, 2), (1, 3))
    """

    shape: tuple[int, ...]
    dim_names: tuple[str, ...]
    # In row-major order. Consecutive ids are always a range, so a huge mesh costs nothing.
    rank_ids: Ranks

    def __init__(self, mesh: ArrayLike, dim_names: Sequence[str] | None = None) -> None:
        ids = _id_array(mesh)
        shape = _checked_shape(ids.shape)
        self._set(shape, _checked_names(dim_names, len(shape)), _checked_ranks(ids))

    def _set(self, shape: tuple[int, ...], names: tuple[str, ...], ranks: Ranks) -> ProcessMesh:
        self.__dict__.update(shape=shape, dim_names=names, rank_ids=ranks)
        return self

    @classmethod
    def from_shape(
        cls,
        shape: Mapping[str, int] | Sequence[int],
        *,
        dim_names: Sequence[str] | None = None,
        ranks: Sequence[int] | None = None,
    ) -> ProcessMesh:
        """Build a mesh from axis sizes. `ranks` lists the ids row-major; the default is 0..n-1."""
        if isinstance(shape, Mapping):
            if dim_names is not None:
                raise PlacementError("give axis names in the dict or in dim_names, not in both")
            dim_names, shape = list(shape), list(shape.values())
        sizes = _checked_shape(listed(shape, "a mesh shape"))
        count = math.prod(sizes)
        ids: Ranks = range(count)
        if ranks is not None:
            given = ranks if isinstance(ranks, range) else listed(ranks, "ranks")
            if len(given) != count:
                raise PlacementError(
                    f"a mesh of shape {sizes} needs {count} ranks, and {len(given)} were given"
                )
            ids = _checked_ranks(_id_array(given))
        return cls._set(object.__new__(cls), sizes, _checked_names(dim_names, len(sizes)), ids)

    def regridded(self, shape: tuple[int, ...], names: tuple[str, ...]) -> ProcessMesh:
        """Return the same ranks in the same order on other axes, unchecked."""
        return ProcessMesh._set(object.__new__(ProcessMesh), shape, names, self.rank_ids)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.rank_ids)

    @property
    def process_ids(self) -> tuple[int, ...]:
        """The rank ids in row-major order."""
        return tuple(self.rank_ids)

    @property
    def mesh(self) -> Ints:
        """The rank ids as a new array of the mesh's shape."""
        ranks = self.rank_ids
        flat = np.arange(ranks.start, ranks.stop) if isinstance(ranks, range) else np.array(ranks)
        return flat.astype(np.int64, copy=False).reshape(self.shape)

    def axis_index(self, axis: int | str) -> int:
        """Return the index of an axis that is given by name or by index."""
        if isinstance(axis, str):
            if axis not in self.dim_names:
                raise PlacementError(
                    f"the mesh has no axis {brief(axis)}; its axes are {brief(self.dim_names)}"
                )
            return self.dim_names.index(axis)
        index = whole(axis, "a mesh axis")
        if not 0 <= index < self.ndim:
            raise PlacementError(
                f"mesh axis {brief(index)} is out of range: this mesh has axes 0 to {self.ndim - 1}"
            )
        return index

    def get_dim_size(self, axis: int | str) -> int:
        """Return the size of an axis."""
        return self.shape[self.axis_index(axis)]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.rank_ids)}

    def __contains__(self, rank: object) -> bool:
        if not isinstance(rank, int | np.integer):
            return False
        return int(rank) in (self.rank_ids if isinstance(self.rank_ids, range) else self._positions)

    def position_of(self, rank: int) -> int:
        """Return a rank's index in row-major order."""
        rank = whole(rank, "a rank")
        if rank not in self:
            raise PlacementError(f"rank {brief(rank)} is not in the mesh {brief(str(self))}")
        return (
            self.rank_ids.index(rank) if isinstance(self.rank_ids, range) else self._positions[rank]
        )

    def coords(self, rank: int) -> tuple[int, ...]:
        """Return a rank's coordinate on each axis."""
        rest = self.position_of(rank)
        found = []
        for size in reversed(self.shape):
            rest, coord = divmod(rest, size)
            found.append(coord)
        return tuple(reversed(found))

    def groups(self, *axes: int | str | Sequence[int | str]) -> tuple[tuple[int, ...], ...]:
        """Return the groups of ranks that differ only along `axes`, first axis major."""
        given: list[Any] = [a for item in axes for a in _as_list(item)]
        inner = [self.axis_index(axis) for axis in given]
        if len(set(inner)) != len(inner):
            raise PlacementError(f"an axis is given twice in {brief(given)}")
        outer = [axis for axis in range(self.ndim) if axis not in inner]
        members = math.prod(self.shape[axis] for axis in inner)
        rows = self.mesh.transpose(outer + inner).reshape(-1, members)
        return tuple(map(tuple, rows.tolist()))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> ProcessMesh:
        """Return a sub-mesh. An integer drops its axis and a slice keeps it."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > self.ndim:
            raise PlacementError(f"{len(parts)} indices for a mesh of {self.ndim} axes")
        for part, name, size in zip(parts, self.dim_names, self.shape):
            if not isinstance(part, slice) and not -size <= whole(part, "a mesh index") < size:
                raise PlacementError(
                    f"index {brief(part)} is out of range for axis {name!r} of size {size}"
                )
        staying = [
            name
            for axis, name in enumerate(self.dim_names)
            if axis >= len(parts) or isinstance(parts[axis], slice)
        ]
        try:
            ids = self.mesh[parts]
        except (TypeError, ValueError) as error:
            raise PlacementError(f"bad mesh index {brief(index)}: {error}") from None
        return ProcessMesh(np.atleast_1d(ids), staying or None)

    # Without this, Python would iterate by index until __getitem__ raised its PlacementError.
    __iter__ = None

    def get_mesh_with_dim(self, dim_name: int | str, index: int | None = None) -> ProcessMesh:
        """Move an axis to the front; with `index`, return the sub-mesh at that coordinate."""
        first = self.axis_index(dim_name)
        order = [first] + [axis for axis in range(self.ndim) if axis != first]
        moved = ProcessMesh(self.mesh.transpose(order), [self.dim_names[axis] for axis in order])
        return moved if index is None else moved[index]

    def split_axis(self, axis: int | str, parts: Mapping[str, int]) -> ProcessMesh:
        """Replace an axis by several, major first, whose sizes multiply to its own."""
        at = self.axis_index(axis)
        sizes = _checked_shape(list(keyed(parts, "the parts of an axis").values()))
        if math.prod(sizes) != self.shape[at]:
            raise PlacementError(
                f"the parts {brief(parts)} multiply to {math.prod(sizes)}, "
                f"and axis {self.dim_names[at]!r} has size {self.shape[at]}"
            )
        shape = _checked_shape(self.shape[:at] + sizes + self.shape[at + 1 :])
        names = self.dim_names[:at] + tuple(parts) + self.dim_names[at + 1 :]
        return self.regridded(shape, _checked_names(names, len(shape)))

    @kept
    def _hash(self) -> int:
        return hash((self.shape, self.rank_ids))

    def __hash__(self) -> int:
        return self._hash

    # A hash is true only in the process that computed it, so no cached value crosses a pickle.
    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "dim_names": self.dim_names, "_ranks": self.rank_ids}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(state["shape"], state["dim_names"], state["_ranks"])

    def __str__(self) -> str:
        return mesh_text(self.dim_names, self.shape, self.rank_ids)

    def __repr__(self) -> str:
        ranks = "" if self.rank_ids == range(self.size) else f", ranks={self.rank_ids}"
        return f"ProcessMesh.from_shape({dict(zip(self.dim_names, self.shape))}{ranks})"


def default_names(count: int) -> tuple[str, ...]:
    """Return the names of axes that were given none: d0, d1 and so on."""
    return tuple(f"d{axis}" for axis in range(count))


def _as_list(item: Any) -> list[Any]:
    return list(item) if is_sequence(item) else [item]


def _id_array(ids: Any) -> NDArray[Any]:
    try:
        array = np.asarray(ids)
    except ValueError:
        raise PlacementError(f"the rows of a mesh must be equally long: {brief(ids)}") from None
    if array.ndim == 0 or (array.size and array.dtype.kind not in "iu"):
        raise PlacementError(
            f"a mesh is a nested list of integer rank ids from 0 to {MAX_RANK_ID}, not "
            f"{brief(ids)}; to give axis sizes, use ProcessMesh.from_shape([2, 4])"
        )
    return array


def _checked_shape(shape: Sequence[Any]) -> tuple[int, ...]:
    if not 1 <= len(shape) <= MAX_AXES:
        raise PlacementError(f"a mesh has 1 to {MAX_AXES} axes, not {len(shape)}")
    sizes = tuple(whole(size, "the size of a mesh axis", 1) for size in shape)
    if math.prod(sizes) > MAX_RANKS:
        raise PlacementError(f"a mesh of shape {brief(sizes)} is past the limit, {MAX_RANKS} ranks")
    return sizes


def _checked_names(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return default_names(count)
    given = listed(names, "dim_names")
    if len(given) != count:
        raise PlacementError(f"the mesh has {count} axes, and {brief(given)} names {len(given)}")
    for name in given:
        if not isinstance(name, str) or not name:
            raise PlacementError(f"an axis name must be a non-empty string, not {brief(name)}")
        if given.count(name) > 1:
            raise PlacementError(f"axis name {brief(name)} is used twice; names must differ")
    return tuple(map(str, given))


def _checked_ranks(ids: NDArray[Any]) -> Ranks:
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high > MAX_RANK_ID:
        raise PlacementError(
            f"rank ids run from 0 to {MAX_RANK_ID}, not {low if low < 0 else high}"
        )
    flat = ids.astype(np.int64).ravel()
    if (np.diff(flat) == 1).all():
        return range(low, high + 1)
    ranks = tuple(flat.tolist())
    if len(set(ranks)) != len(ranks):
        repeated = Counter(ranks).most_common(1)[0][0]
        raise PlacementError(f"rank {repeated} is repeated; the ranks of a mesh must be distinct")
    return ranks
