"""Solve a Problem as an integer program, with HiGHS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planner.extras import load
from planner.graph.prices import Floats
from planner.graph.problem import Choice, Problem

Row = Mapping[int, Floats]  # what each node adds in each of its states

TOLERANCE = 1e-12  # a choice within this share of the bound counts as the best
# The search stops by a count, not by the clock, so that every process gets the same plan.
MAX_BRANCHES = 200


def variables(problem: Problem) -> int:
    """Return the size of a problem's program."""
    return sum(map(len, problem.own.values())) + sum(pair.size for *_, pair in problem.edges())


def solve(problem: Problem, known: Choice, limits: Sequence[Row] = ()) -> tuple[Choice, float]:
    """Return the best choice found and a lower bound. Each row of `limits` adds up to at most 1.

    There is a 0-or-1 variable for each state of each node, and one for each two states of a pair,
    whose rows and columns add up to the two nodes' variables. That is nearly always whole without
    being asked to be, so the linear program is tried first. `known` is any choice that is allowed.
    """
    ceiling = problem.cost(known)
    if not problem.own or ceiling <= 0:
        return known, ceiling
    highspy = load("highspy")
    counts = [len(own) for own in problem.own.values()]
    columns = dict(zip(problem.own, np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])))
    scale = 1e6 / ceiling  # the solver's tolerances are absolute
    solver = _program(highspy, problem, columns, limits, scale)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return known, 0.0
    bound = solver.getInfo().objective_function_value
    values = np.array(solver.getSolution().col_value)
    if np.abs(values - values.round()).max() > 1e-7:
        states = np.arange(sum(counts), dtype=np.int32)
        solver.changeColsIntegrality(len(states), states, np.ones(len(states), np.uint8))
        start = np.zeros(len(states))
        start[[columns[node][state] for node, state in known.items()]] = 1
        solver.setSolution(len(states), states, start)
        solver.run()
        bound = max(bound, solver.getInfo().mip_dual_bound)
        found = solver.getSolution()
        values = np.array(found.col_value) if found.value_valid else start
    choice = {node: int(values[own].argmax()) for node, own in columns.items()}
    return min(choice, known, key=problem.cost), min(bound / scale + problem.fixed, ceiling)


def _program(
    highspy: Any, problem: Problem, columns: Mapping[int, Any], limits: Sequence[Row], scale: float
) -> Any:
    costs = list(problem.own.values())
    count = sum(map(len, costs))
    # Blocks of rows of equal length: their columns and weights, and the least and most of a sum.
    blocks: list[tuple[Any, Any, float, float]]
    blocks = [(own[None], np.ones((1, len(own))), 1.0, 1.0) for own in columns.values()]
    for a, b, pair in problem.edges():
        grid = np.arange(count, count + pair.size).reshape(pair.shape)
        count += pair.size
        costs.append(pair.ravel())
        for node, rows in ((a, grid), (b, grid.T)):
            places = np.column_stack([columns[node], rows])
            weights = np.ones(places.shape)
            weights[:, 0] = -1
            blocks.append((places, weights, 0.0, 0.0))
    for row in limits:
        places = np.concatenate([columns[node] for node in row])
        blocks.append((places[None], 1e3 * np.concatenate([*row.values()])[None], -np.inf, 1e3))

    solver = highspy.Highs()
    options = {"output_flag": False, "mip_rel_gap": 1e-9, "mip_max_nodes": MAX_BRANCHES}
    for name, value in {**options, "mip_feasibility_tolerance": 1e-9}.items():
        solver.setOptionValue(name, value)
    solver.addVars(count, np.zeros(count), np.ones(count))
    solver.changeColsCost(count, np.arange(count, dtype=np.int32), np.concatenate(costs) * scale)
    heights = [len(block[0]) for block in blocks]
    lengths = np.repeat([block[0].shape[1] for block in blocks], heights)
    solver.addRows(
        len(lengths),
        np.repeat([block[2] for block in blocks], heights),
        np.repeat([block[3] for block in blocks], heights),
        lengths.sum(),
        (np.cumsum(lengths) - lengths).astype(np.int32),
        np.concatenate([block[0].ravel() for block in blocks]).astype(np.int32),
        np.concatenate([block[1].ravel() for block in blocks]),
    )
    return solver
