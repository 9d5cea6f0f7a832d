"""Convert between layouts and JAX's Mesh and NamedSharding. A rank is a device's id."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from placements import Layout, PlacementError, ProcessMesh
from placements.errors import brief
from placements.reading import check_mesh, read_shape
from planner.extras import load
from planner.interop.dialects import for_jax

_INSIDE_JIT = "give from_sharding the NamedSharding that you constrain the value to"


def from_mesh(mesh: Any) -> ProcessMesh:
    """Return a Mesh's device ids and names. An AbstractMesh has no devices, and gets 0, 1, ..."""
    known = load("jax.sharding")
    if not isinstance(mesh, known.Mesh | known.AbstractMesh):
        raise PlacementError(f"expected a JAX Mesh or AbstractMesh, not {brief(mesh)}")
    ranks = [device.id for device in mesh.devices.flat] if isinstance(mesh, known.Mesh) else None
    names = [str(name) for name in mesh.axis_names]
    return ProcessMesh.from_shape(mesh.axis_sizes, dim_names=names, ranks=ranks)


def to_mesh(
    mesh: ProcessMesh, *, devices: Sequence[Any] | None = None, explicit: Collection[str] = ()
) -> Any:
    """Make a Mesh from `devices`, by default JAX's own. Axes are Auto unless in `explicit`."""
    check_mesh(mesh)
    known = load("jax.sharding")
    by_id = {d.id: d for d in (load("jax").devices() if devices is None else devices)}
    for rank in mesh.rank_ids:
        if rank not in by_id:
            raise PlacementError(
                f"the mesh has rank {rank}, and JAX's device ids are {brief(sorted(by_id))}; "
                "on CPU, JAX_NUM_CPU_DEVICES sets their number"
            )
    chosen = {mesh.axis_index(name) for name in explicit}
    kinds = [known.AxisType["Explicit" if a in chosen else "Auto"] for a in range(mesh.ndim)]
    grid = mesh.mesh.astype(object)
    grid.flat[:] = [by_id[rank] for rank in mesh.rank_ids]
    return known.Mesh(grid, mesh.dim_names, axis_types=tuple(kinds))


def from_sharding(sharding: Any, *, shape: Sequence[int], dtype: Any = "float32") -> Layout:
    """Return the layout of a NamedSharding. Uneven dims are padded, as XLA does inside `jit`."""
    known = load("jax.sharding")
    if not isinstance(sharding, known.NamedSharding):
        raise PlacementError(
            f"expected a NamedSharding, not {brief(sharding)}; only that names a mesh and its axes"
        )
    mesh, spec, lengths = from_mesh(sharding.mesh), sharding.spec, read_shape(shape, 1)
    if known.AxisType.Manual in sharding.mesh.axis_types:
        raise PlacementError(
            "the sharding has Manual axes, as inside shard_map, where an array is one shard; "
            "pass the sharding and the shape from outside it"
        )
    kind = getattr(spec, "unreduced_kind", None) or "sum"  # JAX 0.10 has only sums
    entries = list(spec.partitions)
    if any(entry is known.PartitionSpec.UNCONSTRAINED for entry in entries):
        raise PlacementError(
            f"{brief(spec)} leaves a dim UNCONSTRAINED, so it does not say who holds what; "
            "pass the sharding of the compiled result"
        )
    if len(entries) > len(lengths):
        raise PlacementError(
            f"{brief(spec)} has {len(entries)} entries, and shape {lengths} has {len(lengths)} dims"
        )
    axes = [() if e is None else e if isinstance(e, tuple) else (e,) for e in entries]
    padded = Layout.from_dims_mapping(
        mesh,
        [[str(name) for name in names] for names in axes] + [[]] * (len(lengths) - len(axes)),
        shape=lengths,
        dtype=dtype,
        partial={str(name): kind for name in spec.unreduced},
        split="padded",
    )
    return for_jax(padded, padded=True, kinds=True)  # the default rule, where all dims are even


def layout_of(array: Any) -> Layout:
    """Return the layout of a jax.Array or ShapeDtypeStruct that has a NamedSharding."""
    if getattr(array, "sharding", None) is None:
        raise PlacementError(
            f"expected a JAX array that has a sharding, not a {type(array).__name__}; "
            f"inside jit, {_INSIDE_JIT}"
        )
    layout = from_sharding(array.sharding, shape=array.shape, dtype=array.dtype)
    # The type of a traced value shows only its Explicit axes, and the rest would seem replicated.
    if isinstance(array, load("jax.core").ShapedArray | load("jax.core").Tracer):
        mesh, auto = array.sharding.mesh, load("jax.sharding").AxisType.Auto
        if any(kind == auto and size > 1 for kind, size in zip(mesh.axis_types, mesh.axis_sizes)):
            raise PlacementError(f"a type does not say what Auto axes cut; {_INSIDE_JIT}")
    return layout


def to_sharding(layout: Layout, mesh: Any = None, *, padded: bool = False) -> Any:
    """Return a layout's NamedSharding, on a new Mesh or on the JAX `mesh`, of the same devices.

    `padded=True` allows uneven dims, which JAX takes only in `with_sharding_constraint` in `jit`.
    """
    known = load("jax.sharding")
    ours = None if mesh is None else from_mesh(mesh)
    theirs = for_jax(layout, ours, padded=padded, kinds=hasattr(known, "UnreducedKind"))
    if mesh is None:
        mesh = to_mesh(theirs.mesh, explicit=theirs.mesh.dim_names if theirs.partial_axes else ())
    names = mesh.axis_names
    for axis in theirs.partial_status:
        if mesh.axis_types[axis] != known.AxisType.Explicit:
            raise PlacementError(
                f"JAX cannot express {brief(str(layout))} on this mesh: only an Explicit axis may "
                f"be unreduced, and {brief(names[axis])} is {mesh.axis_types[axis].name}"
            )
    entries = [tuple(names[axis] for axis in axes) or None for axes in theirs.multi_dims_mapping]
    options: dict[str, Any] = {"unreduced": {names[axis] for axis in theirs.partial_status}}
    for op in set(theirs.partial_status.values()) - {"sum"}:
        options["unreduced_kind"] = known.UnreducedKind[op]
    return known.NamedSharding(mesh, known.PartitionSpec(*entries, **options))
