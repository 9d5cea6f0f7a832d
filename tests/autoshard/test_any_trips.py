"""The comparison with jit holds for any number of trips of a loop, and for any branch."""

import pytest

from planner.interop.jax import autoshard
from planner.interop.jax.footprints import Footprint
from tests.autoshard.devices import P, check_equal, jax, mesh_of
from tests.autoshard.models import normal

jnp, lax = jax.numpy, jax.lax
MESH = mesh_of(x=4)


def sending(rows):
    """Return a function in which each rank sends so many rows of its shard."""

    def send(x):
        ring = [(rank, (rank + 1) % 4) for rank in range(4)]
        return x.at[:rows].set(lax.ppermute(x[:rows], "x", ring)) if rows else x + 1

    return send


def repeated(body):
    return lambda x, n: lax.fori_loop(0, n, lambda _, x: body(x), x)


def two_loops(before, first, second):
    def fn(x, n):
        x = lax.fori_loop(0, n, lambda _, x: sending(first)(x), sending(before)(x))
        return lax.fori_loop(0, n * n, lambda _, x: sending(second)(x), x)

    return fn


def nested(outer, inner):
    return lambda x, n: repeated(lambda x: repeated(sending(inner))(sending(outer)(x), n))(x, n)


def branches(before, first, second):
    return lambda x, n: lax.cond(n > 0, sending(first), sending(second), sending(before)(x))


def footprint(fn):
    mapped = jax.shard_map(fn, mesh=MESH, in_specs=(P("x"), P()), out_specs=P("x"))
    return Footprint.of(jax.jit(mapped).lower(normal(64, 8), 3).compile())


@pytest.mark.parametrize(
    ("make", "jits", "better", "worse"),
    [
        (two_loops, (9, 2, 6), (8, 1, 5), [(1, 3, 6), (9, 4, 1), (10, 1, 1)]),
        (nested, (9, 2), (8, 2), [(1, 3)]),
        (branches, (4, 2, 9), (5, 1, 1), [(4, 3, 1)]),
    ],
)
def test_less_in_total_does_not_make_up_for_more_in_a_loop_or_a_branch(make, jits, better, worse):
    jit = footprint(make(*jits))
    assert not footprint(make(*better)).excesses(jit)
    for rows in worse:
        ours = footprint(make(*rows))
        assert ours.traffic_bytes < jit.traffic_bytes
        assert ours.excesses(jit) == ["traffic_bytes"]


def lookups(table, rows):
    """Return a gradient for which a plan sends far less than jit's program."""
    return jax.grad(lambda table: jax.nn.logsumexp(table[rows] @ table.T, -1).mean())(table)


@pytest.mark.parametrize("is_worse", [True, False])
def test_a_plan_is_kept_only_if_each_trip_is_no_worse(is_worse):
    def once(_, x):
        sums = x.sum(1, keepdims=True) / 512
        return x + (sums[::-1] if is_worse else jnp.roll(sums, 1, 0))  # a plan gathers to reverse

    def fn(table, rows, x, n):
        x = lax.fori_loop(0, n, once, x)
        x = lax.fori_loop(0, n, lambda _, x: x + x.sum(0) / 64, x)
        return lookups(table, rows), x

    args = normal(128, 16), jnp.arange(256) % 128, normal(16, 512), 3
    ins = P(None, "x"), P("x"), P("x"), P()
    step = autoshard(fn, mesh=MESH, in_specs=ins, out_specs=(ins[0], P("x")))
    check_equal(step(*args), jax.jit(fn)(*args))
    plan = step.plan(*args)
    assert plan.compiled.traffic_bytes < plan.jit.traffic_bytes
    assert plan.falls_back == is_worse
    assert ("for some trips of a while_loop" in str(plan)) == is_worse
    assert [flow.place.file for flow in plan.compiled.work.flows] == [__file__] * 2


def test_a_librarys_loops_are_told_apart_by_the_lines_that_call_them():
    def fn(small, large):
        first, _ = jax.scipy.sparse.linalg.cg(lambda x: 2 * x, small)
        second, _ = jax.scipy.sparse.linalg.cg(lambda x: 3 * x, large)
        return first, second

    step = autoshard(fn, mesh=MESH, in_specs=P("x"), out_specs=P("x"))
    assert not step.plan(normal(64), normal(2**14)).falls_back
