"""Model plans between stored forms, against what vLLM and Megatron were recorded to hold."""

import numpy as np
import pytest

from planner.backends import Emulator
from planner.model import Rules, plan_model
from tests.support.engines import ENGINES, recording


@pytest.mark.parametrize("name", ENGINES)
def test_a_plan_makes_the_recorded_ranks_and_takes_them_back(name):
    text, config, model, ranks = recording(name)
    engine, whole = Rules.load(text, config=config), Rules({"mesh": "x=1", "tensors": {"*": "R"}})
    plan = plan_model(model, whole, engine, max_scratch=2048)
    loaded = {r: {n: it for n, it in own.items() if ".attn." not in n} for r, own in ranks.items()}
    out = {r: {n: np.ones_like(it) for n, it in own.items()} for r, own in loaded.items()}
    plan.run(Emulator(), {0: model}, out=out)
    for rank, arrays in loaded.items():
        assert all(out[rank][key].tobytes() == it.tobytes() for key, it in arrays.items())
        assert plan.target_bytes[rank] == sum(it.nbytes for it in arrays.values())
    back = plan_model(model, engine, whole).run(Emulator(), ranks)[0]
    assert all(back[key].tobytes() == it.tobytes() for key, it in model.items())


def rules(mesh, layout, cast=None):
    return Rules({"mesh": mesh, "tensors": {"*": layout}} | ({"cast": {"*": cast}} if cast else {}))


def test_a_cast_is_on_the_side_where_fewer_bytes_travel():
    whole = np.arange(24, dtype="float32").reshape(4, 6) / 7
    wide, narrow = rules("x=1", "R"), rules("x=2@1-2", "S(1)", "float16")
    halves = {1 + at: {"w": it} for at, it in enumerate(np.hsplit(whole.astype("float16"), 2))}
    there, back = plan_model({"w": whole}, wide, narrow), plan_model({"w": whole}, narrow, wide)
    assert there.total_bytes == back.total_bytes == 48
    np.testing.assert_equal(there.run(Emulator(), {0: {"w": whole}}), halves)
    found = back.run(Emulator(), halves)[0]["w"]
    assert found.dtype == np.float32 and (found == whole.astype("float16")).all()


def test_addends_are_summed_before_they_are_cast():
    addends = {0: {"w": np.float32([2049, 1])}, 1: {"w": np.float32([1, 2049])}}
    plan = plan_model(addends[0], rules("x=2", "P"), rules("x=2", "R", "float16"))
    assert plan.run(Emulator(), addends)[1]["w"].tolist() == [2050, 2050]
