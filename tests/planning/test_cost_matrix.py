"""`cost_matrix` against one plan at a time."""

import itertools
import math

import pytest

from placements import parse_layout
from planner import PlanError, Topology, cost_matrix, plan_reshard

TEXTS = [",".join(each) for each in itertools.product(["R", "S0", "S1", "P"], repeat=2)]


def layouts(shape, mesh="x=2,y=4", texts=TEXTS):
    return [parse_layout(text, mesh=mesh, shape=shape) for text in texts]


@pytest.mark.parametrize("topology", [None, Topology.preset("h100", 4)], ids=["bytes", "seconds"])
@pytest.mark.parametrize("shape", [(4096, 4096), (5027, 64)])
def test_each_cost_is_that_of_the_plan(shape, topology):
    srcs, dsts = layouts(shape)[1::4], layouts(shape)[::5]
    figure = "traffic_bytes" if topology is None else "estimated_seconds"
    expected = [
        [getattr(plan_reshard(a, b, topology=topology), figure) for b in dsts] for a in srcs
    ]
    assert cost_matrix(iter(srcs), dsts, topology=topology).tolist() == expected


def test_a_pair_with_no_regular_plan_costs_infinity():
    srcs, dsts = layouts((8,), "x=1", ["R"]), layouts((8,), "x=4", ["S0"])
    assert cost_matrix(srcs, srcs + dsts, ops="regular").tolist() == [[0, math.inf]]
    assert cost_matrix(srcs, dsts).tolist() == [[24]]
    assert cost_matrix([], dsts).shape == (0, 1)


def test_bad_arguments_are_named():
    some = layouts((8, 8))
    with pytest.raises(PlanError, match="srcs must be a list"):
        cost_matrix(some[0], some)
    with pytest.raises(PlanError, match=r"dsts\[1\] must be a Layout"):
        cost_matrix(some, [some[0], "S0"])
    with pytest.raises(PlanError, match="one shape"):
        cost_matrix(some, layouts((8, 4)))
