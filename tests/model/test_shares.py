"""Targets that ask for any boxes, against slices of the whole tensor."""

import pickle
import random

import numpy as np
import pytest

from planner import PlanError
from planner.backends import Emulator
from planner.model.live.messages import decoded, encoded
from planner.model.live.shares import Holdings
from planner.model.pieces import Piece, StoredArray
from planner.model.plans.value import ModelPlan

WHOLE = np.arange(63, dtype="float32").reshape(9, 7)
SPECS = {"w": (WHOLE.shape, WHOLE.dtype)}


def array_of(name, box, dtype=WHOLE.dtype, tensor="w"):
    shape = tuple([high - low for low, high in box])
    return StoredArray(name, shape, np.dtype(dtype), (Piece(tensor, box, (0, 0), (0, 1)),))


def values_of(arrays):
    def part(array):
        return WHOLE[tuple(slice(*run) for run in array.pieces[0].box)].astype(array.dtype)

    return {rank: {it.name: part(it) for it in own} for rank, own in arrays.items()}


@pytest.mark.parametrize("seed", range(25))
def test_each_rank_gets_the_boxes_that_it_asks_for(seed):
    rng = random.Random(seed)

    def any_array(name):
        box = tuple([tuple(sorted(rng.sample(range(it + 1), 2))) for it in WHOLE.shape])
        return array_of(name, box, rng.choice(["float32", "float16"]), rng.choice(["w", "tied"]))

    # As under FSDP1, the ranks meet in the middle of a row.
    row, column = rng.randrange(1, 8), rng.randrange(1, 7)
    held = {
        0: [array_of("a", ((0, row), (0, 7))), array_of("b", ((row, row + 1), (0, column)))],
        1: [array_of("a", ((row, row + 1), (column, 7))), array_of("b", ((row + 1, 9), (0, 7)))],
    }
    wanted = {rank: [any_array(name) for name in "xy"] for rank in (2, 3, 4)}
    shares = Holdings(held, SPECS, {"tied": "w"}).shares(wanted)
    shares = {rank: decoded(encoded(share)) for rank, share in shares.items()}
    plans = [ModelPlan(share.ends(rank), None, 2**20) for rank, share in shares.items()]
    assert len({plan.digest for plan in plans}) == 1

    ends = shares[0].ends(0)  # the emulator needs every rank's arrays in one plan
    ends.src._own = {rank: share.sources for rank, share in shares.items()}
    ends.dst._own = {rank: share.targets for rank, share in shares.items()}
    sources = values_of(held)
    given = {r: {it.name: sources[r][it.name] for it in shares[r].sources} for r in held}
    found = ModelPlan(ends, None, 2**20).run(Emulator(), {r: it for r, it in given.items() if it})
    np.testing.assert_equal({rank: found[rank] for rank in wanted}, values_of(wanted))


def test_a_box_that_no_rank_holds_is_named():
    holdings = Holdings({0: [array_of("a", ((0, 4), (0, 7)))]}, SPECS, {})
    with pytest.raises(PlanError, match=r"holds w\[4:6, 0:7\]"):
        holdings.shares({1: [array_of("x", ((2, 6), (0, 7)))]})


@pytest.mark.parametrize(
    "data",
    [pickle.dumps([1]), b"", b'{"$Piece":[1]}', b'{"$dtype":"object"}', b"[" * 10**5],
    ids=range(5),
)
def test_what_is_no_message_is_refused(data):
    with pytest.raises(PlanError, match="cannot be read"):
        decoded(data)
