"""The table of the tensors that a model plan moves most bytes for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from placements import Layout
from placements.ranks import numbers_text
from placements.text.layout_writing import layout_text
from placements.text.writing import cut_short, name_text
from planner.model.rules.patterns import numbers_apart, with_numbers
from planner.model.rules.rules import Placing, Rules
from planner.model.sync.flows import Problem
from planner.units import bytes_text, table_text

if TYPE_CHECKING:
    from planner.model.plans.value import ModelPlan

HEAD = ("costliest tensors", "count", "shape", "from", "to", "moved, each")
_FEW_NAMES = 4


class CostRow(NamedTuple):
    """Tensors that move alike: their names, the table's other cells, and the bytes of each one."""

    names: list[str]
    cells: list[str]
    moved_bytes: int


def costliest_rows(plan: ModelPlan, top: int) -> list[CostRow]:
    """Return the first rows. Tensors that move alike share a row, so that they do not fill it."""
    alike: dict[tuple[int, str, str, str], list[Problem]] = {}
    for problem in plan.problems:
        src, dst, names = problem
        if moved := plan.moved_each[names[0]]:
            key = moved, f"{src.dtype.name}{list(src.shape)}", str(src), str(dst)
            alike.setdefault(key, []).append(problem)
    rows = []
    for key in sorted(alike, key=lambda key: -key[0])[:top]:
        sources, targets, groups = zip(*alike[key])
        tensors = [name for group in groups for name in group]
        ends = map(_layouts_text, (sources, targets), plan.ends.placings)
        cells = [f"{len(tensors):,}", key[1], *ends, bytes_text(key[0])]
        rows.append(CostRow(_folded_names(tensors), cells, key[0]))
    return rows


def costliest_text(plan: ModelPlan, top: int) -> str:
    """Return the table for a terminal. A row's further names stand on the lines below it."""
    lines = [list(HEAD)]
    for names, cells, _ in costliest_rows(plan, top):
        lines.append([names[0], *(cut_short(cell, 60) for cell in cells)])
        further = names[1:_FEW_NAMES]
        if rest := names[_FEW_NAMES:]:
            further.append(f"and {len(rest):,} more")
        lines += [[name, *[""] * len(cells)] for name in further]
    return table_text(lines, right=(1, 5))


def _folded_names(names: Iterable[str]) -> list[str]:
    """Return one text for all the names that differ only in their numbers.

    >>> _folded_names(["layers.0.up", "layers.1.up", "layers.1.gate"])
    ['layers.1.gate', 'layers.{0-1}.up']
    """
    indices: dict[str, list[list[int]]] = {}
    for name in names:
        kind, numbers = numbers_apart(name)
        indices.setdefault(kind, []).append([int(number) for number in numbers])
    folded = []
    for kind, found in sorted(indices.items()):
        texts = [numbers_text(column) for column in zip(*found)]
        texts = [text if text.isdigit() else f"{{{text}}}" for text in texts]
        folded.append(with_numbers(kind, texts))
    return folded


def _layouts_text(layouts: Sequence[Layout], rules: Placing | None) -> str:
    """Return the text of layouts that print alike, and where they lie if that is not everywhere.

    On the mesh pp=4,tp=2, a tensor of the first two stages reads "S(0) over tp at pp=0-1".
    """
    text, axes = layout_text(layouts[0], short=True), layouts[0].mesh.dim_names
    if not isinstance(rules, Rules):
        return text
    if axes != rules.mesh.dim_names:
        text += f" over {','.join(map(name_text, axes))}"
    stages = rules.pipeline_stages
    if stages is None or stages.count == 1:
        return text
    ranks = {rank for each in layouts for rank in each.mesh.process_ids}
    held = numbers_text(rules.mesh.coords(rank)[stages.axis] for rank in ranks)
    return f"{text} at {name_text(rules.mesh.dim_names[stages.axis])}={held}"
