"""The short cuts for large split factors agree with cutting a list of indices by hand."""

import itertools
from collections import Counter

import numpy as np
import pytest

from placements.split import Cut, DimSplit, overlay


def pieces(indices, count, rule):
    if rule == "balanced":
        return np.array_split(indices, count)
    step = -(-len(indices) // count)
    return [indices[at * step : (at + 1) * step] for at in range(count)]


def blocks_of(dim):
    blocks = [np.arange(dim.length)]
    for _, size, factor, strided in dim.cuts:
        dealt = []
        for block in blocks:
            if strided:
                cut = [
                    p for g in pieces(block, factor, dim.rule) for p in pieces(g, size, dim.rule)
                ]
            else:
                cut = pieces(block, factor * size, dim.rule)
            dealt += [np.concatenate(cut[rank::size]) for rank in range(size)]
        blocks = dealt
    return [block.tolist() for block in blocks]


@pytest.mark.parametrize("rule", ["chunk", "balanced"])
@pytest.mark.parametrize("strided", [False, True])
def test_lengths_and_runs(rule, strided):
    for length, factor, count in itertools.product([0, 1, 7, 36, 101], [1, 3, 40], [1, 2]):
        cuts = (Cut(0, 3, factor, strided), Cut(1, 2, factor, not strided))[:count]
        expected = blocks_of(dim := DimSplit(length, cuts, rule))
        assert dim.lengths().tolist() == list(map(len, expected))
        for block, indices in enumerate(expected):
            assert [i for run in dim.runs(block) for i in range(*run)] == indices


@pytest.mark.parametrize("other", [Cut(0, 4), Cut(0, 2, 1001)])
@pytest.mark.parametrize("length", [12_000, 12_007])
def test_what_two_splits_share(length, other):
    splits = DimSplit(length, (Cut(0, 3, 2000),), "balanced"), DimSplit(length, (other,))
    for a, b in (splits, splits[::-1]):
        found = Counter()
        for shared, first, second in zip(*overlay(a, b)):
            found[first, second] += shared
        pairs = itertools.product(enumerate(blocks_of(a)), enumerate(blocks_of(b)))
        assert found == {(i, j): len(set(x) & set(y)) for (i, x), (j, y) in pairs}
