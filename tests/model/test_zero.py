import numpy as np
import pytest

from planner import PlanError
from planner.backends import Emulator
from planner.checkpoint import load_sharded, save_sharded
from planner.model import Rules, group_sharded, shard_state

RNG = np.random.default_rng(0)
START = {"w1": RNG.normal(size=(5, 7)), "b1": RNG.normal(size=7), "w2": RNG.normal(size=(7, 2))}
START["gain"] = np.array(0.5)
BATCHES = [(RNG.normal(size=(12, 5)), RNG.normal(size=(12, 2))) for _ in range(4)]
MOMENTS = ("moment1", "moment2")


def gradients(p, x, y):
    """Of the mean squared error of gain * tanh(x w1 + b1) w2."""
    hidden = np.tanh(x @ p["w1"] + p["b1"])
    error = 2 * (p["gain"] * hidden @ p["w2"] - y) / len(x)
    inner = p["gain"] * error @ p["w2"].T * (1 - hidden**2)
    found = {"w1": x.T @ inner, "b1": inner.sum(0), "w2": p["gain"] * hidden.T @ error}
    return found | {"gain": np.array((error * (hidden @ p["w2"])).sum())}


def adam(params, grads, state, step):
    """Return new parameters, and update the moments. A large epsilon exposes a wrong scale."""
    new = {}
    for name, grad in grads.items():
        first, second = (state[f"{name}.{moment}"] for moment in MOMENTS)
        first[...], second[...] = 0.9 * first + 0.1 * grad, 0.99 * second + 0.01 * grad**2
        move = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.99**step)) + 0.1)
        new[name] = np.asarray(params[name] - 0.05 * move)
    return new


def zero_moments():
    return {f"{name}.{m}": np.zeros_like(array) for name, array in START.items() for m in MOMENTS}


def sharded(level, ranks):
    layouts = Rules({"mesh": f"dp={ranks}", "tensors": {"*": "R"}}).layouts(START)
    return group_sharded(layouts, level, state_dtype="float64")


def train(zero, params, state, steps):
    """Run steps by nothing but the level's own list of reshards."""
    for step in steps:
        plans, emulator = iter(plan for _, plan in zero.reshards), Emulator()
        whole = params
        if zero.level == "p_g_os":
            whole = [next(plans).run(emulator, params) for _ in ("forward", "backward")][-1]
        parts = zip(*(np.split(array, len(params)) for array in BATCHES[step - 1]))
        grads = next(plans).run(emulator, {r: gradients(whole[r], *b) for r, b in enumerate(parts)})
        mine = params if zero.level == "p_g_os" else next(plans).run(emulator, params)
        params = {rank: adam(mine[rank], grads[rank], state[rank], step) for rank in mine}
        for plan in plans:
            params = plan.run(emulator, params)
    return params


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
@pytest.mark.parametrize(("before", "after"), [(4, 3), (2, 6), (3, 1)])
def test_adam_steps_equal_the_unsharded_ones_across_a_save_and_a_load(
    level, before, after, tmp_path
):
    plain, moments = START, zero_moments()

    def check(zero, params, state):
        for whole, layouts, found in (
            (plain, zero.params, params),
            (moments, zero.optimizer, state),
        ):
            for rank, arrays in shard_state(whole, layouts).items():
                for name, array in arrays.items():
                    np.testing.assert_allclose(found[rank][name], array, rtol=1e-10, strict=True)

    zero = sharded(level, before)
    params, state = shard_state(START, zero.params), shard_state(moments, zero.optimizer)
    for steps in ((1, 2), (3, 4)):
        params = train(zero, params, state, steps)
        for step in steps:
            plain = adam(plain, gradients(plain, *BATCHES[step - 1]), moments, step)
        check(zero, params, state)
        path = tmp_path / f"step-{step}"
        save_sharded(path, {r: params[r] | state[r] for r in params}, zero.params | zero.optimizer)
        zero = sharded(level, after)
        params, state = (
            {rank: load_sharded(path, layouts, rank=rank) for rank in range(after)}
            for layouts in (zero.params, zero.optimizer)
        )


@pytest.mark.parametrize(
    ("level", "per_weight", "passes"),
    [
        ("os", (2, 2, 12 / 4), 2),
        ("os_g", (2, 2 / 4, 12 / 4), 2),
        ("p_g_os", (2 / 4, 2 / 4, 12 / 4), 3),
    ],
)
def test_memory_and_traffic_beside_tensor_parallelism(level, per_weight, passes):
    rules = Rules({"mesh": "dp=4,tp=2", "tensors": {"*": "R,S(0)"}})
    layouts = rules.layouts({"a": ((64, 32), "bf16"), "b": ((6, 64), "bf16")})
    zero = group_sharded(layouts, level, states=("master", "moment1", "moment2"))
    weights = (64 * 32 + 6 * 64) // 2
    assert zero.memory_bytes == dict.fromkeys(range(8), tuple(n * weights for n in per_weight))
    assert sum(plan.busiest_bytes for _, plan in zero.reshards) == passes * 2 * weights * 3 / 4


def test_integer_tensors_have_no_gradient_or_state():
    rules = Rules({"mesh": "dp=2", "tensors": {"*": "R"}})
    zero = group_sharded(rules.layouts({"w": ((4,), "f32"), "ids": ((4,), "int64")}), "p_g_os")
    assert (list(zero.grads), list(zero.optimizer)) == (["w"], ["w.moment1", "w.moment2"])
    assert zero.params["ids"].local_shape(1) == (2,)


@pytest.mark.parametrize(
    ("layout", "options", "reason"),
    [
        ("R", {"level": "3"}, "os, os_g, p_g_os"),
        ("R", {"level": "os", "axis": "data"}, "tensor 'w': the mesh has no axis 'data'"),
        ("S(0)", {"level": "os"}, "must replicate it along 'dp'"),
        ("R", {"level": "os", "states": ["m", "m"]}, "'w.m' needs another name"),
    ],
)
def test_bad_requests_are_refused(layout, options, reason):
    layouts = Rules({"mesh": "dp=2", "tensors": {"*": layout}}).layouts({"w": ((4,), "f32")})
    with pytest.raises(PlanError, match=reason):
        group_sharded(layouts, **options)


def test_shards_are_copies_and_one_rank_can_ask_for_its_own():
    rules = Rules({"mesh": "x=2@3-4", "tensors": {"w*": "S(0)", "*": "R"}})
    own = shard_state(START, rules, rank=4)
    np.testing.assert_array_equal(own["w1"], START["w1"][3:])
    assert not any(np.shares_memory(own[name], START[name]) for name in START)
    assert shard_state(START, rules, rank=0) == {}


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0)])
def test_an_empty_parameter_takes_no_memory_and_goes_through_a_step(level, shape):
    rules, state = Rules({"mesh": "dp=3", "tensors": {"*": "R"}}), {"w": np.zeros(shape)}
    zero = group_sharded(rules.layouts(state), level, axis="dp")
    assert set(zero.memory_bytes.values()) == {(0, 0, 0)}
    owned = zero.reduce_grads.run(Emulator(), shard_state(state, rules))
    gathered = zero.gather_params.run(Emulator(), owned)
    assert [held["w"].shape for held in gathered.values()] == [shape] * 3
