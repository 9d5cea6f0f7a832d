"""torch's strided shards, pasted or emitted, mean what they do in FSDP2: 13 rows on dp=3, tp=2."""

import pytest

from placements import PlacementError, parse_layout
from planner.emit import pair_code
from planner.model import Rules

FSDP2 = [[6], [11, 12]]
TO_THE_LETTER = [[6, 11], [12]]
PLACEMENTS = "(_StridedShard(dim=0, sf=2), Shard(dim=0))"


def parsed(text):
    return parse_layout(text, mesh="dp=3,tp=2", shape=(13, 4))


def last_rows(layout):
    return [[row for run in layout.owned(rank)[0] for row in range(*run)] for rank in (4, 5)]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("_S(0,2)S(0)", FSDP2),
        (PLACEMENTS, FSDP2),
        ("Spec(f32[13, 4](_S(0, 2)S(0)))", FSDP2),
        (f"DTensorSpec(placements={PLACEMENTS})", FSDP2),
        (
            f"DTensorSpec(placements={PLACEMENTS}, use_strided_shard_as_shard_order=False)",
            TO_THE_LETTER,
        ),
        ("_S(0,2),S(0)", TO_THE_LETTER),
        ("[StridedShard(0, split_factor=2), Shard(0)]", TO_THE_LETTER),
    ],
)
def test_whose_text_it_is_decides(text, rows):
    layout = parsed(text)
    assert last_rows(layout) == last_rows(parsed(str(layout))) == rows


def test_a_rules_file_is_read_to_the_letter():
    rules = Rules({"mesh": "dp=3,tp=2", "tensors": {"w": PLACEMENTS}})
    assert last_rows(rules.layout("w", (13, 4))) == TO_THE_LETTER


def test_emitted_code_is_what_fsdp2_writes():
    code = pair_code("torch", parsed("S(0,order=1),S(0,order=0)"), parsed("R,R"))
    assert "src = [_StridedShard(0, split_factor=2), Shard(0)]" in code
    with pytest.raises(PlacementError, match="cannot express"):
        pair_code("torch", parsed("_S(0,2),S(0)"), parsed("R,R"))


@pytest.mark.parametrize(("block", "columns"), [(8, ((0, 8),)), (4, ((0, 4), (8, 10)))])
def test_a_block_size_on_another_dim_is_kept(block, columns):
    text = f"_StridedShard(0, sf=2), Shard(0), Shard(1, block_size={block})"
    layout = parse_layout(text, mesh="dp=3,tp=2,z=2", shape=(13, 10))
    assert layout.owned(10) == (((11, 13),), columns)
