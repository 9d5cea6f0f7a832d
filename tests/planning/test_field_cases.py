import pytest

from planner import plan_reshard
from tests.support import checks, data

CASES = {case["id"]: case for case in data.load("field_cases")["cases"]}


@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=pytest.mark.thorough) if it.endswith("-big") else it for it in CASES],
)
def test_runs_right(name):
    plan = plan_reshard(*data.small_field_pair(CASES[name]))
    checks.check_run(plan)


@pytest.mark.parametrize("name", CASES)
def test_full_size_plan_is_near_the_floor(name):
    plan = plan_reshard(*data.field_pair(CASES[name]))
    assert not plan.stopped_early
    assert plan.floor_bytes <= plan.traffic_bytes
    if not plan.dst.partial_status:
        assert plan.traffic_bytes <= 2 * plan.floor_bytes


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("torch-132751-2d", ["permute"]),
        ("torch-131210", ["all_to_all"]),
        ("torch-165712-1", ["permute"]),
        ("torch-165712-2", ["permute"]),
        ("autoparallel-109", ["reduce_scatter"]),
        ("torch-172610-big", ["reduce_scatter"]),
        ("torch-191828", ["to_partial"]),
        ("torch-172041", ["all_reduce", "to_partial"]),
        ("paddle-62611", ["reduce_scatter"]),
        ("paddle-67756", ["all_gather"]),
        ("oneflow-6292", ["slice"]),
        ("heat-1932", ["all_to_all"]),
        ("verl-7612", ["slice"]),
    ],
)
def test_takes_the_steps_that_the_report_asks_for(name, kinds):
    assert [step.kind for step in plan_reshard(*data.field_pair(CASES[name])).steps] == kinds


def test_uneven_rows_are_gathered_one_axis_at_a_time():
    """Rows of 12 B are cut 2/1/1/1. In one gather rank 0 sends 6 rows; in two, 2 and then 3."""
    plan = plan_reshard(*data.field_pair(CASES["torch-194457"]))
    steps = [(step.kind, step.traffic_bytes) for step in plan.steps]
    assert steps == [("all_gather", 24), ("all_gather", 36)]
