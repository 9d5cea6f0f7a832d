import re

import pytest

from placements import parse_layout
from planner import PlanError, plan_reshard
from tests.support import checks

PAIRS = [("S0,S1", "S1,S0"), ("P,P", "R,R"), ("S0,P", "R,S1"), ("S0,S0", "P,S1"), ("_S(0,3)", "S1")]


def ends(src, dst, shape):
    return [parse_layout(text, mesh="x=2,y=2", shape=shape, dtype="bf16") for text in (src, dst)]


@pytest.mark.parametrize(("src", "dst"), PAIRS)
def test_the_least_limit_is_named_and_can_be_met(src, dst):
    pair = ends(src, dst, (7, 6))
    with pytest.raises(PlanError, match="cannot be met") as refusal:
        plan_reshard(*pair, max_scratch=0)
    least = int(re.search(r"least that can is (\d+)", str(refusal.value))[1])
    with pytest.raises(PlanError):
        plan_reshard(*pair, max_scratch=least - 1)
    plan, whole = plan_reshard(*pair, max_scratch=least), plan_reshard(*pair)
    assert plan.scratch_bytes == least and plan.rounds > 1 and plan.steps == whole.steps
    results, expected = checks.check_run(plan, strided=True), checks.check_run(whole)
    assert all(results[rank].tobytes() == expected[rank].tobytes() for rank in expected)
    checks.check_figures(plan)


def test_a_limit_that_already_holds_changes_nothing():
    pair = ends("S0,S1", "S1,S0", (64, 64))
    assert plan_reshard(*pair, max_scratch="1GiB") == plan_reshard(*pair)
