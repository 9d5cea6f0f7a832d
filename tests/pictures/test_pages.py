import re

from placements import parse_layout
from planner import plan_reshard


def test_each_step_is_drawn_in_the_dims_that_it_cuts():
    src = parse_layout("S2,P", mesh="x=2,y=3", shape=(7, 5, 3))
    plan = plan_reshard(src, parse_layout("S0", mesh="z=4@4-7", shape=(7, 5, 3)))
    assert str(plan.steps[0].layout) == "S(2),S(1)"
    drawn = re.findall(r"dim (\d) runs down, dim (\d) runs across", plan._repr_html_())
    assert drawn == [("1", "2")] * 2 + [("0", "1")] * 2
