"""`autoshard` against the same function on one device."""

import functools

import numpy as np
import pytest

from planner.interop.jax import autoshard
from planner.interop.jax.rules import ragged
from planner.interop.jax.rules.draws import part_of_draw
from tests.autoshard.devices import (
    SEEDS,
    P,
    check_equal,
    choose_at_random,
    jax,
    mesh_for,
    mesh_of,
    run_plan,
)
from tests.autoshard.models import MODELS, normal


@functools.cache
def on_one_device(name):
    fn, args, *_ = MODELS[name]()
    return jax.jit(fn)(*args)


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_one_devices_numbers(name):
    fn, args, in_specs, out_specs = MODELS[name]()
    found, _ = run_plan(fn, args, mesh_of(x=2, y=3), in_specs, out_specs)
    check_equal(found, on_one_device(name))


def test_the_plan_names_what_has_no_rule():
    fn, args, in_specs, out_specs = MODELS["primitives_with_no_rule"]()
    step = autoshard(fn, mesh=mesh_of(x=2, y=3), in_specs=in_specs, out_specs=out_specs)
    assert "no rule, and run replicated: random_bits, fft\n" in f"{step.plan(*args)}\n"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MODELS)
def test_so_does_any_other_choice_of_layouts(name, seed, monkeypatch):
    choose_at_random(seed, monkeypatch)
    fn, args, in_specs, out_specs = MODELS[name]()
    found, _ = run_plan(fn, args, mesh_for(seed), in_specs, out_specs)
    check_equal(found, on_one_device(name))


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_an_axis_is_split_for_fewer_heads_than_ranks(seed, monkeypatch):
    def fn(x):
        heads = x.reshape(12, 2, 12)
        return (jax.numpy.sin(heads * heads.max(0)) + heads.sum(0)).reshape(12, 24)

    if seed is not None:
        choose_at_random(seed, monkeypatch)
    x, spec = normal(12, 24), P(None, "y")
    found, plan = run_plan(fn, (x,), mesh_of(x=2, y=6), spec, spec)
    check_equal(found, fn(x))
    assert (plan.traffic_bytes == 0) == (seed is None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_maximum_over_ranks_keeps_a_nan(dtype):
    x = jax.numpy.array(normal(6, 12), dtype).at[0, 5].set(float("nan")).at[1, 7].set(-float("inf"))
    x = x.at[2].set(-abs(x[2]))
    found, _ = run_plan(lambda x: (x.max(1), x.min(1)), (x,), mesh_of(x=4), P(None, "x"), P())
    rows = np.asarray(x, "float32")
    np.testing.assert_array_equal(np.array(found, "float32"), [rows.max(1), rows.min(1)])


def test_an_empty_array_may_change_its_layout():
    x = np.zeros((0, 8), "float32")
    found, _ = run_plan(lambda x: (x + 1, x.sum(0)), (x,), mesh_of(x=4), P(None, "x"), P())
    check_equal(found, (x, x.sum(0)))


def test_an_unsigned_start_past_the_end_is_clamped_as_on_one_device():
    def fn(x, row, start):
        return jax.lax.dynamic_update_slice_in_dim(x, row, start, 0)

    x, row = normal(64, 8), np.ones((1, 8), "float32")
    args = x, row, np.uint32(2**32 - 1)
    found, _ = run_plan(fn, args, mesh_of(x=4), (P("x"), P(), P()), P("x"))
    check_equal(found, np.concatenate([x[:-1], row]))
    check_equal(found, jax.jit(fn)(*args))


def test_a_loop_under_vmap_stops_for_each_example():
    def doubled(x, limit):
        return jax.lax.while_loop(lambda it: it.sum() < limit, lambda it: it * 2, x)

    args = np.ones((4, 2), "float32"), np.array([0, 3, 9, 100], "float32")
    found, _ = run_plan(jax.vmap(doubled), args, mesh_of(x=4), P("x"), P("x"))
    assert found.tolist() == [[1, 1], [2, 2], [8, 8], [64, 64]]


def test_a_lookup_that_is_divided_by_zero_is_clipped_and_not_nan():
    def fn(table, rows, counts):
        return jax.numpy.minimum((table[rows] / counts).sum(-1), 99)

    args = np.ones((64, 512), "float32"), np.arange(8) * 8, np.arange(512, dtype="float32")
    found, _ = run_plan(fn, args, mesh_of(x=4), (P("x"), P(), P()), P())
    assert found.tolist() == [99] * 8


@pytest.mark.parametrize("seed", [None, *SEEDS])
def test_a_sum_over_ranks_is_finished_before_it_meets_an_infinity(seed, monkeypatch):
    def fn(a, b, scales):
        sums, images = a @ b, (a @ b)[None, None]
        products = [sums * scales, sums / (1 / scales), sums * np.inf, sums / 0, sums * 3e37]
        convolved = jax.lax.conv(images, scales[None, None, None], (1, 1), "VALID")
        return [own.sum(1) for own in products], sums @ scales, convolved

    if seed is not None:
        choose_at_random(seed, monkeypatch)
    # Each total is 1, and no rank's addend is.
    a = np.tile(np.repeat(np.float32([40, -40, 1, 0]), 256) / 256, (12, 1))
    args = a, np.ones((1024, 8), "float32"), np.float32([np.inf, *range(1, 8)])
    found, _ = run_plan(fn, args, mesh_of(x=4), (P(None, "x"), P("x"), P()), P())
    check_equal(found, jax.jit(fn)(*args))
    assert not any(np.isnan(own).any() for own in jax.tree.leaves(found))


def test_off_a_cpu_an_experts_infinity_stays_in_its_own_rows(monkeypatch):
    monkeypatch.setattr(ragged, "_is_dense", lambda: False)
    rows, experts = np.ones((6, 64), "float32"), np.ones((4, 64, 64), "float32")
    experts[1] = np.inf
    args = rows, experts, np.int32([1, 2, 0, 3])
    found, _ = run_plan(jax.lax.ragged_dot, args, mesh_of(x=4), (P(), P("x"), P()), P())
    assert found[:, 0].tolist() == [64, np.inf, np.inf, 64, 64, 64]


def test_each_draw_keeps_the_generator_that_it_was_traced_under():
    def fn(key, x):
        with jax.threefry_partitionable(False):
            old = jax.random.normal(key, x.shape), jax.random.key_data(jax.random.split(key, 12))
        return old, x + jax.random.normal(key, x.shape)

    args = jax.random.key(3), normal(12, 8)
    check_equal(run_plan(fn, args, mesh_of(x=4), (P(), P("x")), P("x"))[0], jax.jit(fn)(*args))


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_ranks_draw_their_own_parts_of_jits_bits(bits):
    def fn(keys):
        return jax.vmap(lambda key: jax.random.bits(key, (8, 5, 6), f"uint{bits}"))(keys)

    with jax.enable_x64(bits == 64):
        keys, mesh = jax.random.split(jax.random.key(0), 3), mesh_of(x=4, y=3)
        found, plan = run_plan(fn, (keys,), mesh, P(), P(None, "x", None, "y"))
        np.testing.assert_array_equal(found, jax.jit(fn)(keys))
    (drawn,) = [op.results[0] for op in plan.graph.ops if op.name == "random_bits"]
    assert plan.cut_of(drawn).tiles(plan.graph.mesh.shape) == 12


def test_a_part_of_a_draw_of_more_than_2_to_the_32_places():
    """The whole cannot be drawn here, so the oracle is JAX's hash of the place's two halves."""
    key, whole, firsts = jax.random.key(5), (70_000, 3, 70_001), (69_999, 2, 70_000)
    found = jax.jit(lambda key: part_of_draw(key, 32, whole, firsts, (1, 1, 1)))(key)
    halves = np.uint32(divmod(70_000 * 3 * 70_001 - 1, 2**32))
    threefry = pytest.importorskip("jax.extend.random").threefry_2x32
    first, second = threefry(jax.random.key_data(key), halves)
    assert found.item() == (first ^ second).item()
