"""The factors of the common families, against numpy."""

import itertools
import math

import numpy as np
import pytest

from planner.errors import PlanError
from planner.ops import families
from planner.ops.factors import Factor, OpFactors

SHAPES = [
    s for n in (1, 2, 3) for s in itertools.product(range(1, 37), repeat=n) if math.prod(s) == 36
]


def index_along(op, dims, at):
    """Return, for each element in row-major order, its index in factor `at`."""
    flat = [factor for dim in dims for factor in dim]
    return np.indices([op.factors[factor].length for factor in flat])[flat.index(at)].ravel()


def test_a_factor_of_a_reshape_picks_the_same_elements_on_both_sides():
    for shape, to in itertools.product(SHAPES, repeat=2):
        op = families.reshape(shape, to)
        assert (op.operand_shapes, op.result_shapes) == ((shape,), (to,))
        for at, factor in enumerate(op.factors):
            if not factor.whole:
                before, after = (index_along(op, side[0], at) for side in (op.operands, op.results))
                assert (before == after).all(), (shape, to)


def test_a_scatter_sums_over_its_indices_and_a_gather_over_its_rows():
    how = {"indexed": [0], "from_table": {1: 1}, "from_indices": {0: 0}}
    for family, summed in ((families.gather, 100), (families.scatter_add, 8)):
        op = family((100, 4), (8,), (8, 4), **how)
        assert [factor.length for factor in op.factors if factor.reduced] == [summed]


def test_a_factor_may_not_vanish():
    with pytest.raises(PlanError, match="must be reduced or stay whole"):
        OpFactors((Factor(4),), (((0,),),), ((),))
