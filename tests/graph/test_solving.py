"""The solver against trying every choice, on random problems whose relaxations are not tight."""

import itertools

import numpy as np
import pytest

from planner.graph import solving
from planner.graph.problem import Problem
from planner.graph.relaxation import Relaxation


def random_problem(seed):
    """Return a problem, and the cost of every choice as an array with a dim for each node."""
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 5, 8)
    problem, totals = Problem(), np.zeros(counts)
    grid = np.indices(counts, sparse=True)
    for node, count in enumerate(counts):
        problem.add_node(node, costs := rng.integers(0, 9, count).astype(float))
        totals += costs[grid[node]]
    for a, b in itertools.product(range(8), repeat=2):
        if rng.random() < 0.2 + seed % 3 * 0.25:
            problem.add_pair(a, b, costs := rng.integers(0, 99, counts[[a, b]]).astype(float))
            totals += costs[grid[a], grid[b]]
    return problem, totals


@pytest.mark.parametrize("seed", range(18))
def test_it_finds_and_proves_the_least(seed):
    problem, totals = random_problem(seed)
    choice, bound = solving.cheapest(problem)
    assert totals[tuple(choice[node] for node in range(8))] == totals.min()
    assert bound == pytest.approx(totals.min())


def test_the_bound_holds_when_too_much_is_pruned(monkeypatch):
    monkeypatch.setattr(solving, "ROUNDS", ((1, 30),))
    gaps = []
    for seed in range(30):
        problem, totals = random_problem(seed)
        choice, bound = solving.cheapest(problem)
        assert bound <= totals.min() + 1e-6
        gaps.append(problem.cost(choice) - bound)
    assert max(gaps) > 1


@pytest.mark.parametrize("sweeps", [1, 5])
def test_no_state_costs_less_than_its_excess_says(sweeps):
    for seed in range(30):
        problem, totals = random_problem(seed)
        relaxation = Relaxation(problem)
        relaxation.improve(sweeps)
        for node, excess in relaxation.excess.items():
            least = totals.min(tuple(other for other in range(8) if other != node))
            assert (relaxation.bound + excess <= least + 1e-6).all()
