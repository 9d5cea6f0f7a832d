"""Random layouts for the conversion tests, and the oracle's word on who holds what."""

import math

import numpy as np

from tests.support import oracle, problems


def any_layout(rng, most=12):
    mesh = problems.mesh(rng, most, rng.choice([None, most]))
    shape = rng.choice([problems.shape(rng), (24, 12), (72,)])
    return problems.layout(rng, mesh, shape, rng.choice(problems.DTYPES), plain=rng.random() < 0.4)


def holdings(layout):
    """For each rank, its global indices on each dim."""
    coordinates = oracle.coordinates(layout.mesh)
    return {rank: list(map(list, oracle.indices(layout, at))) for rank, at in coordinates.items()}


def numbered(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def part_of(whole, indices):
    return whole[np.ix_(*[np.array(index, int) for index in indices])]
