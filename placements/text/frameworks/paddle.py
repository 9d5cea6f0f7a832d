"""Paddle's TensorDistAttr, PIR attributes and types, and printed tensors."""

import re

from placements.errors import PlacementError
from placements.mesh import ProcessMesh
from placements.reading import read_mapping
from placements.regions import Shape
from placements.text.description import Description, Placed, joined_shape
from placements.text.frameworks import fields
from placements.text.frameworks.meshes import find_mesh
from placements.text.tokens import Group

_PARTIAL = r"[Pp]artial\((?:dims:)?\s*+([0-9]{1,9}),\s*+(\w++)\)"
_FACTOR = r"mesh dim:\s*+([0-9]{1,9}),\s*+split factor:\s*+([0-9]{1,30})"


def read(text: str) -> Description:
    """Read any of them. Placements win over a flat dims_mapping, which can drop an axis."""
    text = text.partition("DenseTensor=")[0]
    shape, dtype = fields.tensor_type(text)
    if head := re.search(r"\bTensor\(shape=\[([^\]]*+)\],\s*+dtype=([\w.]++)", text):
        shape = fields.checked_lengths(fields.number_list(head[1], "the lengths"))
        dtype = fields.printed_dtype(head[2])
    placements = fields.placements_field(text)
    tokens = fields.after(r"dims?_mappings?\s*+[:=]\s*+(?=\[)", text)
    if placements is None and tokens is None:
        raise PlacementError(
            "the text has no placements or dims_mapping; print a distributed tensor's dist_attr"
        )
    mapping: list[object] = []
    if tokens:
        for entry in fields.items(tokens.value(), "a dims_mapping"):
            mapping.append(entry.items if isinstance(entry, Group) else entry)
        shape = joined_shape(shape, fields.checked_lengths([None] * len(mapping)))
    partial = {int(axis): op for axis, op in re.findall(_PARTIAL, text)}
    factors = {int(axis): int(factor) for axis, factor in re.findall(_FACTOR, text)}

    def place(mesh: ProcessMesh, shape: Shape) -> Placed:
        if placements is not None:
            return mesh, placements
        return mesh, read_mapping(mesh, mapping, shape, partial, factors)

    return Description(place, mesh=find_mesh(text), shape=shape, dtype=dtype)
