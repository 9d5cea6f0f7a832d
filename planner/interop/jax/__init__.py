"""JAX: convert its meshes and shardings, plan a whole step, and audit what XLA does with one."""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.interop.jax.auditing import audit as audit
    from planner.interop.jax.objects import from_mesh as from_mesh
    from planner.interop.jax.objects import from_sharding as from_sharding
    from planner.interop.jax.objects import layout_of as layout_of
    from planner.interop.jax.objects import to_mesh as to_mesh
    from planner.interop.jax.objects import to_sharding as to_sharding
    from planner.interop.jax.sharded_step import autoshard as autoshard

_HOMES = {
    "audit": "auditing",
    "autoshard": "sharded_step",
    "from_mesh": "objects",
    "from_sharding": "objects",
    "layout_of": "objects",
    "to_mesh": "objects",
    "to_sharding": "objects",
}

lazy.export(__name__, _HOMES)
