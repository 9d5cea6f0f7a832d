"""What `infer` chooses, what it refuses, and rules of one's own."""

import numpy as np
import pytest

from placements import parse_layout
from planner import PlanError, Topology
from planner.einsum import plan_einsum
from planner.ops import Call, Linear, families, infer, register, rule

H100 = Topology.preset("h100")


def on(text, *shape, mesh="tp=4", dtype="float32"):
    return parse_layout(text, mesh=mesh, shape=shape, dtype=dtype)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (("reshape", on("S(2)", 8, 128, 4096), (8, 128, 32, 128)), "S(2)"),
        (("reshape", on("S(1)", 3, 8), -1), "S(0,factor=3)"),
        (("reshape", on("S(0,factor=3)", 24), (3, 8)), "S(1)"),
        (("reshape", on("S(0)", 7, 3), 21), "S(0)"),
        (("reshape", on("S(0); sizes=0:9/3/0/9", 21), (7, 3)), "S(0); sizes=0:3/1/0/3"),
        (("getitem", on("S(0)", 8, 2), slice(1, 5)), "S(0); sizes=0:1/2/1/0"),
        (("getitem", on("S(0)", 24), slice(1, None, 2)), "S(0)"),
        (("add", on("P(sum)", 8), on("R", 8)), "P(sum)"),
        (("add", on("P(avg)", 8), 1), "P(avg)"),
        (("max", on("S(0)", 3, 8), 0), "P(max)"),
        ((np.take, on("S(0)", 1001, 8), [[1, 2]], 0), "P(sum)"),
        (("concatenate", [on("S(0)", 8, 2), on("R", 8, 3)], 1), "S(0)"),
        (("attention", on("S(1)", 2, 8, 4), on("R", 2, 8, 4), on("R", 1, 8, 4)), "S(1)"),
    ],
)
def test_ops_that_need_no_traffic(call, result):
    got = infer(*call)
    assert (got.traffic_bytes, got.layouts) == (0, (on(result, *got.layouts[0].shape),))


def test_partials_of_two_kinds_do_not_pass_together():
    assert infer("add", on("P(sum)", 8), 1).traffic_bytes
    assert infer("sum", on("S(0),P(max)", 8, mesh="x=2,y=2")).traffic_bytes


def test_dst_infers_backwards():
    got = infer("reshape", on("R", 8, 64), (8, 4, 16), dst="S(1)")
    assert got.inputs[0].dst == on("S(1)", 8, 64) and not got.outputs[0].steps
    halves = infer("split", on("R", 8, 8), 2, dst=["S(1)", None])
    assert halves.layouts == (on("S(1)", 4, 8),) * 2


def test_megatrons_output_projection_is_not_repeated_on_every_rank():
    x = on("S(2)", 4, 4096, 4096, mesh="tp=8", dtype="bf16")
    w = on("S(0)", 4096, 4096, mesh="tp=8", dtype="bf16")
    whole = 2 * 4 * 4096**3
    links_only = plan_einsum("bsh,hd->bsd", x, w, dst="R", topology=Topology(H100.links, units=[8]))
    assert (links_only.flops, links_only.compute_seconds) == (whole, None)
    for got in (
        plan_einsum("bsh,hd->bsd", x, w, dst="R", topology=H100),
        infer("matmul", x, w, dst="R", topology=H100),
    ):
        assert got.flops == whole // 8
        assert got.compute_seconds == pytest.approx(whole / 8 / 989e12)
        total = got.estimated_seconds + got.compute_seconds
        assert total < links_only.estimated_seconds + whole / 989e12


def test_an_elementwise_op_is_not_cut_to_save_arithmetic():
    assert infer("exp", on("R", 4096, 4096), topology=H100).layouts == (on("R", 4096, 4096),)


def test_max_memory_keeps_the_logits_cut():
    x = on("S(2)", 8, 8192, 4096, mesh="tp=8", dtype="bf16")
    w = on("S(0)", 4096, 128256, mesh="tp=8", dtype="bf16")
    assert plan_einsum("bsh,hv->bsv", x, w).memory_bytes > 15.6 * 2**30
    for got in (
        plan_einsum("bsh,hv->bsv", x, w, max_memory="4GiB"),
        infer("matmul", x, w, max_memory=2**32),
    ):
        assert got.memory_bytes == x.nbytes + w.nbytes // 8 + 8 * 8192 * 128256 * 2 // 8
    with pytest.raises(PlanError, match=rf"need at least .* \({got.memory_bytes} bytes\)"):
        infer("matmul", x, w, max_memory=got.memory_bytes - 1)


def test_a_rule_of_ones_own(monkeypatch):
    monkeypatch.setitem(rule.RULES, "diff", None)  # so that it is gone after the test

    def diff(x):
        shape = (*x.shape[:-1], x.shape[-1] - 1)
        factors = families.along([x.shape], [shape], [x.ndim - 1], [Linear((0,))])
        return Call([x], factors, lambda place, array: np.diff(array))

    with pytest.raises(PlanError, match="replace=True"):
        register("diff")(diff)
    register("diff", replace=True)(diff)
    got = infer(np.diff, on("S(1)", 4, 8))
    assert got.layouts == (on("S(0)", 4, 7),) and "all_to_all" in str(got)
    assert got.compute(0, np.arange(8, dtype="float32")[None])[0].tolist() == [[1] * 7]


X = on("S(0)", 4, 6)


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        (("sofmax", X), {}, "did you mean 'softmax'"),
        (("sum", X), {"axis": 2}, "axis 2 is out of bounds"),
        (("sum", X), {"where": True}, "unexpected keyword argument 'where'"),
        (("add", X, on("R", 5)), {}, "do not broadcast"),
        (("add", X, "one"), {}, "expected a tensor"),
        (("add", 1, 2), {}, "at least one operand"),
        (("reshape", X, (5, -1)), {}, "cannot reshape"),
        (("concatenate", [X, on("R", 4, 1)]), {}, "may differ only in dim 0"),
        (("take", X, [0.5]), {}, "must be integers"),
        (("getitem", X, 4), {}, "out of bounds"),
        (("split", X, 3), {}, "equal sections"),
        (("max", on("R", 0)), {}, "no elements"),
        (("split", X, 2), {"dst": ["R"]}, "one for each of the 2"),
        (("exp", X), {"max_memory": "lots"}, "not a size"),
    ],
)
def test_bad_calls(call, options, words):
    with pytest.raises(PlanError, match=words):
        infer(*call, **options)


@pytest.mark.parametrize(
    ("op", "other"),
    [("multiply", np.inf), ("divide", 0), ("divide", np.float32([1, 0])), ("matmul", [1, np.inf])],
)
def test_a_partial_is_reduced_before_it_meets_a_known_inf(op, other):
    addends = on("P(sum)", 2, dtype="float64")
    assert not infer(op, addends, other).inputs[0].dst.partial_status
    assert infer(op, addends, np.ones_like(other)).inputs[0].dst == addends


def test_compute_refuses_to_turn_an_addend_into_nan():
    addends, whole = on("P(sum)", 2), on("R", 2)
    for plan in (infer("multiply", addends, whole), plan_einsum("i,i->i", addends, whole)):
        with pytest.raises(PlanError, match="may not add up"):
            plan.compute(0, np.float32([0, 1]), np.float32([np.inf, 2]))
        found = plan.compute(0, np.float32([np.inf, 1]), np.float32([2, np.nan]))
        np.testing.assert_array_equal(np.ravel(found), [np.inf, np.nan])
