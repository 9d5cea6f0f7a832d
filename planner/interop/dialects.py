"""How Paddle, PyTorch and JAX would each describe a layout, or why they cannot.

Each function returns an equivalent Layout that uses only what its framework has, so that its
`placements` (for JAX, its `sharding_specs`) translate one for one. No framework is imported.
With `mesh`, the result is on that mesh: a refinement, the mesh that was refined, or any other
arrangement of the same ranks.

A description is guessed from who holds what, and is returned only if it is `equivalent`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from placements import Layout, PlacementError, ProcessMesh
from placements.errors import brief
from placements.holdings import Holdings, index_along, op_runs, positions_in
from placements.mesh import Ints
from placements.reading import Partials, check_mesh
from placements.reductions import UNREDUCED_OPS
from placements.split import Cut, DimSplit

TORCH_OPS = {  # the argument of torch's Partial
    "sum": "sum",
    "avg": "avg",
    "max": "max",
    "min": "min",
    "prod": "product",
    "any": "bor",
    "all": "band",
}
PADDLE_OPS = {op: f"kRed{op.capitalize()}" for op in TORCH_OPS}  # members of Paddle's ReduceType

_Cuts = tuple[Cut, ...]


class _Dialect(NamedTuple):
    name: str
    rule: str
    strided: bool
    allows: Callable[[_Cuts], bool]
    limits: str  # what `allows` asks for, in words

    def refusal(self, layout: Layout, reason: str) -> PlacementError:
        return PlacementError(f"{self.name} cannot express {brief(str(layout))}: {reason}")


def _in_mesh_order(cuts: _Cuts) -> bool:
    return list(cuts) == sorted(cuts)


def _unstrided(cuts: _Cuts) -> bool:
    return all(cut.factor == 1 for cut in cuts)


def _one_factor(cuts: _Cuts) -> bool:
    return sum(cut.factor > 1 for cut in cuts) <= 1


_PADDLE = _Dialect("Paddle", "chunk", False, _one_factor, "it allows only one split factor")
_PADDLE_CONSTRUCTORS = _PADDLE._replace(
    allows=lambda cuts: _one_factor(cuts) and (_in_mesh_order(cuts) or _unstrided(cuts[1:])),
    limits="it allows only one split factor, and Shard() takes it only without a shard order",
)
_TORCH = _Dialect("PyTorch", "chunk", True, _in_mesh_order, "it cuts in mesh order")
_TORCH_ORDERED = _TORCH._replace(strided=False, allows=_unstrided)
_JAX = _Dialect(
    "JAX",
    "padded",
    False,
    _unstrided,
    "a PartitionSpec has no split factors or blocks; reshape the dim and shard its second part",
)


def for_paddle(layout: Layout, mesh: ProcessMesh | None = None, *, setter: bool = False) -> Layout:
    """Restate a layout with the chunk rule and at most one split factor, on a plain Shard.

    Paddle's Shard() takes a factor or an order, not both, so that Shard's order is None or 0.
    A caller that will use `Shard.set_split_factor` lifts this limit with `setter=True`.
    """
    found = _restated(layout, mesh, _PADDLE if setter else _PADDLE_CONSTRUCTORS)
    if len(found.split_factors) > 1:
        raise _PADDLE.refusal(layout, "it allows a split factor on only one mesh axis")
    return found


def for_torch(layout: Layout, mesh: ProcessMesh | None = None, *, ordered: bool = False) -> Layout:
    """Restate a layout with the chunk rule and no shard order, which becomes StridedShards.

    With `ordered`, it keeps shard orders and has no StridedShard, as FSDP2 holds its parameters.
    """
    found = _restated(layout, mesh, _TORCH_ORDERED if ordered else _TORCH)
    ops = set(found.partial_status.values())
    if len(ops) > 1 and ops != {"sum", "avg"}:
        raise _TORCH.refusal(
            layout, f"it mixes no Partial ops but sum and avg, so not {' and '.join(sorted(ops))}"
        )
    return found


def for_jax(
    layout: Layout, mesh: ProcessMesh | None = None, *, padded: bool = False, kinds: bool = False
) -> Layout:
    """Restate a layout with no split factor. Its Partial axes are JAX's `unreduced`.

    They are all sums, or with `kinds`, for a JAX that has UnreducedKind, all max or all min.
    An array's dims must divide evenly. Inside `jit` XLA pads them, which `padded=True` allows.
    """
    found = _restated(layout, mesh, _JAX)
    ops = sorted(set(found.partial_status.values()))
    if len(ops) > 1:
        raise _JAX.refusal(layout, f"its unreduced axes share one op, so not {' and '.join(ops)}")
    if ops and ops[0] not in (UNREDUCED_OPS if kinds else ("sum",)):
        held = "a sum, a max or a min" if kinds else "a sum"
        why = f"its unreduced axes hold addends of {held}, not of {ops[0]}"
        if ops[0] in UNREDUCED_OPS:
            why += "; with JAX 0.12 or later, planner.interop.jax.to_sharding takes it"
        raise _JAX.refusal(layout, why)
    uneven = [(index, dim) for index, dim in enumerate(found.dim_splits) if not dim.is_even]
    if uneven and not padded:
        index, dim = uneven[0]
        raise _JAX.refusal(
            layout,
            f"it needs equal shards, and dim {index} has length {dim.length}, "
            f"which {dim.blocks} does not divide",
        )
    if not uneven:
        dims = tuple(dim._replace(rule="chunk") for dim in found.dim_splits)
        return Layout.from_splits(found.mesh, found.dtype, dims, found.partial_axes)
    return found


def _restated(layout: Layout, mesh: ProcessMesh | None, dialect: _Dialect) -> Layout:
    if not isinstance(layout, Layout):
        raise PlacementError(f"expected a Layout, not {brief(layout)}; parse_layout reads text")
    mesh = layout.mesh if mesh is None else mesh
    check_mesh(mesh)
    same_grid = (mesh.shape, mesh.rank_ids) == (layout.mesh.shape, layout.mesh.rank_ids)
    view = _View(layout, mesh, dialect)
    axes, partials = (layout.multi_dims_mapping, layout.partial_axes) if same_grid else view.roles()
    dims = []
    for index, dim in enumerate(layout.dim_splits):
        guesses = [dim.cuts] if same_grid else []
        guesses += view.guesses(index, axes[index])
        dims.append(_first_fit(layout, index, mesh, guesses, dialect))
    found = Layout.from_splits(mesh, layout.dtype, tuple(dims), partials)
    if not same_grid and not found.equivalent(layout):
        raise view.misfit("its Partial axes are not whole axes of that mesh, in the same order")
    return found


def _first_fit(
    layout: Layout, index: int, mesh: ProcessMesh, guesses: list[_Cuts], dialect: _Dialect
) -> DimSplit:
    """Return the first guess that the framework allows and that cuts dim `index` rightly."""

    def fits(guess: DimSplit, dim: DimSplit) -> bool:
        ours = Layout.from_splits(layout.mesh, layout.dtype, (dim,), ())
        return ours.equivalent(Layout.from_splits(mesh, layout.dtype, (guess,), ()))

    dim = layout.dim_splits[index]
    spelt = [
        tuple(cut._replace(strided=dialect.strided and cut.factor > 1) for cut in cuts)
        for cuts in guesses
    ]
    allowed = [DimSplit(dim.length, cuts, dialect.rule) for cuts in spelt if dialect.allows(cuts)]
    for guess in allowed:
        if fits(guess, dim):
            return guess
    even = DimSplit(dim.cells, dim.cuts)
    if any(fits(guess._replace(length=dim.cells), even) for guess in allowed):
        reason = f"its {dialect.rule!r} rule cuts dim {index}, of length {dim.length}, elsewhere"
        reason += ", and it takes no explicit sizes" if dim.sizes is not None else ""
        reason += f"; equal blocks of a length that {dim.cells} divides would do"
    elif mesh != layout.mesh and not any(fits(DimSplit(dim.cells, c), even) for c in spelt):
        raise _View(layout, mesh, dialect).misfit(f"whole axes do not cut dim {index} that way")
    else:
        reason = f"nothing cuts dim {index} that way, as {dialect.limits}"
    raise dialect.refusal(layout, reason)


class _View:
    """What a layout's ranks hold, seen along the axes of a mesh of the same ranks."""

    def __init__(self, layout: Layout, mesh: ProcessMesh, dialect: _Dialect) -> None:
        self._layout, self._mesh, self._dialect = layout, mesh, dialect
        self._there = positions_in(layout.mesh, mesh.mesh.ravel())
        if mesh.size != layout.mesh.size or (self._there < 0).any():
            raise dialect.refusal(
                layout,
                f"it is on the mesh {brief(str(layout.mesh))}, "
                f"and {brief(str(mesh))} has other ranks",
            )
        self._blocks = [blocks[self._there] for blocks in Holdings(layout).dim_blocks]

    def misfit(self, reason: str) -> PlacementError:
        # Its own mesh is advised only if that would do. Otherwise this raises the deeper reason.
        _restated(self._layout, None, self._dialect)
        return self._dialect.refusal(
            self._layout,
            f"on the mesh {brief(str(self._mesh))}, {reason}; "
            f"use a mesh like the layout's own, {brief(str(self._layout.mesh))}",
        )

    def _varying(self, values: Ints) -> tuple[int, ...]:
        grid = values.reshape(self._mesh.shape)
        return tuple(axis for axis in range(grid.ndim) if np.diff(grid, axis=axis).any())

    def roles(self) -> tuple[tuple[tuple[int, ...], ...], Partials]:
        """Return the axes that cut each dim, and the Partial axes."""
        cutting = tuple(self._varying(blocks) for blocks in self._blocks)
        partials = sorted(
            (axis, op)
            for op, axes in op_runs(self._layout)
            for axis in self._varying(index_along(self._layout.mesh, axes)[self._there])
        )
        used = [axis for axes in cutting for axis in axes] + [axis for axis, _ in partials]
        for axis in used:
            if used.count(axis) > 1:
                name = brief(self._mesh.dim_names[axis])
                raise self.misfit(f"the parts of axis {name} would have different placements")
        return cutting, tuple(partials)

    def guesses(self, index: int, axes: tuple[int, ...]) -> Iterator[_Cuts]:
        """Yield cuts by `axes` that may give a dim's blocks: coarsest first, then in mesh order."""
        dim, mesh = self._layout.dim_splits[index], self._mesh
        holder = np.zeros(dim.blocks, np.int64)
        holder[self._blocks[index]] = np.arange(mesh.size)
        # Cells stand in for elements, so that empty blocks have a say too.
        owners = holder[DimSplit(dim.cells, dim.cuts).segments().owner]
        coords = {axis: index_along(mesh, [axis])[owners] for axis in axes}
        for order in (sorted(axes, key=lambda axis: _runs(coords[axis])), sorted(axes)):
            left = np.ones(len(owners), bool)
            cuts = []
            for axis in order:
                size = mesh.shape[axis]
                cuts.append(Cut(axis, size, max(1, _runs(coords[axis][left]) // size)))
                left &= coords[axis] == 0
            yield tuple(cuts)


def _runs(values: Ints) -> int:
    return 1 + int(np.count_nonzero(np.diff(values)))
