"""Tensors that describe themselves, as WeightSync sees them, moved on the emulator."""

import itertools
import random

import numpy as np
import pytest

from placements import parse_layout
from planner import PlanError
from planner.backends import Emulator
from planner.model import ModelPlan, Rules
from planner.model.live.copies import Checksum, check_equal
from planner.model.live.held import Held
from planner.model.live.pairing import paired
from planner.model.live.tables import layout_from_regions

RANDOM = np.random.default_rng(0)
STACKS = {
    "h.0.mlp.experts.gate_up_proj": RANDOM.normal(size=(5, 14, 4)).astype("float32"),
    "h.0.mlp.experts.down_proj": RANDOM.normal(size=(5, 4, 7)).astype("float32"),
}
EXPERTS = {
    f"h.0.mlp.experts.{number}.{part}_proj.weight": matrix
    for number, (both, down) in enumerate(zip(*STACKS.values()))
    for part, matrix in (("gate", both[:7]), ("up", both[7:]), ("down", down))
}


def cut(model, *layouts, dtype="float32"):
    """Return the ranks' reports and their shards, under pairs of a mesh and a layout."""
    reports, shards = {}, {}
    for (mesh, text), (name, whole) in itertools.product(layouts, model.items()):
        layout = parse_layout(text, mesh=mesh, shape=whole.shape, dtype=dtype)
        for rank in layout.mesh.rank_ids:
            region = layout.owned(rank)
            indices = [[i for run in runs for i in range(*run)] for runs in region]
            shard = shards.setdefault(rank, {})[name] = whole[np.ix_(*indices)].astype(dtype)
            held = Held(shard.shape, shard.dtype, whole.shape, region, text)
            reports.setdefault(rank, {})[name] = held
    return reports, {r: {n: it for n, it in own.items() if it.size} for r, own in shards.items()}


def moved(before, after, limit=2**20):
    plan = ModelPlan(paired(before[0], after[0], None, None, {}), None, limit)
    emulator = Emulator()
    found = plan.run(emulator, {rank: own for rank, own in before[1].items() if own})
    expected = {rank: own for rank, own in after[1].items() if own}
    np.testing.assert_equal(found, expected)
    assert sum(sum(step.values()) for step in emulator.sent_bytes) == plan.total_bytes
    return plan


@pytest.mark.parametrize(
    "layout",
    [
        ("x=4", "S(0)"),
        ("x=3", "S(1)"),
        ("x=2,y=2", "S(0),S(2)"),
        ("x=2,y=3", "R,S(1,block=2)"),
    ],
    ids=str,
)
def test_stacked_experts_meet_single_ones_however_they_are_cut(layout):
    stacks, experts = cut(STACKS, layout), cut(EXPERTS, ("x=2@2-3", "S(1)"))
    moved(stacks, experts)
    moved(experts, stacks, limit=256)


def test_a_tensor_travels_in_the_narrower_type():
    model = {"w": np.arange(48).reshape(6, 8)}
    for held, wanted in itertools.permutations(["float16", "float32", "float64"], 2):
        before = cut(model, ("x=2", "S(0)"), dtype=held)
        plan = moved(before, cut(model, ("x=3@2-4", "R"), dtype=wanted))
        sizes = np.dtype(held).itemsize, np.dtype(wanted).itemsize
        assert plan.total_bytes == 3 * 48 * min(sizes)
        assert (plan.source_bytes[0], plan.target_bytes[4]) == (24 * sizes[0], 48 * sizes[1])


@pytest.mark.parametrize(
    ("held", "wanted", "fits", "too_large"),
    [("float32", "float16", 65519, 65520), ("float32", "bfloat16", 3.39e38, 3.4e38)],
)
def test_a_cast_that_overflows_is_refused(held, wanted, fits, too_large):
    def move(value):
        model = {"a": np.ones(4), "w": np.array([1, np.inf, -np.inf, -value])}
        before = cut(model, ("x=2", "S(0)"), dtype=held)
        with np.errstate(over="ignore"):
            moved(before, cut(model, ("x=1@2", "R"), dtype=wanted))

    move(fits)
    with pytest.raises(PlanError, match=f"'w' has values beyond .* {wanted} would make infinite"):
        move(too_large)


@pytest.mark.parametrize("form", ["shards", "wholes"])
@pytest.mark.parametrize("change", [0, 1])
def test_a_head_that_the_rules_tie_is_compared_with_the_embedding(form, change):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    model = {embedding: np.arange(256).reshape(128, 2), head: np.arange(256).reshape(128, 2)}
    model[head][99, 1] += change
    (reports, shards), target = cut(model, ("x=2", "S(0)")), {embedding: model[embedding]}
    if form == "shards":
        plain = Held.plain((64, 2), np.dtype("float32"))
        reports = {rank: dict.fromkeys(model, plain) for rank in reports}
    sizes = {"vocab_size": 128, "num_hidden_layers": 1, "tie_word_embeddings": True}
    rules = Rules.load("vllm:tp=2" if form == "shards" else "vllm", config=sizes)
    copies = paired(reports, cut(target, ("x=1", "R"))[0], rules, None, {}).copies
    found = [
        [
            Checksum(it.tensor, it.box, it.array, it.piece.view(own[it.array])[it.index].tobytes())
            for it in copies.cells(rank, copies.names)
        ]
        for rank, own in shards.items()
    ]
    assert [{it.array for it in own} for own in found] == [{embedding, head}] * 2
    if change:
        with pytest.raises(PlanError, match=f"rank 1's '{head}' differ"):
            check_equal(found)
    else:
        check_equal(found)


def test_two_engines_that_are_cut_differently_are_both_filled():
    moved(cut(EXPERTS, ("x=2", "S(0)")), cut(STACKS, ("x=2@1-2", "S(1)"), ("x=3@3-5", "S(0)")))


def test_a_source_needs_one_whole_copy_and_a_target_all():
    before, after = (cut(STACKS, ("x=2,y=2", "R,S(0)")) for _ in range(2))
    del before[0][3], before[1][3]
    moved(before, after)
    with pytest.raises(PlanError, match=r"target's shards of .* do not make up whole copies"):
        moved(after, before)
    del before[0][1]
    with pytest.raises(PlanError, match=r"source's shards of .* do not make up whole copies"):
        moved(before, after)


def test_rules_with_addends_are_refused():
    side = {rank: {"w": Held.plain((4,), np.dtype("float32"))} for rank in range(2)}
    addends, copies = (Rules({"mesh": "x=2", "tensors": {"*": text}}) for text in "PR")
    for rules in [(addends, copies), (copies, addends)]:
        with pytest.raises(PlanError, match="as addends"):
            paired(side, side, *rules, {})


def test_a_flat_buffer_that_cuts_rows_is_filled_from_shards():
    model = {"a": np.arange(15).reshape(3, 5), "b": np.arange(20, 28).reshape(2, 4)}
    table = {"mesh": "x=2", "tensors": {"*": "R"}, "stored": {"all": {"of": "*", "flat": "x"}}}
    reports, shards = cut(model, ("x=2", "S(1)"))
    buffers = {rank: {"all": Held.plain((12,), np.dtype("float32"))} for rank in range(2)}
    plan = ModelPlan(paired(reports, buffers, None, Rules(table), {}), None, 2**20)
    found = plan.run(Emulator(), shards)
    assert [*found[0]["all"], *found[1]["all"]] == [*range(15), *range(20, 28), 0]


def test_any_dealing_of_rows_has_a_layout():
    for seed in range(30):
        owners = random.Random(seed).choices([7, 2, 5], k=12)
        regions, end = {}, 0
        for rank, run in itertools.groupby(owners):
            start, end = end, end + len(list(run))
            regions[rank] = ((*regions.get(rank, ((),))[0], (start, end)),)
        layout = layout_from_regions((12,), np.dtype("int8"), regions, all_ranks=True)
        for rank in regions:
            rows = [row for run in layout.owned(rank)[0] for row in range(*run)]
            assert rows == [row for row, owner in enumerate(owners) if owner == rank]
