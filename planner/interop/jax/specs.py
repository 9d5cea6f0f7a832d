"""Read the mesh and the specs that pin a function's arguments and results."""

from __future__ import annotations

from typing import Any

from placements import PlacementError
from placements.errors import brief
from planner.errors import PlanError, within
from planner.extras import load
from planner.interop.jax import jaxprs


def mesh_of(mesh: Any, *specs: Any, may_be_abstract: bool = False) -> Any:
    """Return the mesh that was given, or else that of a NamedSharding or of `jax.set_mesh`."""
    jax, known = load("jax"), load("jax.sharding")
    if mesh is None:
        named = [it for it in jax.tree.leaves(specs) if isinstance(it, known.NamedSharding)]
        mesh = named[0].mesh if named else known.get_mesh()
        if mesh.empty:
            raise PlanError("there is no mesh: give `mesh`, or NamedShardings as the specs")
    if not isinstance(mesh, (known.Mesh, known.AbstractMesh) if may_be_abstract else known.Mesh):
        raise PlacementError(f"mesh must be a jax.sharding.Mesh, not {brief(mesh)}")
    return mesh


def shapes_of(args: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the bare shape and dtype of each leaf of the arguments, and their tree."""
    jax = load("jax")
    leaves, tree = jax.tree.flatten(args)
    try:
        avals = [jax.typeof(leaf) for leaf in leaves]
    except TypeError as error:
        raise PlanError(
            f"arguments must be arrays or their shapes ({str(error).splitlines()[0]}); "
            "name any others in static_argnums, or bind them with functools.partial"
        ) from None
    if others := [aval for aval in avals if not isinstance(aval, jax.core.ShapedArray)]:
        raise PlanError(
            f"arguments must be plain arrays, not {others[0]}; use jax.jit for this step"
        )
    return tuple(map(jaxprs.bare, avals)), tree


def shaped_like(specs: Any, tree: Any) -> Any:
    """Return the specs as a tuple or a list, whichever the arrays are."""
    are_sequences = type(specs) in (list, tuple) and type(tree) in (list, tuple)
    return type(tree)(specs) if are_sequences else specs


def sharding_of(spec: Any, mesh: Any) -> Any:
    """Return a PartitionSpec, a NamedSharding or None as a NamedSharding."""
    known = load("jax.sharding")
    if isinstance(spec, known.NamedSharding):
        if spec.mesh != mesh:
            raise PlanError(f"it is on {spec.mesh}, which is not the step's mesh or its devices")
        sharding = spec
    else:
        try:
            sharding = known.NamedSharding(mesh, known.PartitionSpec() if spec is None else spec)
        except Exception as error:  # JAX has a private class for an axis that is used twice
            raise PlanError(str(error)) from None
    if sharding.spec.unreduced or sharding.spec.reduced:
        raise PlanError(f"{sharding.spec} is unreduced or reduced; give a plain PartitionSpec")
    if any(entry is known.PartitionSpec.UNCONSTRAINED for entry in sharding.spec):
        raise PlanError(f"{sharding.spec} does not pin every dim; give axes or None for each")
    return sharding


def shardings_of(specs: Any, mesh: Any) -> Any:
    """Return a tree of specs as `jax.jit` takes it."""
    tree_map = load("jax").tree.map
    return tree_map(lambda spec: sharding_of(spec, mesh), specs, is_leaf=lambda spec: spec is None)


def without_mesh(specs: Any, mesh: Any) -> Any:
    """Return a tree of specs with a PartitionSpec for each NamedSharding."""
    named = load("jax.sharding").NamedSharding
    return load("jax").tree.map(
        lambda own: own.spec if isinstance(own, named) and own.mesh == mesh else own, specs
    )


def sharding_of_each(specs: Any, tree: Any, mesh: Any, what: str) -> dict[str, Any]:
    """Return each leaf's sharding by the leaf's name. One spec may stand for a whole subtree."""
    jax, known = load("jax"), load("jax.sharding")
    found = {}

    def spread(path: Any, spec: Any, subtree: Any) -> None:
        for rest, _ in jax.tree.leaves_with_path(subtree):
            found[what + jax.tree_util.keystr(path + rest)] = spec

    specs = shaped_like(specs, tree)
    side = "arguments" if what == "in_specs" else "results"
    mismatch = f"{what} does not match the function's {side}"
    if type(specs) is type(tree) and type(tree) in (list, tuple) and len(specs) != len(tree):
        static = " that are not static" if what == "in_specs" else ""
        raise PlanError(f"{mismatch}: it has {len(specs)} spec(s) for {len(tree)}{static}")
    try:
        jax.tree.map_with_path(spread, specs, tree, is_leaf=lambda it: it is None)
    except (ValueError, TypeError) as error:
        raise PlanError(f"{mismatch}: {error}") from None
    for name, spec in found.items():
        if not isinstance(spec, known.PartitionSpec | known.NamedSharding | None):
            raise PlanError(f"{name} must be a PartitionSpec or a NamedSharding, not {brief(spec)}")
        with within(name):
            found[name] = sharding_of(spec, mesh)
    return found


def as_type(sharding: Any) -> Any:
    """Return what an array's type shows of a sharding: its Explicit axes."""
    known, mesh = load("jax.sharding"), sharding.mesh
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in sharding.spec]
    explicit = [tuple(name for name in own if name in mesh.explicit_axes) for own in entries]
    return known.NamedSharding(mesh, known.PartitionSpec(*explicit))


def typed(array: Any, sharding: Any) -> Any:
    """Put the Explicit axes of a sharding into an array's type."""
    is_needed = sharding.mesh.explicit_axes
    return load("jax.sharding").reshard(array, as_type(sharding)) if is_needed else array
