"""Slices, rolls, pads, windows and updates along cut dims, against one device's numbers."""

import numpy as np
import pytest

from planner import Topology
from planner.interop.jax import autoshard
from tests.autoshard.cut_dims import HALOS, laplacian, pooled
from tests.autoshard.devices import (
    SEEDS,
    P,
    check_equal,
    choose_at_random,
    compiled_plan,
    jax,
    mesh_for,
    mesh_of,
)
from tests.autoshard.models import normal

jnp, lax = jax.numpy, jax.lax


def cut_where_even(array):
    """Cut the last two dims, if both axes of every mesh can."""
    is_even = array.ndim > 1 and not any(length % 12 for length in array.shape[-2:])
    return P(*[None] * (array.ndim - 2), "x", "y") if is_even else P()


@pytest.mark.parametrize("seed", [None, *SEEDS])
@pytest.mark.parametrize("name", HALOS)
def test_it_gives_one_devices_numbers(name, seed, monkeypatch):
    if seed is not None:
        choose_at_random(seed, monkeypatch)
    x = normal(24, 24)
    # These lie at the edges of shards, and at those of the array, beside a frame's spare rows.
    odd = x.copy()
    odd[0, 8], odd[11, 23], odd[18, 0] = np.inf, np.nan, -np.inf
    both = np.stack([x, odd]) if name != "loops" else x[None]
    fn, mesh = HALOS[name], mesh_of(x=4, y=3) if seed is None else mesh_for(seed)
    expected = [*map(jax.jit(fn), both)]
    out_specs = jax.tree.map(cut_where_even, expected[0])
    run, _ = compiled_plan(fn, (x,), mesh, P("x", "y"), out_specs)
    check_equal([*map(run, both)], expected)


ROWS_SENT = {
    "roll": (lambda x: jnp.roll(x, 3, 0), 3),
    "shift": (lambda x: jnp.concatenate([jnp.zeros_like(x[:2]), x[:-2]]), 2),
    "stencil": (lambda x: x.at[1:-1, 1:-1].set(laplacian(x)), 2),
    "pooling": (lambda x: pooled(x, lax.max, -np.inf, 5, 1, "SAME"), 4),
    "its gradient": (jax.grad(lambda x: pooled(x, lax.max, -np.inf, 3, 2, "SAME").sum()), 2),
    "convolution": (
        lambda x: lax.conv(x[None, None], jnp.ones((1, 1, 3, 3)), (1, 1), "SAME")[0, 0],
        2,
    ),
    "shift in place": (lambda x: x.at[1:].set(x[:-1]), 1),
    "block": (lambda x: x.at[80:120].set(1), 0),
    "update": (lambda x: lax.dynamic_update_slice(x, jnp.ones((90, 64)), (jnp.int32(7) * 9, 0)), 0),
}


@pytest.mark.parametrize("name", ROWS_SENT)
def test_only_the_halo_is_sent(name):
    fn, rows = ROWS_SENT[name]
    step = autoshard(fn, mesh=mesh_of(x=4), in_specs=P("x"), out_specs=P("x"))
    plan = step.plan(jax.ShapeDtypeStruct((400, 64), "float32"))
    assert not plan.falls_back
    assert plan.traffic_bytes == rows * 64 * 4


def test_a_halo_has_a_time_on_a_topology():
    pins = {"mesh": mesh_of(x=4), "in_specs": P("x"), "out_specs": P("x")}
    step = autoshard(lambda x: jnp.roll(x, 1, 0), **pins, topology=Topology.preset("h100", 1))
    thin, wide = (step.plan(jax.ShapeDtypeStruct((400, n), "float32")) for n in (64, 2**20))
    assert 0 < thin.estimated_seconds < wide.estimated_seconds
    assert (wide.falls_back, wide.traffic_bytes) == (False, 4 * 2**20)
