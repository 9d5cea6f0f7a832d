"""An explained warning as text, or as a table for JSON."""

from __future__ import annotations

import textwrap
from typing import Any

from placements.errors import brief
from planner.emit import spec_code
from planner.explain.analysis import Analysis, Settings
from planner.explain.chain import Chain
from planner.explain.groups import uncut_dims
from planner.explain.log import Findings, Occurrences, Reshard
from planner.plan.json_format import plan_table
from planner.plan.printout import ratio_text, steps_text, tensor_text
from planner.plan.value import Plan
from planner.units import bytes_text, counted, printable, table_text

FORMAT_VERSION = 1


def advice_code(chain: Chain, settings: Settings) -> str:
    """Return the lines to put where `x` is resharded, in a program whose mesh is `mesh`.

    The two ends are pinned too, or sharding propagation could move them. The barrier keeps the
    last sharding from spreading back to other uses of `x`, such as the derivative of the `tanh`
    that made it, which XLA would then reach by replicating.
    """
    lines, name = [], "mesh"
    if chain.mesh != settings.mesh:
        name, mesh = "steps", chain.mesh
        lines.append(f"steps = Mesh(mesh.devices.reshape{mesh.shape}, {mesh.dim_names!r})")
    lines.append("x = jax.lax.optimization_barrier(x)")
    for layout in (chain.ends[0], *chain.layouts, chain.ends[1]):
        if layout is not None:
            sharding = f"NamedSharding({name}, {spec_code(layout)})"
            lines.append(f"x = jax.lax.with_sharding_constraint(x, {sharding})")
    return "\n".join(lines)


def _assumptions(reshard: Reshard, found: Analysis, settings: Settings) -> list[str]:
    src, dst = found.plan.src, found.plan.dst
    lines = []
    if found.shape_from == "stand-in":
        lines.append(
            "The warning has no shape. Assumed a stand-in, so only the ratios mean anything; "
            "pass --shape."
        )
    if settings.shape not in (None, src.shape):
        lines.append("--shape does not fit this warning, and is not used for it.")
    if settings.dtype is not None and settings.dtype != src.dtype:
        lines.append("This warning has its own dtype, and --dtype is not used for it.")
    if reshard.dtype is None and settings.dtype is None:
        lines.append("Assumed float32; pass --dtype.")
    group = (
        f"XLA printed one group of {found.replicating.src.mesh.size} devices, and left out the "
        "dims that both ends cut alike; replicating may cost a permute more than is shown."
    )
    if settings.ends and found.devices == "guessed groups":
        lines.append("--src and --dst do not fit this warning, and are not used for it.")
    if found.devices == "groups":
        lines.append(f"{group} The ends are --src and --dst.")
    elif found.devices == "guessed groups":
        lines.append(
            f"{group} Assumed the cuts above, on made-up axes that may cost two more permutes; "
            "pass the two PartitionSpecs as --src and --dst for exact advice, or at least the "
            "tensor's --shape. (Inside shard_map, give --mesh without its manual axes.)"
        )
    elif found.devices == "log" and settings.mesh is not None:
        lines.append(f"--mesh has {settings.mesh.size} devices, and does not fit this warning.")
    elif found.devices == "log" and src.mesh.size == dst.mesh.size and uncut_dims(src, dst):
        lines.append(
            f"Assumed that the job has {src.mesh.size} devices. XLA may print just one group of "
            "them, so pass --mesh if it has more."
        )
    return lines


def _costs(found: Analysis) -> str:
    best = found.plan.traffic_bytes
    rows = [["", "traffic a rank", "ratio", "largest shard"]]
    advised = "the constraints, at most" if found.devices == "guessed groups" else "the constraints"
    ways = {"replicating": found.replicating, advised: found.chain}
    for name, way in (ways | {"the cheapest plan": found.plan}).items():
        if way is not None:
            figures = bytes_text(way.traffic_bytes), ratio_text(way.traffic_bytes, best)
            rows.append([name, *figures, bytes_text(way.largest_shard_bytes)])
    return table_text(rows, right=(1, 2, 3))


def _advice_text(found: Analysis, settings: Settings) -> str:
    if found.chain is None:
        return _paragraph(found.no_chain or "")
    if not found.chain.layouts:
        return _paragraph(
            "No sharding is needed in between: XLA in jax 0.10 does this reshard directly, for a "
            "tensor of this shape. The log's shape includes any padding, so pass --shape if a dim "
            "does not divide evenly, or else upgrade."
        )
    code = textwrap.indent(advice_code(found.chain, settings), "  ")
    return f"Constrain to these shardings in turn, where the forward pass reshards x:\n{code}"


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 100, break_on_hyphens=False)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def warning_text(
    number: int, reshard: Reshard, seen: Occurrences, found: Analysis | str, settings: Settings
) -> str:
    """Return all that is said about one warning. `found` may be why it cannot be explained."""
    head = [f"warning {number}: seen {_times(seen.count)}, first at line {seen.line}"]
    head += [f"in {printable(place)}" for place in seen.places]
    shardings = [printable(s) if len(s) <= 200 else brief(s) for s in (reshard.src, reshard.dst)]
    if isinstance(found, str):
        head += [f"from  {shardings[0]}", f"to    {shardings[1]}"]
        return "\n".join([*head, _paragraph(f"Cannot explain it: {found}.")])
    src, dst = found.plan.src, found.plan.dst
    one_mesh = src.mesh == dst.mesh
    tensor = f"{tensor_text(src)} on mesh {src.mesh}" if one_mesh else tensor_text(src)
    if found.shape_from == "local" and found.printed_shape != src.shape:
        tensor += f", from the log's local shape {list(found.printed_shape or ())}"
    head.append(tensor)
    rows = [
        [word, spec_code(end) if one_mesh else f"{spec_code(end)} on mesh {end.mesh}", sharding]
        for word, end, sharding in zip(("from", "to"), (src, dst), shardings)
    ]
    head += [table_text(rows), *map(_paragraph, _assumptions(reshard, found, settings))]
    plan = f"The cheapest plan:\n{steps_text(found.plan)}"
    return "\n\n".join(["\n".join(head), _costs(found), plan, _advice_text(found, settings)])


def summary_text(findings: Findings) -> str:
    """Return the counts of what was found and of what was left out."""
    total = sum(seen.count for seen in findings.warnings.values())
    lines = [f"{counted(total, 'warning')}, {len(findings.warnings)} distinct"]
    if not (total or findings.unreadable):
        lines = ["no 'Involuntary full rematerialization' warning found; XLA writes them to stderr"]
    if seen := findings.unreadable:
        lines.append(
            f"{seen.count} more cut short or in an unknown wording, the first at line {seen.line}"
        )
    if findings.past_limit:
        lines.append(f"{findings.past_limit} more past the limit on distinct ones; split the log")
    return "\n".join(lines)


def warning_table(
    reshard: Reshard, seen: Occurrences, found: Analysis | str, settings: Settings
) -> dict[str, Any]:
    """Return one warning for JSON."""
    table: dict[str, Any] = {"line": seen.line, "count": seen.count, "operations": seen.places}
    table |= {"src": reshard.src, "dst": reshard.dst}
    if isinstance(found, str):
        return table | {"error": found}
    chain = found.chain
    return table | {
        "error": None,
        "printed_shape": found.printed_shape,
        "shape": found.plan.src.shape,
        "shape_from": found.shape_from,
        "notes": _assumptions(reshard, found, settings),
        "replicating": _figures(found.replicating),
        "plan": plan_table(found.plan),
        "constraints": chain
        and {
            "mesh": str(chain.mesh),
            "specs": [spec_code(layout) for layout in chain.layouts],
            "code": advice_code(chain, settings),
            **_figures(chain),
        },
        "no_constraints": found.no_chain,
    }


def _figures(way: Plan | Chain) -> dict[str, int]:
    return {"traffic_bytes": way.traffic_bytes, "largest_shard_bytes": way.largest_shard_bytes}
