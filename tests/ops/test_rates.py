"""A topology's rate of arithmetic."""

import pytest

from planner import Link, PlanError, Topology

LINKS = [Link(latency_s=0, bytes_per_s=1e9)]


def test_a_dtype_gets_its_own_rate_or_the_default_or_the_slowest():
    assert Topology(LINKS).flops_for("float32") is None
    assert Topology(LINKS, flops_per_s=5e12).flops_for("int8") == 5e12
    assert Topology(LINKS, flops_per_s={"bf16": 9, "default": 12}).flops_for("int8") == 12
    h100 = Topology.preset("h100")
    assert (h100.flops_for("bf16"), h100.flops_for("complex64")) == (989e12, 67e12)


def test_a_file_keeps_the_rates(tmp_path):
    (path := tmp_path / "ours.toml").write_text(Topology.preset("b200").to_toml())
    assert Topology.load(path).flops_for("float8_e4m3fn") == 4.5e15


@pytest.mark.parametrize("bad", [0, True, "fast", [1], float("nan"), {"f33": 1}, {"bf16": None}])
def test_bad_rates_are_refused(bad):
    with pytest.raises(PlanError, match="flops_per_s"):
        Topology(LINKS, flops_per_s=bad)
