"""The short notations: placements, a dims_mapping or a PartitionSpec, and `; key=value`."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from placements.errors import PlacementError, brief
from placements.limits import MAX_AXES, MAX_BLOCKS
from placements.mesh import ProcessMesh
from placements.placement import Partial, Placement, Replicate, Shard, StridedShard
from placements.reading import read_mapping
from placements.reductions import BITWISE_OPS, OP_ALIASES, OPS, UNREDUCED_OPS
from placements.text.layout_writing import BARE_PLACEMENTS
from placements.text.tokens import Group, Tokens, Value, Word

_SHARDS = {
    "s": Shard,
    "shard": Shard,
    "_s": StridedShard,
    "stridedshard": StridedShard,
    "_stridedshard": StridedShard,
}
_SHARD_OPTIONS = {
    "dim": "dim",
    "order": "shard_order",
    "shard_order": "shard_order",
    "factor": "split_factor",
    "block": "block_size",
    "block_size": "block_size",
    "sf": "split_factor",
    "split_factor": "split_factor",
}
_FORMS = "write placements such as S(0),R,P(sum), or a dims_mapping such as [0,-1] or [x, None]"


@dataclass
class Suffixes:
    """What follows the first semicolon."""

    split: str | None = None
    partial: list[tuple[int | str, str]] = field(default_factory=list)
    sizes: dict[int, list[int]] = field(default_factory=dict)

    def applied(self, placements: list[Placement], mesh: ProcessMesh) -> list[Placement]:
        """Return the placements with the Partials of `partial=` put in."""
        found = placements + [Replicate()] * (mesh.ndim - len(placements))
        for axis, op in self.partial:
            index = mesh.axis_index(_axis(axis, mesh))
            if not found[index].is_replicated():
                raise PlacementError(
                    f"mesh axis {mesh.dim_names[index]!r} is used twice, as {found[index]!r} "
                    "and in partial="
                )
            found[index] = Partial(op)
        return found


def read_values(tokens: Tokens) -> list[Value]:
    """Read what comes before the suffixes."""
    values: list[Value] = []
    while not (tokens.done or tokens.sees(";")):
        values.append(tokens.value())
        tokens.accept(",")
    return values


def read_suffixes(tokens: Tokens) -> Suffixes:
    """Read any `; key=value` parts, up to the end."""
    found = Suffixes()
    while tokens.accept(";") and not tokens.done:
        if tokens.next.text.lower() not in ("partial", "split", "sizes"):
            raise tokens.error("partial=, split= or sizes=")
        key = tokens.take().text.lower()
        tokens.expect("=:")
        if key == "split":
            if found.split is not None:
                raise PlacementError("split= is given twice")
            found.split = tokens.name().lower()
        elif key == "partial":
            found.partial.append(_read_partial(tokens))
            while tokens.accept(","):
                found.partial.append(_read_partial(tokens))
        else:
            _read_sizes(tokens, found.sizes)
            while tokens.accept(","):
                _read_sizes(tokens, found.sizes)
    if not tokens.done:
        raise tokens.error("';' or the end")
    return found


def _read_partial(tokens: Tokens) -> tuple[int | str, str]:
    """Read `y:max`, or an axis alone for a sum."""
    axis = tokens.number() if tokens.next.kind == "number" else tokens.name()
    return axis, tokens.name() if tokens.accept(":") else "sum"


def _read_sizes(tokens: Tokens, sizes: dict[int, list[int]]) -> None:
    """Read one dim's `0:2/3/4/5` into `sizes`."""
    dim = tokens.number()
    if dim in sizes:
        raise PlacementError(f"sizes are given twice for dim {dim}")
    if not tokens.accept(":"):
        raise tokens.error("':', as in sizes=0:2/3/4/5,")
    found = sizes[dim] = []
    while not found or tokens.accept("/"):
        size = tokens.number()
        count = tokens.number() if tokens.accept("*") else 1  # 3*4 stands for 3/3/3/3
        if count < 1 or sum(map(len, sizes.values())) + count > MAX_BLOCKS:
            raise PlacementError(
                f"{size}*{count} does not fit: sizes= lists 1 to {MAX_BLOCKS:,} blocks in all"
            )
        found += [size] * count


def placements_from(
    values: list[Value], mesh: ProcessMesh, shape: tuple[int, ...]
) -> list[Placement]:
    """Work out which notation the values are in, and read them."""
    if not values:
        raise PlacementError(f"the layout is empty; {_FORMS}")
    only = values[0] if len(values) == 1 and isinstance(values[0], Group) else None
    if only and _is_partition_spec(only):
        return _partition_spec(only, mesh, shape)
    if only and not only.name and not only.options:
        values = only.items
        _check_unambiguous(values, mesh, shape)
    values = [Word("R") if _is_broadcast(value, values, mesh) else value for value in values]
    if _is_dims_mapping(values, mesh):
        return read_mapping(mesh, [_entry(value, mesh) for value in values], shape)
    return placement_list(values)


def _is_dims_mapping(values: list[Value], mesh: ProcessMesh) -> bool:
    """Tell a dims_mapping from placements. In `[r, None]`, r can only be the name of an axis."""
    if all(map(_is_placement, values)):
        return False
    return not any(map(_is_placement, values)) or all(_is_entry(value, mesh) for value in values)


def placement_list(values: list[Value]) -> list[Placement]:
    """Read placements. In DTensor's `S(0)[1]S(0)[0]`, a number in brackets is a shard order."""
    found: list[Placement] = []
    for before, value in zip([None, *values], values):
        if (
            isinstance(before, Group)
            and before.name
            and isinstance(last := found[-1], Shard)
            and last.shard_order is None
            and isinstance(value, Group)
            and not (value.name or value.options)
            and len(value.items) == 1
            and isinstance(order := value.items[0], int)
        ):
            found[-1] = replace(last, shard_order=order)
        else:
            found += _placement(value)
    return found


def _is_broadcast(value: Value, among: list[Value], mesh: ProcessMesh) -> bool:
    """Tell OneFlow's B, which is Replicate, from a mesh axis of that name."""
    if not (isinstance(value, Word) and value.lower() == "b"):
        return False
    if any(isinstance(other, Group) and other.name for other in among):
        return True
    return "b" not in map(str.lower, mesh.dim_names) and all(
        _is_placement(other) or other in ("b", "B") for other in among
    )


def _check_unambiguous(values: list[Value], mesh: ProcessMesh, shape: tuple[int, ...]) -> None:
    both = [v for v in values if isinstance(v, Word) and v in mesh.dim_names and _is_placement(v)]
    if both and len(both) == len(values) == len(shape):
        raise PlacementError(
            f"{both[0]} could be a placement or the mesh axis of that name; "
            f"quote it ('{both[0]}') for the axis, or drop the brackets for the placement"
        )


def _called(group: Group) -> str:
    """Return the name of a call without any module path, as in `dist.Shard(0)`."""
    return group.name.rpartition(".")[2].lower()


def _is_placement(value: Value) -> bool:
    if isinstance(value, Group):
        return bool(value.name)
    return isinstance(value, Word) and bool(BARE_PLACEMENTS.fullmatch(value))


def _is_none(value: Value) -> bool:
    return isinstance(value, Word) and value.lower() in ("none", "null")


def _is_entry(value: Value, mesh: ProcessMesh) -> bool:
    if isinstance(value, Group):
        return not value.name
    return not isinstance(value, Word) or _is_none(value) or value in mesh.dim_names


def _axis(value: Value, mesh: ProcessMesh) -> int | str:
    if isinstance(value, Group):
        raise PlacementError(f"the axes of a dim are names or indices, not brackets; {_FORMS}")
    if isinstance(value, Word) and value not in mesh.dim_names:
        alike = [name for name in mesh.dim_names if name.lower() == value.lower()]
        if len(alike) == 1:
            return alike[0]
        raise PlacementError(
            f"{brief(str(value))} is neither a placement nor one of the mesh's axes "
            f"{brief(mesh.dim_names)}; {_FORMS}"
        )
    return value if isinstance(value, int) else str(value)


def _entry(value: Value, mesh: ProcessMesh) -> list[int | str]:
    """Return the axes that one entry of a dims_mapping puts on its dim."""
    if isinstance(value, Group) and not value.name and not value.options:
        return [_axis(item, mesh) for item in value.items if not _is_none(item)]
    return [] if _is_none(value) or value == -1 else [_axis(value, mesh)]


def _is_partition_spec(group: Group) -> bool:
    """Tell JAX's `P('x')` and `P()` from the Partial `P(sum)`."""
    if _called(group) != "p":
        return _called(group) == "partitionspec"
    if len(group.items) == 1 and isinstance(group.items[0], Word):
        return group.items[0].lower() not in (*OPS, *OP_ALIASES)
    return not group.options.keys() & {"op", "reduce_type", "reduce_op"}


def _partition_spec(spec: Group, mesh: ProcessMesh, shape: tuple[int, ...]) -> list[Placement]:
    for key in spec.options:
        if key not in ("unreduced", "reduced", "unreduced_kind"):
            raise PlacementError(
                f"a PartitionSpec takes unreduced=, unreduced_kind= and reduced=, not {brief(key)}"
            )
    for item in spec.items:
        if (
            isinstance(item, Word)
            and item.rpartition(".")[2] == "UNCONSTRAINED"
            and item not in mesh.dim_names
        ):
            raise PlacementError(
                f"UNCONSTRAINED leaves dim {spec.items.index(item)} to the compiler, so this is no "
                "one layout; put None or an axis in its place, or pass the result's sharding"
            )
        if isinstance(item, str) and not _is_none(item) and item not in mesh.dim_names:
            raise PlacementError(
                f"{brief(str(item))} is not one of the mesh's axes {brief(mesh.dim_names)}; "
                f"a Partial is written without quotes, as P(op) with one of {', '.join(OPS)}"
            )
    entries = [_entry(item, mesh) for item in spec.items]
    entries += [[]] * (len(shape) - len(entries))
    named = spec.options.get("unreduced", Word("None"))
    if isinstance(named, Group) and named.name in ("frozenset", "set") and len(named.items) < 2:
        named = named.items[0] if named.items else Word("None")
    axes = _entry(named, mesh)
    unreduced = dict.fromkeys(axes, _unreduced_kind(spec, bool(axes)))
    return read_mapping(mesh, entries, shape, unreduced)


def _unreduced_kind(spec: Group, has_axes: bool) -> str:
    """Read the op of a spec's unreduced axes: `max` as JAX prints it, or `UnreducedKind.max`."""
    kind = spec.options.get("unreduced_kind", Word("None"))
    if _is_none(kind):
        return "sum"
    op = kind.rpartition(".")[2] if isinstance(kind, str) else None
    if op not in UNREDUCED_OPS or not has_axes:
        raise PlacementError(
            f"unreduced_kind is one of {', '.join(UNREDUCED_OPS)}, and goes with unreduced axes, "
            "as in P(unreduced={'y'}, unreduced_kind=max)"
        )
    return op


def _placement(value: Value) -> list[Placement]:
    """Read one placement, or several that are run together as in `RS(0)`."""
    if isinstance(value, Word) and BARE_PLACEMENTS.fullmatch(value):
        return _bare(value)
    if isinstance(value, Group):
        name = _called(value)
        if name in _SHARDS:
            return [_shard(_SHARDS[name], value)]
        if name in ("r", "replicate", "replicated") and not (value.items or value.options):
            return [Replicate()]
        op = value.items[0] if len(value.items) == 1 else None
        if name in ("p", "partial") and isinstance(op, str) and op in BITWISE_OPS:
            return [Partial(BITWISE_OPS[op])]
        if name == "partial" or (name == "p" and not _is_partition_spec(value)):
            return [_partial(value)]
        if name == "p":
            raise PlacementError(
                "P() and P('x') are JAX PartitionSpecs, which stand alone; in a list of "
                f"placements write P or P(op), with one of {', '.join(OPS)}"
            )
        if joined := re.fullmatch(r"([rp]{1,32})(_?s|p)", name):
            return _bare(joined[1]) + _placement(Group(joined[2], value.items, value.options))
    shown = f"{value.name}(...)" if isinstance(value, Group) else value
    raise PlacementError(f"{brief(str(shown))} is not a placement; {_FORMS}")


def _bare(word: str) -> list[Placement]:
    if len(word) > 32 * MAX_AXES:
        raise PlacementError(f"{brief(str(word))} is past the limit, {MAX_AXES} placements")
    found: list[Placement] = []
    for part in re.findall(r"replicated?|partial|[rp]|s\d{1,30}", word.lower()):
        if part[0] == "s":
            found.append(Shard(int(part[1:])))
        else:
            found.append(Replicate() if part[0] == "r" else Partial())
    return found


def _shard(kind: type[Shard], call: Group) -> Shard:
    positional = ("dim", "split_factor") if kind is StridedShard else ("dim",)
    arguments: dict[str, Any] = dict(zip(positional, call.items))
    for key, value in call.options.items():
        if key not in _SHARD_OPTIONS or _SHARD_OPTIONS[key] in arguments:
            raise PlacementError(
                f"a Shard takes dim, order, factor and block once each, not {brief(key)}"
            )
        arguments[_SHARD_OPTIONS[key]] = None if _is_none(value) else value
    if "dim" not in arguments or len(call.items) > len(positional):
        raise PlacementError(
            "a Shard is written S(dim), S(dim,order=1), S(dim,factor=2) or S(dim,block=64)"
        )
    return kind(**arguments)


def _partial(call: Group) -> Partial:
    given = call.items + list(call.options.values())
    if not given:
        return Partial()
    if len(given) > 1 or not isinstance(given[0], str):
        raise PlacementError(f"a Partial takes one op, from {', '.join(OPS)}")
    return Partial(re.sub(r"\A[\w.]*(?:ReduceType\.kRed|ReduceOp\.)", "", given[0]))
