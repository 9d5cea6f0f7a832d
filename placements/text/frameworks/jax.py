"""JAX's shardings and array types."""

import math
import re

from placements.errors import PlacementError, brief
from placements.limits import MAX_DIMS
from placements.mesh import ProcessMesh
from placements.reading import read_mapping
from placements.regions import Shape
from placements.text.description import Description, Placed, PrintedMesh
from placements.text.frameworks import fields
from placements.text.frameworks.meshes import find_mesh
from placements.text.notation import placements_from
from placements.text.tokens import Group

ARRAY_TYPE = r"\A\s*+(?:ShapedArray\()?(\w++)\[([^\[\]]*+)\]"


def read_named_sharding(text: str) -> Description:
    """Read `NamedSharding(mesh=Mesh(...), spec=P(...))`."""
    tokens = fields.after(r"\b(?=(?:P|PartitionSpec)\()", text)
    spec = tokens.value() if tokens else None
    if not isinstance(spec, Group):
        raise PlacementError("the NamedSharding has no spec=P(...); paste all of it")
    # Here P(sum) can only be a spec.
    values = [Group("PartitionSpec", spec.items, spec.options)]
    printed = find_mesh(text)
    order = re.search(r"logical_device_ids=[\[(]([\s,0-9]*+)", text)
    positions = fields.number_list(order[1], "logical_device_ids") if order else None

    def place(mesh: ProcessMesh, shape: Shape) -> Placed:
        if positions is not None:
            if sorted(positions) != list(range(mesh.size)):
                raise PlacementError(f"logical_device_ids must list 0 to {mesh.size - 1} once each")
            mesh = ProcessMesh(mesh.mesh.ravel()[positions].reshape(mesh.shape), mesh.dim_names)
        return mesh, placements_from(list(values), mesh, shape)

    return Description(place, mesh=printed, xla=True)


def read_single_device(text: str) -> Description:
    """Read `SingleDeviceSharding(device=CpuDevice(id=1))`."""
    device = re.search(r"(?:\bid=|:)([0-9]{1,18})", text)
    if not device:
        raise PlacementError("the SingleDeviceSharding names no device id; paste all of it")
    mesh = PrintedMesh(ProcessMesh([int(device[1])]), True)
    return Description(lambda mesh, _: (mesh, []), mesh=mesh)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.strip().strip("()").split(",") if name.strip()]


def read_array_type(text: str) -> Description:
    """Read what `jax.typeof` prints, as in `float32[12@(x,y),6]{U:z}` or `{U_max:z}`."""
    match = re.match(ARRAY_TYPE + r"\s*+(?:\{([^{}]*+)\})?(?:,\s*+weak_type=\w++)?\)?\s*+\Z", text)
    dim = r"\s*+([0-9]{1,30}+)(?:@(\([^()]*+\)|[^,()]++))?\s*+(?:,|\Z)"
    if not match or not re.fullmatch(rf"(?:{dim}){{0,{MAX_DIMS}}}", match[2]):
        raise PlacementError(
            f"an array type looks like float32[12@x,6] or float32[12@(x,y),6]{{U:z}}, "
            f"with up to {MAX_DIMS} dims"
        )
    dims = re.findall(dim, match[2])
    mapping = [_names(axes) for _, axes in dims]
    mark = r"\s*+(U|U_sum|U_max|U_min|R):(\([^()]*+\)|[^,():]++)\s*+(?:,|\Z)"
    if not re.fullmatch(rf"(?:{mark}){{0,2}}", match[3] or ""):
        raise PlacementError(
            f"{brief(match[3])} is neither U:, U_max: or U_min: (unreduced) nor R: (reduced); a "
            "type from inside shard_map is that of one shard, so pass the type of the whole array"
        )
    unreduced = {
        axis: kind.partition("_")[2] or "sum"
        for kind, axes in re.findall(mark, match[3] or "")
        if kind != "R"
        for axis in _names(axes)
    }
    return Description(
        lambda mesh, shape: (mesh, read_mapping(mesh, mapping, shape, unreduced)),
        shape=tuple(int(length) for length, _ in dims),
        dtype=fields.printed_dtype(match[1]),
        xla=True,
    )


def read_tile_type(text: str) -> Description:
    """Read `[32{X,Y}512, 128]`: for each dim, the shard's length, its axes and the whole length."""
    dim = r"\s*+(?:([0-9]{1,30}+)\{([^{}]*+)\}++)?([0-9]{1,30}+)\s*+(?:,|\Z)"
    inner = text.strip()[1:].removesuffix("]")
    if not re.fullmatch(rf"(?:{dim}){{1,{MAX_DIMS}}}", inner):
        raise PlacementError("a tile type looks like [32{x,y}512, 128]")
    dims = re.findall(dim, inner)
    mapping = [_names(axes) for _, axes, _ in dims]

    def place(mesh: ProcessMesh, shape: Shape) -> Placed:
        placements = read_mapping(mesh, mapping, shape)
        for (tile, _, _), axes, length in zip(dims, mapping, shape):
            count = math.prod(map(mesh.get_dim_size, axes))
            if tile and int(tile) * count != length:
                raise PlacementError(
                    f"{count} tiles of {tile} do not make {length}; check axes {brief(axes)}"
                )
        return mesh, placements

    return Description(place, shape=tuple(int(length) for _, _, length in dims))
