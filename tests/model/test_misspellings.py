"""A pattern that narrowly misses its tensor is an error, and other unused patterns are not."""

import numpy as np
import pytest

from planner import PlanError
from planner.model import Rules, shard_state

MODULES = ["self_attn.q_proj", "self_attn.q_a_proj", "mlp.down_proj", "mlp.experts.0.w2"]
NAMES = [f"model.layers.{n}.{module}.weight" for n in range(2) for module in MODULES]
MODEL = dict.fromkeys([*NAMES, "lm_head.weight"], np.ones((4, 4), "float32"))


def rules(tensors, **tables):
    return Rules({"mesh": "tp=2", "tensors": tensors} | tables)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((f"*.{it}.weight", "q_proj") for it in ("q_porj", "qproj", "Q_proj", "q-proj", "q_pro")),
        ("*.dwon_proj.weights", "down_proj"),
        ("*.[qk]_prj.weight", "q_proj"),
        ("*down_porj*", "down_proj"),
        ("model.layer.*.mlp.down_proj.weight", "down_proj"),
        ("*.down_proj", "down_proj"),
        *((it, "q_proj") for it in (r".*\.q_proj\.weight", "*/q_proj/weight", "*.attn.q_proj.*")),
        ("*.{up,gate}_proj.weight", "proj"),
        ("model.layers.{layer}.mlp.down_proj.weight", "down_proj"),
        ("model.layers.mlp.down_proj.weight", "down_proj"),
        ("layers.*.down_proj.weight", "down_proj"),
        ("*.lm_head.weight", "lm_head"),
    ],
)
@pytest.mark.parametrize("catch_all", ["*", "*.weight"])
def test_a_misspelt_pattern_is_refused(typed, meant, catch_all):
    with pytest.raises(PlanError, match=f"nearly matches '[^']*{meant}.weight', which would fall"):
        rules({typed: "S(0)", catch_all: "R"}).layouts(MODEL)
    # The tensor's own rule says that it is meant to be whole.
    own = rules({typed: "S(0)", f"*{meant}.weight": "R", catch_all: "R"}).layouts(MODEL)
    assert all(it.local_shape(0) == (4, 4) for it in own.values())


@pytest.mark.parametrize(
    "unused",
    ["*.k_proj.weight", "*.qkv_proj.weight", "*.q_b_proj.weight", "*.w3.weight", "*.bias"]
    + ["*.g_proj.weight", "*.q_proj.qweight"]
    + ["*norm*", "*.up_proj.weight", "model.layers.31.*", "*.shared.*.down_proj.weight"],
)
def test_other_unused_patterns_are_legal(unused):
    layouts = rules({unused: "S(0)", "lm_head.*": "S(0)", "*": "R"}).layouts(MODEL)
    assert [name for name, it in layouts.items() if it.local_shape(0) != (4, 4)] == [
        "lm_head.weight"
    ]


def test_a_pattern_that_a_catch_all_shadows_is_refused():
    with pytest.raises(PlanError, match="never used"):
        rules({"*": "R", "lm_head.weight": "S(0)"}).layout("lm_head.weight", (4, 4))


@pytest.mark.parametrize(
    "key", ["layers.*.mlp.down_porj", "layer.*.mlp.down_proj", "layers.mlp.down_proj"]
)
def test_a_misspelt_tp_plan_is_refused(key):
    plan = {key: "rowwise", "layers.*.self_attn.q_proj": "colwise", "layers.*.mlp.fc": "colwise"}
    with pytest.raises(PlanError, match=r"nearly matches '.*down_proj\.weight'"):
        Rules(plan, sizes="tp=2").layouts(MODEL)
    del plan[key]
    assert Rules(plan, sizes="tp=2").layouts(MODEL)[NAMES[0]].local_shape(0) == (2, 4)


@pytest.mark.parametrize(
    "table",
    [
        {"drop": ["lm_haed.*"]},
        {"cast": {"*.down_prj.*": "bf16"}},
        {"stored": {"*.w2": "*.expert.{expert}.w2.weight"}},
        {"experts": {"axis": "tp", "pattern": "*.exprts.{expert}.*", "count": 2}},
    ],
    ids=lambda table: next(iter(table)),
)
def test_the_other_tables_are_checked_too(table):
    with pytest.raises(PlanError, match="nearly matches"):
        shard_state(MODEL, rules({"*": "R"}, **table))
