"""A model plan's figures, as text and as JSON."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from placements.ranks import ranks_text
from planner.model.plans.costliest import costliest_text
from planner.plan.printout import ratio_text
from planner.units import bytes_text, counted, seconds_text, table_text

if TYPE_CHECKING:
    from planner.model.plans.value import ModelPlan

FORMAT_VERSION = 1
_SOME_RANKS = 16
_RANK_FIGURES = ("sent_bytes", "received_bytes", "source_bytes", "target_bytes", "scratch_bytes")


def model_text(plan: ModelPlan, *, top: int = 10, all_ranks: bool = False) -> str:
    """Return the figures, the ranks and the costliest tensors."""
    rows, left_out = rank_rows(plan, all_ranks)
    ranks = f"{table_text(rows, right=range(1, 6))}\n{left_out}".rstrip("\n")
    parts = [headline(plan), table_text(list(figure_rows(plan))), ranks]
    if top and plan.total_bytes:
        parts.append(costliest_text(plan, top))
    return "\n\n".join(parts)


def headline(plan: ModelPlan) -> str:
    """Return the size of the job."""
    return (
        f"{counted(len(plan.tensors), 'tensor')} ({bytes_text(plan.model_bytes)}), "
        f"{counted(len(plan.problems), 'distinct problem')}, {counted(len(plan.ranks), 'rank')}"
    )


def busiest_ranks(plan: ModelPlan) -> list[int]:
    """Return every rank that sends or receives as much as the busiest does."""
    loads = plan.sent_bytes, plan.received_bytes
    return [rank for rank in plan.ranks if plan.busiest_bytes in (load[rank] for load in loads)]


def figure_rows(plan: ModelPlan) -> Iterator[list[str]]:
    """Yield each figure with its name."""
    if (link := plan.busiest_link) is None:
        yield ["moved", "nothing: every rank already holds what it needs"]
    else:
        moved = f"{bytes_text(plan.total_bytes)} in all"
        if plan.relayed_bytes:
            moved += f", of which targets relay {bytes_text(plan.relayed_bytes)}"
        yield ["moved", moved]
        if plan.rounds:
            messages = sum(int(phase.counts.sum()) for phase in plan.phases)
            yield ["messages", f"{messages:,} in {counted(plan.rounds, 'round')}"]
        if runs := sum(len(stack.batches) for stack in plan.stacks):
            yield ["reductions", f"{counted(runs, 'plan')} for the tensors with a Partial"]
        busiest, floor = plan.busiest_bytes, plan.floor_bytes
        yield ["busiest rank", f"{bytes_text(busiest)} ({ranks_text(busiest_ranks(plan))})"]
        ratio = f" (the busiest rank is at {ratio_text(busiest, floor)})" if floor else ""
        yield ["floor", f"{bytes_text(floor)}{ratio}"]
        yield ["busiest link", f"{bytes_text(link.nbytes)} (rank {link.sender} to {link.receiver})"]
        levels = ["inside a node", "out of a node", *["out of a larger unit"] * 6]
        for level, nbytes in zip(levels, plan.link_bytes):
            yield [f"  {level}", bytes_text(nbytes)]
    if sides := [side for side, stored in _stored_forms(plan).items() if stored]:
        yield ["stored forms", f"in {' and '.join(sides)}; tensors go by their logical names"]
    scratch = bytes_text(max(plan.scratch_bytes.values()))
    yield ["memory", f"at most {bytes_text(plan.peak_bytes)} a rank, scratch at most {scratch}"]
    seconds = plan.estimated_seconds
    yield ["estimated time", "needs a topology" if seconds is None else seconds_text(seconds)]
    if link is not None:
        total, most = plan.gather_then_broadcast
        yield [
            "gather, broadcast",
            f"would move {bytes_text(total)} in all, and {bytes_text(most)} through the busiest "
            f"rank ({ratio_text(most, plan.busiest_bytes)})",
        ]


def _stored_forms(plan: ModelPlan) -> dict[str, bool]:
    """Tell for each side whether its ranks hold anything but plain shards."""
    return {"src": not plan.ends.src.is_plain, "dst": not plan.ends.dst.is_plain}


def rank_rows(plan: ModelPlan, all_ranks: bool) -> tuple[list[list[str]], str]:
    """Return a table in which neighbours that print alike share a row, and what it leaves out."""
    figures = [getattr(plan, name) for name in _RANK_FIGURES]
    cells = {rank: [bytes_text(figure[rank]) for figure in figures[:-1]] for rank in plan.ranks}
    rows = []
    for _, run in itertools.groupby(
        enumerate(plan.ranks), lambda at: at if all_ranks else (at[1] - at[0], cells[at[1]])
    ):
        ranks = [rank for _, rank in run]
        load = max(figure[rank] for figure in figures[:2] for rank in ranks)
        label = f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])
        scratch = bytes_text(max(plan.scratch_bytes[rank] for rank in ranks))
        rows.append((load, len(ranks), [label, *cells[ranks[0]], scratch]))
    shown = sorted(range(len(rows)), key=lambda at: -rows[at][0])
    shown = sorted(shown if all_ranks else shown[:_SOME_RANKS])
    head = ["ranks", "sent", "received", "before", "after", "scratch"]
    hidden = len(plan.ranks) - sum(rows[at][1] for at in shown)
    left_out = f"and {counted(hidden, 'rank')} that are no busier" if hidden else ""
    return [head, *(rows[at][2] for at in shown)], left_out


def model_table(plan: ModelPlan, *, top: int = 10) -> dict[str, Any]:
    """Return the figures under their Python names, ready for JSON."""
    link = plan.busiest_link
    names = "model_bytes total_bytes relayed_bytes busiest_rank busiest_bytes floor_bytes "
    names += "link_bytes peak_bytes rounds estimated_seconds"
    return {
        "version": FORMAT_VERSION,
        "tensor_count": len(plan.tensors),
        **{name: getattr(plan, name) for name in names.split()},
        "stored_forms": _stored_forms(plan),
        "busiest_link": link and link._asdict(),
        "gather_then_broadcast": plan.gather_then_broadcast._asdict(),
        "ranks": [
            {"rank": rank} | {name: getattr(plan, name)[rank] for name in _RANK_FIGURES}
            for rank in plan.ranks
        ],
        "costliest": [
            {
                "name": name,
                "shape": src.shape,
                "dtype": src.dtype.name,
                "src": {"mesh": str(src.mesh), "layout": str(src)},
                "dst": {"mesh": str(dst.mesh), "layout": str(dst)},
                "moved_bytes": moved,
            }
            for name, (src, dst, moved) in itertools.islice(plan.tensors.items(), top)
        ],
    }
