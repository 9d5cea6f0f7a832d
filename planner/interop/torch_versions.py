"""The private parts of torch that the adapter reads, where they differ from one version to another.

Each function asks torch what it has, and none compares version numbers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from planner.extras import load

_ORDER_FLAG = "use_strided_shard_as_shard_order"


class Reading(NamedTuple):
    """What a DTensorSpec says beside its placements. The defaults are those of a new spec."""

    strided_is_order: bool = True  # a _StridedShard stands for an order of axes, if it can
    shard_order: Any = None  # for each dim, the axes in the order in which they cut it


def reading_of(spec: Any) -> Reading:
    """Return how to read a spec's placements. A field that torch lacks has its default."""
    return Reading(getattr(spec, _ORDER_FLAG, True), getattr(spec, "shard_order", None))


def make_spec(mesh: Any, placements: Any, reading: Reading, meta: tuple[Any, ...]) -> Any:
    """Return a DTensorSpec. `meta` is the whole tensor's shape, stride and dtype."""
    specs = load("torch.distributed.tensor._dtensor_spec")
    fields: dict[str, Any] = {} if reading.strided_is_order else {_ORDER_FLAG: False}
    if reading.shard_order is not None:
        fields["shard_order"] = reading.shard_order
    return specs.DTensorSpec(mesh, placements, tensor_meta=specs.TensorMeta(*meta), **fields)


def root_of(mesh: Any) -> Any:
    """Return the DeviceMesh that `mesh` was sliced or flattened from, or else `mesh` itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return load("torch.distributed.device_mesh")._mesh_resources.get_root_mesh(mesh)


def reduce_axes(dtensor: Any, axes: list[int]) -> Any:
    """Have DTensor itself reduce some Partial axes. An older torch must reduce them all."""
    replicate, mesh = load("torch.distributed.tensor").Replicate(), dtensor.device_mesh
    wanted = [replicate if axis in axes else p for axis, p in enumerate(dtensor.placements)]
    try:
        return dtensor.redistribute(mesh, wanted)
    except RuntimeError as error:
        if "redistributing to Partial" not in str(error):  # raised before anything is sent
            raise
    return dtensor.redistribute(mesh, [replicate if p.is_partial() else p for p in wanted])
