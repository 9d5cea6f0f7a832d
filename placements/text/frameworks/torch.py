"""DTensor's repr, and its spec in the long and the short form."""

import re
from dataclasses import replace

from placements.errors import PlacementError
from placements.placement import Placement, Shard
from placements.text.description import Description
from placements.text.frameworks import fields
from placements.text.frameworks.meshes import find_mesh
from placements.text.notation import placement_list
from placements.text.tokens import Group, Tokens, Value


def read_short_spec(text: str) -> Description:
    """Read `Spec(f32[8, 4](S(0)R))`, or the older `Spec((Shard(dim=0),) on (8, 4))`."""
    pattern = r"\bSpec\((?:(\w++)\[([^\]]*+)\]|unknown dtypeunknown shape)(?=\()"
    shape = dtype = None
    if match := re.search(pattern, text):
        values = fields.items(Tokens(text, match.end()).value(), "the placements")
        if match[1]:
            shape, dtype = (
                fields.number_list(match[2], "the lengths"),
                fields.printed_dtype(match[1]),
            )
    else:
        tokens = fields.after(r"\bSpec(?=\()", text)
        values = fields.items(tokens.value(), "the spec") if tokens else []
        match values:
            case [*values, Group(name="on") as lengths] if values:  # `on (8, 4)` reads as a call
                shape = fields.whole_numbers(lengths, "the shape")
            case [*values, "on", Group(name="torch.Size", items=[lengths_list])] if values:
                shape = fields.whole_numbers(lengths_list, "the shape")
            case [*values, "on", "unknown", "shape"] | [*values, "on", "unknown"] if values:
                pass
            case _:
                raise PlacementError("a DTensor spec looks like Spec(f32[8, 4](S(0)R))")
        if len(values) == 1 and isinstance(values[0], Group) and not values[0].name:
            values = values[0].items
    placements = placement_list(values)
    checked = None if shape is None else fields.checked_lengths(shape)
    return Description(lambda mesh, _: (mesh, placements), shape=checked, dtype=dtype, torch=True)


def read_repr(text: str) -> Description:
    """Read `DTensorSpec(...)` or `DTensor(...)`. The second shows one shard, and so no shape."""
    placements = fields.placements_field(text)
    if placements is None:
        raise PlacementError("the text has no placements=(...); paste the whole repr")
    if order := fields.after(r"\bshard_order=(?=\()", text):
        placements = _ordered(placements, fields.items(order.value(), "shard_order"))
    shape = None
    if size := fields.after(r"\bshape=(?:torch\.Size\()?", text):
        shape = fields.checked_lengths(fields.whole_numbers(size.value(), "the shape"))
    name = match[1] if (match := re.search(r"\bdtype=(torch\.\w++)", text)) else _usual_dtype(text)
    return Description(
        lambda mesh, _: (mesh, placements),
        mesh=find_mesh(text),
        shape=shape,
        dtype=fields.printed_dtype(name) if name else None,
        torch="use_strided_shard_as_shard_order=False" not in text,
    )


def _usual_dtype(text: str) -> str | None:
    """PyTorch names no dtype for bool and int64, which show in the first element."""
    first = re.search(r"local_tensor=tensor\([\[\s]*+(?:(True|False)|-?[0-9]++[,\])])", text)
    return ("bool" if first[1] else "int64") if first else None


def _ordered(placements: list[Placement], entries: list[Value]) -> list[Placement]:
    """Apply entries such as `ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0))`."""
    found = list(placements)
    for entry in entries:
        given = entry.options if isinstance(entry, Group) else {}
        axes = fields.whole_numbers(given.get("mesh_dims", ""), "mesh_dims in shard_order")
        for order, axis in enumerate(axes):
            shard = found[axis] if 0 <= axis < len(found) else None
            if not isinstance(shard, Shard) or shard.dim != given.get("tensor_dim"):
                raise PlacementError(f"shard_order and the placements disagree on mesh axis {axis}")
            found[axis] = replace(shard, shard_order=order)
    return found
