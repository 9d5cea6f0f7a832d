"""The syntax for stored forms, on cases whose right answers are written out or plain numpy."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from placements import parse_layout
from placements.regions import cut_out
from planner import PlanError
from planner.backends import Emulator
from planner.model import Rules, plan_model, shard_state
from planner.model.pieces import Piece
from planner.model.rules.patterns import Patterns
from planner.model.stored.both_ways import read_stored
from planner.model.stored.flat import flattened_layout
from tests.support.data import load
from tests.support.stored import assert_same, merged, specs_of

CASES = load("stored_forms")
QKV = ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"]


def arrays(table):
    return {name: np.array(values, "float32") for name, values in table.items()}


def ranks(table):
    return {int(rank): arrays(held) for rank, held in table.items()}


def counting(**shapes):
    """Tensors in which every element differs. A double underscore in a name is a dot."""
    numbers = itertools.count(1)
    return {
        name.replace("__", "."): np.fromiter(numbers, "f4", int(np.prod(shape))).reshape(shape)
        for name, shape in shapes.items()
    }


def moved(held, src, dst):
    return plan_model(merged(held, src), src, dst).run(Emulator(), held)


def test_a_vocabulary_is_padded_again_for_another_tp():
    case = CASES["bridge-469"]
    document = {
        "mesh": "tp=1",
        "sizes": {"vocab": ["vocab_size"], "divisor": ["make_vocab_size_divisible_by"]},
        "tensors": {"*": {"layout": "S(0)", "pad_each": "divisor", "length": "vocab"}},
    }
    src, dst = (Rules(document, sizes={"tp": tp}, config=case["config"]) for tp in (2, 4))
    assert_same(merged(ranks(case["input_tp2"]), src), arrays(case["expected_merged"]))
    assert_same(moved(ranks(case["input_tp2"]), src, dst), ranks(case["expected_tp4"]))


def flat_rules(dp, shapes):
    stored = {"flat": {"of": "*", "flat": "dp", "pad_each": 2}}
    return Rules({"mesh": f"dp={dp}", "tensors": {"*": "R"}, "stored": stored, "shapes": shapes})


def test_flat_partitions_that_lack_some_padding():
    case = CASES["deepspeed-1422"]
    src, dst = (flat_rules(dp, case["param_shapes"]) for dp in (2, 3))
    whole = merged(ranks(case["input_dp2"]), src)
    assert_same(whole, arrays(case["expected_merged"]))
    backwards = dict(reversed(whole.items()))  # the order is that of [shapes]
    assert_same(shard_state(backwards, dst), ranks(case["expected_dp3_in_memory"]))
    assert_same(moved(shard_state(whole, src), src, dst), ranks(case["expected_dp3_in_memory"]))
    short = ranks(case["input_dp2"]) | {1: {"flat": np.zeros(4, "float32")}}
    with pytest.raises(PlanError, match=r"rank 1 has 'flat' as float32\[4\]"):
        merged(short, src)


@pytest.mark.parametrize("layout", ["S(0),S(1)", "S(1),S(0)", "R,S(1)", "R,R"])
def test_a_flat_buffer_that_cuts_inside_rows_meets_cut_and_transposed_tensors(layout):
    whole = counting(a=(5, 7), s=(), b=(4, 3))
    flat = flat_rules(3, {name: array.shape for name, array in whole.items()})
    stored = {"at": {"of": "a", "transpose": True}}
    cut = Rules({"mesh": "x=2,y=2", "tensors": {"s": "R,R", "*": layout}, "stored": stored})
    buffer = np.concatenate([array.ravel() for array in whole.values()])
    parts = {rank: {"flat": part} for rank, part in enumerate(np.split(buffer, 3))}
    assert_same(moved(parts, flat, cut), shard_state(whole, cut))
    assert_same(moved(shard_state(whole, cut), cut, flat), parts)


@pytest.mark.parametrize("text", ["S(2),S(0)", "S(1),S(1)", "S(0),R", "R,S(1,block=2)"])
def test_a_flattened_layout_gives_each_rank_the_same_elements(text):
    layout = parse_layout(text, mesh="x=2,y=3", shape=(4, 7, 3))
    whole, flat = np.arange(84).reshape(layout.shape), flattened_layout(layout)
    for rank in range(6):
        wanted = cut_out(whole, layout.owned(rank)).ravel()
        assert np.array_equal(cut_out(whole.ravel(), flat.owned(rank)), wanted)


def test_stages_that_number_their_layers_from_0():
    case = CASES["nemorl-3259"]
    src = Rules(
        {
            "mesh": case["source"]["mesh"],
            "stages": {"axis": "pp", "layers": case["source"]["layers"]},
            "tensors": {"*": "R"},
            "stored": {"decoder.layers.{local_layer}.*": "decoder.layers.{layer}.*"},
        }
    )
    dst = Rules({"mesh": case["target"]["mesh"], "tensors": {"*": case["target"]["layout"]}})
    assert_same(moved(ranks(case["input"]), src, dst), ranks(case["expected"]))


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_qkv_in_groups_becomes_q_k_v_on_each_rank(tp):
    case = CASES["vllm-46755"]
    stored = {"*.qkv_proj.weight": {"of": QKV, "groups": 4, "parts": [8, 4, 4]}}
    src = Rules({"mesh": "x=1", "tensors": {"*": "R"}, "stored": stored})
    dst = Rules.load(f"vllm:tp={tp}", config=case["config"])
    assert_same(moved({0: arrays(case["input"])}, src, dst), ranks(case[f"expected_tp{tp}"]))


def test_a_stack_of_fused_and_transposed_experts_with_their_biases():
    shapes = {
        f"e__{expert}__{part}__{kind}": shape
        for expert, part in itertools.product(range(3), "gu")
        for kind, shape in (("weight", (4, 5)), ("bias", (4,)))
    }
    whole = counting(**shapes)
    entry = {"of": ["e.{expert}.g.weight", "e.{expert}.u.weight"], "parts": [1, 1]}
    stored = {"gate_up": entry | {"transpose": True}}
    rules = Rules({"mesh": "tp=2", "tensors": {"*": "S(0)"}, "stored": stored})
    held = shard_state(whole, rules)
    for rank, (name, kind) in itertools.product(
        range(2), [("gate_up", "weight"), ("gate_up_bias", "bias")]
    ):
        rows = slice(2 * rank, 2 * rank + 2)
        each = [[whole[f"e.{e}.{part}.{kind}"][rows] for part in "gu"] for e in range(3)]
        assert_same(held[rank][name], np.stack([np.concatenate(it).T for it in each]))
    assert_same(merged(held, rules), whole)


def test_layers_are_stacked_on_each_stage_in_a_v():
    whole = counting(**{f"h__{layer}__w": (2,) for layer in range(4)})
    stages = {"axis": "pp", "vpp": 2, "order": "v"}
    stored = {"w": "h.{layer}.w"}
    rules = Rules({"mesh": "pp=2", "stages": stages, "tensors": {"*": "R"}, "stored": stored})
    wanted = ranks({0: {"w": [[1, 2], [7, 8]]}, 1: {"w": [[3, 4], [5, 6]]}})
    assert_same(shard_state(whole, rules), wanted)
    assert_same(merged(wanted, rules), whole)


def test_experts_go_to_groups_of_ranks_along_several_axes():
    experts = {"axis": ["dp", "tp"], "groups": 4}
    document = {"mesh": "pp=2,dp=2,tp=4", "stages": {"axis": "pp"}, "experts": experts}
    model = {f"h.{n}.experts.{e}.w": ((8,), "f32") for n in range(2) for e in range(5)}
    layouts = Rules(document | {"tensors": {"*": "R,S(0)"}}).layouts(model)
    holders = [layouts[f"h.1.experts.{e}.w"].mesh.process_ids for e in range(5)]
    assert holders == [(8, 9), (8, 9), (10, 11), (12, 13), (14, 15)]
    assert layouts["h.1.experts.4.w"].owned(15) == (((4, 8),),)


def test_block_with_heads_keeps_both_whole():
    def rule(tp):
        entry = {"layout": "S(0)", "heads": 4, "block": 128}
        return Rules({"mesh": f"tp={tp}", "tensors": {"*": entry}}).layout("q", (768, 8))

    assert rule(2).owned(1)[0] == ((384, 768),)
    with pytest.raises(PlanError, match="a cut at 192, inside a block of 128"):
        rule(4)


def fusing(whole, tp=2, **more):
    stored = {"ab.weight": {"of": ["a.weight", "b.weight"], "parts": [2, 1]}}
    document = {"mesh": f"tp={tp}", "tensors": {"*.weight": "S(0)"}, "stored": stored} | more
    rules = Rules(document)
    held = shard_state(whole, rules)
    return held, merged(held, rules)


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [((), (), [37, 38]), ((8,), (4,), [41, 42, 43, 44, 47, 48]), ((4, 1), (2, 1), [39, 40, 42])],
)
def test_scales_for_a_tensor_a_row_or_a_block_are_fused_with_their_weights(a, b, wanted):
    whole = counting(a__weight=(8, 3), b__weight=(4, 3), a__weight_scale=a, b__weight_scale=b)
    held, back = fusing(whole)
    assert held[1]["ab.weight_scale"].ravel().tolist() == wanted
    assert_same(back, whole)


def test_the_scales_of_a_padded_weight_are_padded_too():
    whole = counting(e__weight=(5, 2), e__weight_scale=(5, 1))
    rules = Rules(
        {"mesh": "tp=2", "tensors": {"*.weight": {"layout": "S(0)", "pad": 8, "length": 5}}}
    )
    held = shard_state(whole, rules)
    assert held[1]["e.weight_scale"].tolist() == [[15], [0], [0], [0]]
    assert_same(merged(held, rules), whole)


def test_cast_leaves_quantised_weights_scales_and_integers_and_drop_leaves_out():
    whole = counting(a=(2,), q__weight=(2, 2), q__weight_scale=(), steps=(), cache=(2,))
    whole |= {"q.weight": whole["q.weight"].astype(float8_e4m3fn), "steps": np.array(3)}
    whole["a"] += np.float32(1 / 3)
    rules = Rules({"mesh": "x=1", "tensors": {"*": "R"}, "cast": {"*": "bf16"}, "drop": ["cach*"]})
    wanted = {name: array for name, array in whole.items() if name != "cache"}
    assert_same(shard_state(whole, rules, rank=0), wanted | {"a": whole["a"].astype(bfloat16)})
    with pytest.raises(PlanError, match=r"has 'a' as float32\[2\].* is bfloat16\[2\]"):
        read_stored(specs_of({0: whole}), rules)


AB = {"of": ["a.weight", "b.weight"]}


@pytest.mark.parametrize(
    ("more", "shapes", "reason"),
    [
        ({"cast": {"*": "fp8"}}, {}, "that is quantising"),
        ({"cast": {"*": "int8"}}, {}, "that is quantising"),
        ({"cast": {"a*": "bf16"}, "stored": {"x": AB}}, {}, "one array has one type"),
        ({"stored": {"x": ["a.weight", "c.weight"]}}, {}, "'c.weight', which the model lacks"),
        ({"stored": {"x": AB}}, {"b__weight": (4, 3)}, "cannot be joined along dim 0"),
        ({"stored": {"x": AB | {"groups": 3}}}, {}, "do not make 3 equal groups"),
        ({"stored": {"x": AB}}, {"a__bias": (4,)}, "'b.bias', which the model lacks"),
        ({"stored": {"x": AB}}, {"a__pre_quant_scale": (2,)}, "says where 'a.pre_quant_scale'"),
        (
            {"stored": {"x": AB | {"groups": 2}}},
            {"a__weight_scale": (), "b__weight_scale": ()},
            "groups would mix",
        ),
        (
            {"stored": {"x": AB | {"dim": 1}}},
            {"a__weight_scale": (4,), "b__weight_scale": (4,)},
            "cannot be fused",
        ),
        (
            {"stored": {"x": AB}, "tensors": {"a*": "S(1)", "b*": "R"}},
            {},
            "cut differently",
        ),
        ({"stored": {"x": "e.{expert}"}}, {"e__0": (2,), "e__2": (2,)}, "also needs 'e.1'"),
        ({"stored": {"x": "e.{expert}"}}, {"e__0": (2,), "e__1": (4,)}, "cannot stack"),
        ({"stored": {"b.weight": "a.weight"}}, {}, "two arrays named 'b.weight'"),
        ({"stored": {"x": AB | {"parts": [2, 1]}}}, {}, r"\[4, 4\], which are not as \[2, 1\]"),
        ({"tensors": {"*": {"layout": "R", "pad": 8, "length": 3}}}, {}, "it has 4 rows"),
        ({"tensors": {"*": {"layout": "R", "pad": 10**30}}}, {}, "past the limit"),
        ({"stored": {"*": False}}, {}, "says where 'a.weight' goes"),
        ({"stored": {"x.*": "a.weight"}}, {}, r"as many \*"),
        ({"stored": {"x.{layer}": "a.weight"}}, {}, "every number"),
        ({"stored": {"x.{row}": "a.{row}"}}, {}, "no other wildcard"),
        ({"stored": {"x": {"of": "*", "flat": "tp"}}}, {}, "holds whole tensors"),
        ({"experts": {"axis": "tp", "groups": 3}}, {}, "cannot make 3 equal groups"),
    ],
)
def test_what_would_come_out_wrong_is_refused(more, shapes, reason):
    whole = counting(**{"a__weight": (4, 2), "b__weight": (4, 2)} | shapes)
    tensors = {"*.weight": "S(0)", "*.bias": "S(0)", "e.*": "R"}
    with pytest.raises(PlanError, match=reason):
        shard_state(whole, Rules({"mesh": "tp=2", "tensors": tensors} | more))


def test_parts_of_unknown_lengths_are_not_guessed():
    rules = Rules({"mesh": "x=1", "tensors": {"*": "R"}, "stored": {"x": AB}})
    with pytest.raises(PlanError, match="nothing says how long its parts are"):
        merged({0: counting(x=(6, 2))}, rules)


def test_a_piece_gives_the_strides_of_its_view_in_any_array():
    array = np.arange(240).reshape(4, 6, 10)[::2, :, ::2]
    piece = Piece("t", box=((7, 10), (0, 2)), start=(1, 3, 1), dims=(2, 1))
    offset, strides = piece.strided([stride // 8 for stride in array.strides])
    found = [[offset + i * strides[0] + j * strides[1] for j in range(2)] for i in range(3)]
    assert found == array[1, 3:5, 1:4].T.tolist() == piece.view(array).tolist()


@pytest.mark.parametrize("pattern", ["h.1.*", "h.?.w", "*1*", "h.[1-3].w", "h.[!0].w", "*1.w"])
def test_patterns_that_name_a_layer_tell_layers_apart(pattern):
    patterns = Patterns([pattern, "*"])
    assert [patterns.find(f"h.{n}.w") for n in (40, 1, 40)] == [1, 0, 1]
