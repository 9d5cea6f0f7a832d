"""Compare the arrays of ranks, and put a model together again from them."""

import numpy as np

from placements.regions import box_index
from planner.model.stored.both_ways import read_stored


def specs_of(ranks):
    return {r: {k: (v.shape, v.dtype) for k, v in arrays.items()} for r, arrays in ranks.items()}


def merged(ranks, rules, **options):
    """The logical tensors of {rank: {name: array}}. Every element must be in some piece."""
    model = read_stored(specs_of(ranks), rules, **options)
    whole = {name: np.zeros(*spec) for name, spec in model.specs.items()}
    seen = {name: np.zeros(array.shape, bool) for name, array in whole.items()}
    for rank in model.ranks:
        for name, array in model.arrays(rank).items():
            for piece in array.pieces:
                whole[piece.tensor][box_index(piece.box)] = piece.view(ranks[rank][name])
                seen[piece.tensor][box_index(piece.box)] = True
    assert all(mask.all() for mask in seen.values())
    return whole


def assert_same(got, wanted, where=()):
    """Nested dicts of arrays have the same keys, shapes, types and bits."""
    if isinstance(wanted, dict):
        assert set(got) == set(wanted), where
        for key in wanted:
            assert_same(got[key], wanted[key], (*where, key))
    else:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), where
        assert got.tobytes() == wanted.tobytes(), where
