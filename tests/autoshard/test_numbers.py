"""`autoshard` against the same function on one device."""

import functools
import os
import random

import numpy as np
import pytest

from planner.graph import choose
from planner.interop.jax import autoshard
from tests.autoshard.devices import P, check_equal, jax, mesh_of
from tests.autoshard.models import MODELS, normal

# To try more choices than a check has time for, set this to their number.
SEEDS = range(int(os.environ.get("RESHARD_RANDOM_PLANS", 1)))


@functools.cache
def on_one_device(name):
    fn, args, *_ = MODELS[name]()
    return jax.jit(fn)(*args)


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_one_devices_numbers(name):
    fn, args, in_specs, out_specs = MODELS[name]()
    step = autoshard(fn, mesh=mesh_of(x=2, y=3), in_specs=in_specs, out_specs=out_specs)
    check_equal(step(*args), on_one_device(name))
    assert ("no rule, and run replicated" in str(step.plan(*args))) == ("no_rule" in name)


def choose_at_random(seed, monkeypatch):
    """The best plans use few of the strategies and moves. Random ones reach the rest."""
    rng = random.Random(seed)

    def any_choice(problem):
        return {node: rng.randrange(len(costs)) for node, costs in problem.own.items()}, 0

    monkeypatch.setattr(choose, "cheapest", any_choice)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_so_does_any_other_choice_of_layouts(name, seed, monkeypatch):
    choose_at_random(seed, monkeypatch)
    fn, args, in_specs, out_specs = MODELS[name]()
    mesh = [mesh_of(y=2, x=2), mesh_of(x=2, z=2, y=3), mesh_of(y=3, z=1, x=4)][seed % 3]
    step = autoshard(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    check_equal(step(*args), on_one_device(name))


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_an_axis_is_split_for_fewer_heads_than_ranks(seed, monkeypatch):
    def fn(x):
        heads = x.reshape(12, 2, 12)
        return (jax.numpy.sin(heads * heads.max(0)) + heads.sum(0)).reshape(12, 24)

    if seed is not None:
        choose_at_random(seed, monkeypatch)
    x, spec = normal(12, 24), P(None, "y")
    step = autoshard(fn, mesh=mesh_of(x=2, y=6), in_specs=spec, out_specs=spec)
    check_equal(step(x), fn(x))
    assert (step.plan(x).traffic_bytes == 0) == (seed is None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_maximum_over_ranks_keeps_a_nan(dtype):
    x = jax.numpy.array(normal(6, 12), dtype).at[0, 5].set(float("nan")).at[1, 7].set(-float("inf"))
    x = x.at[2].set(-abs(x[2]))
    step = autoshard(
        lambda x: (x.max(1), x.min(1)), mesh=mesh_of(x=4), in_specs=(P(None, "x"),), out_specs=P()
    )
    rows = np.asarray(x, "float32")
    np.testing.assert_array_equal(np.array(step(x), "float32"), [rows.max(1), rows.min(1)])


def test_a_loop_under_vmap_stops_for_each_example():
    def doubled(x, limit):
        return jax.lax.while_loop(lambda it: it.sum() < limit, lambda it: it * 2, x)

    step = autoshard(jax.vmap(doubled), mesh=mesh_of(x=4), in_specs=P("x"), out_specs=P("x"))
    found = step(np.ones((4, 2), "float32"), np.array([0, 3, 9, 100], "float32"))
    assert found.tolist() == [[1, 1], [2, 2], [8, 8], [64, 64]]
    assert "no rule" not in str(step.plan(np.ones((4, 2), "float32"), np.ones(4, "float32")))
