"""`autoshard` is no worse than `jax.jit`, does what it does, and takes the same arguments."""

import functools
import re

import numpy as np
import pytest

from planner import PlanError
from planner.graph import plan_graph
from planner.graph.choose import plans_with_less_memory
from planner.interop.jax import autoshard
from planner.interop.jax.auditing import compiled_traffic
from planner.interop.jax.footprints import Footprint
from planner.interop.jax.program import Program
from planner.interop.jax.rules.table import RULES
from planner.interop.jax.running import as_function
from tests.autoshard.devices import P, check_equal, jax, mesh_of, run_plan
from tests.autoshard.models import normal

jnp, lax = jax.numpy, jax.lax
pinned_jit = pytest.importorskip("benchmarks.training_steps").pinned_jit
ROWS = {"mesh": mesh_of(x=4), "in_specs": P("x"), "out_specs": P("x")}


def peak_of(step, *args):
    memory = step.lower(*args).compile().memory_analysis()
    ends = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return ends - memory.alias_size_in_bytes + memory.temp_size_in_bytes


def test_where_the_plan_is_worse_jits_program_runs_and_the_plan_says_so():
    step, x = autoshard(lambda x: x[::-1], **ROWS), normal(400, 64)
    check_equal(step(x), x[::-1])
    plan = step.plan(x)
    assert plan.falls_back
    assert "falls back to jax.jit's own program: the plan is worse in traffic" in str(plan)
    one_shard = 100 * 64 * 4
    assert compiled_traffic(step.lower(x)).nbytes == plan.traffic_bytes == one_shard


@pytest.mark.parametrize(
    ("field", "most"),
    [("traffic_bytes", 1), ("matmul_flops", 1.02), ("flops", 1.3), ("temporary_bytes", 1.25)],
)
def test_each_figure_has_its_limit(field, most):
    jit = Footprint(*[10**9] * 6)
    assert not jit._replace(**{field: most * 10**9}).excesses(jit)
    assert jit._replace(**{field: most * 10**9 + 5000}).excesses(jit) == [field]


def dropout_step():
    def loss(weights, x, key):
        for at, weight in enumerate(weights):
            keep = jax.random.bernoulli(jax.random.fold_in(key, at), 0.9, x.shape)
            x = jnp.tanh(x @ weight / 8) * keep
        return x.sum()

    pins = {"mesh": mesh_of(x=6), "in_specs": (P("x"), P("x"), P()), "out_specs": P("x")}
    return jax.grad(loss), ([normal(48, 48)] * 2, normal(192, 48), jax.random.key(0)), pins


def test_a_limit_on_memory_is_judged_by_the_compiled_peak():
    fn, args, pins = dropout_step()
    with pytest.raises(PlanError, match="the least that can be met") as refusal:
        autoshard(fn, **pins, max_memory="1KiB")(*args)
    least = int(re.search(r"met is (\d+)", str(refusal.value))[1])
    step = autoshard(fn, **pins, max_memory=least)
    check_equal(step(*args), jax.jit(fn)(*args))
    assert step.plan(*args).peak_bytes == peak_of(step, *args) == least
    assert least <= peak_of(pinned_jit(fn, **pins), *args)


def test_a_plan_that_gathers_again_to_save_memory_is_right():
    fn, args, pins = dropout_step()
    program = Program(fn, args, **pins)
    described = program.described()
    cheapest = plan_graph(described.graph)
    *_, leanest = plans_with_less_memory(cheapest)
    lowered = program.lower(as_function(program, described, leanest))
    check_equal(lowered.compile()(*jax.tree.leaves(args)), jax.jit(fn)(*args))
    assert leanest.peak_bytes < cheapest.peak_bytes
    assert compiled_traffic(lowered).nbytes == leanest.traffic_bytes > cheapest.traffic_bytes


def test_a_call_under_other_settings_is_traced_again():
    traces = []

    def fn(x):
        traces.append(None)
        return x @ jnp.ones((8, 8))

    step, x = autoshard(fn, **ROWS), normal(8, 8)
    step.plan(x), step(x), step(x), step(step(x))
    assert len(traces) == 1
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in step.lower(x).as_text()
    assert "HIGHEST" not in step.lower(x).as_text()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert not autoshard(lambda x: jnp.roll(x, 1, 0), **ROWS).plan(x).falls_back
    with jax.disable_jit():
        check_equal(step(x), x @ np.ones((8, 8), "float32"))


def test_float64_in_a_part_of_the_function_is_kept():
    def fn(x):
        with jax.enable_x64(True):
            return (x.astype("float64") + 1e9 - (x * 0).astype("float64") - 1e9).astype("float32")

    x = normal(8, 8)
    check_equal(autoshard(fn, **ROWS)(x), x)


def test_a_callback_runs_once_and_all_ranks_get_its_result():
    calls = []

    def count():
        calls.append(None)
        return np.float32(len(calls))

    io_callback = pytest.importorskip("jax.experimental").io_callback
    step = autoshard(lambda x: x + io_callback(count, jax.ShapeDtypeStruct((), "f4")), **ROWS)
    assert step(np.zeros(4, "float32")).tolist() == [1] * 4
    printout = str(step.plan(np.zeros(4, "float32")))
    assert re.search(r"io_callback .*test_beside_jit.py", printout)
    assert "run replicated" not in printout


def test_a_print_runs_once_on_the_whole_array_without_falling_back():
    def fn(x):
        jax.debug.callback(lambda sums: seen.append(sums.tolist()), x.sum(1))
        return x * 2

    seen, x = [], np.ones((4, 3), "float32")
    jax.block_until_ready(run_plan(fn, (x,), *ROWS.values()))
    jax.effects_barrier()
    assert seen == [[3] * 4]


def test_offloading_to_the_host_is_kept():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layer = jax.checkpoint(lambda x: jnp.sin(x @ x).sum(), policy=policy)
    step, x = autoshard(jax.grad(layer), **ROWS), normal(8, 8)
    assert "host's memory" in str(step.plan(x))
    assert "f32<host>[8,8]" in str(step.trace(x).jaxpr)


def test_a_mutable_reference_inside_is_left_to_jit():
    def fn(x):
        total = jax.new_ref(x)
        total[...] += 1
        return total[...]

    x = normal(8, 8)
    check_equal(autoshard(fn, **ROWS)(x), x + 1)


@pytest.mark.parametrize("check_vma", [True, False])
def test_an_inner_shard_map_is_planned_around(check_vma):
    mesh = mesh_of(x=2, y=3)

    @functools.partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(P("x"), P("y")),
        out_specs=P("x"),
        check_vma=check_vma,
    )
    def experts(x, weight):
        def once(total, scale):
            return total + lax.psum(jnp.tanh(x @ weight.T * scale) @ weight, "y"), None

        return lax.scan(once, x * lax.axis_index("x"), jnp.arange(2.0))[0]

    def loss(table, weight, tokens):
        x, _ = lax.scan(lambda x, _: (experts(x, weight) / 4, None), table[tokens], length=2)
        return jax.nn.logsumexp(x @ table.T, -1).mean()

    fn, args = jax.grad(loss, (0, 1)), (normal(600, 12), normal(12, 12), np.arange(240))
    pins = {"mesh": mesh, "in_specs": (P("y", "x"), P("x"), P("x")), "out_specs": P("y", "x")}
    step = autoshard(fn, **pins)
    check_equal(step(*args), pinned_jit(fn, **pins)(*args))
    assert not step.plan(*args).falls_back


def test_a_kernel_in_a_shard_map_and_a_map_with_no_result():
    pallas, seen, x = pytest.importorskip("jax.experimental.pallas"), [], np.ones((8, 8), "f4")

    def double(block, doubled):
        doubled[...] = block[...] * 2

    def report(x):
        jax.debug.callback(lambda total: seen.append(total.item()), lax.psum(x.sum(), "x"))

    def fn(x):
        kernel = pallas.pallas_call(double, jax.ShapeDtypeStruct((2, 8), "f4"), interpret=True)
        x = jax.shard_map(kernel, **ROWS, check_vma=False)(x)
        jax.shard_map(report, **ROWS | {"out_specs": None})(x)
        return x

    check_equal(run_plan(fn, (x,), *ROWS.values())[0], x * 2)
    jax.effects_barrier()
    assert seen == [128] * 4


def test_a_shard_map_over_some_axes_or_on_another_mesh():
    mesh, other, x = mesh_of(x=2, y=2), mesh_of(z=4), normal(8, 8)
    reverse = functools.partial(jax.shard_map, lambda x: x[::-1])
    some = reverse(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    found, _ = run_plan(some, (x,), mesh, P("y", "x"), P("y"))
    check_equal(found, x[[3, 2, 1, 0, 7, 6, 5, 4]])
    elsewhere = reverse(mesh=other, in_specs=P("z"), out_specs=P("z"))
    step = autoshard(elsewhere, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    check_equal(step(x), x[[1, 0, 3, 2, 5, 4, 7, 6]])
    assert "another mesh" in str(step.plan(x))


def test_a_shard_map_over_some_axes_may_have_constants_loops_and_constraints():
    mesh, x = mesh_of(x=2, y=2), normal(8, 8)

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=P("y"), out_specs=P("y"), axis_names={"y"}
    )
    def centred(x):
        x = lax.with_sharding_constraint(x - lax.pmean(x, "y"), P(None, "x"))
        return lax.fori_loop(0, 2, lambda at, x: x * 2 + at * jnp.ones((4, 8)), x)

    found, _ = run_plan(centred, (x,), mesh, P("x"), P("x"))
    check_equal(found, (x - np.tile((x[:4] + x[4:]) / 2, (2, 1))) * 4 + 1)


def test_static_and_donated_arguments_and_named_shardings():
    rows = jax.NamedSharding(mesh_of(x=4), P("x"))

    def fn(name, x, step):
        return getattr(jnp, name)(x), step + 1

    specs = (rows, jax.NamedSharding(rows.mesh, P()))
    step = autoshard(fn, in_specs=specs, out_specs=specs, static_argnums=0, donate_argnums=1)
    for name in ("sin", "cos"):
        x = jax.device_put(jnp.asarray(normal(8, 8)), rows)
        found, count = step(name, x, 0)
        check_equal(found, getattr(np, name)(normal(8, 8)))
        assert x.is_deleted()
        assert (found.sharding, count.weak_type) == (rows, True)
    assert step.plan("sin", found, 0).peak_bytes == peak_of(step, "sin", found, 0)


def test_a_step_may_be_a_method_and_its_cache_may_be_cleared():
    class Model:
        scale = 2

        @functools.partial(autoshard, **ROWS, static_argnums=0)
        def step(self, x):
            return x * self.scale

    model, x = Model(), normal(8, 8)
    check_equal(model.step(x), x * 2)
    model.scale = 3
    check_equal(model.step(x), x * 2)
    model.step.clear_cache()
    check_equal(model.step(x), x * 3)


def test_keyword_arguments():
    def fn(x, mode, w, scale=1.0, *, bias=0.0):
        return (x @ w if mode == "matmul" else x) * scale + bias

    pins = {"mesh": mesh_of(x=4), "in_specs": (P("x"), P(None, "x")), "out_specs": P("x")}
    step, x, w = autoshard(fn, **pins, static_argnums=1, donate_argnames="w"), *normal(2, 8, 8)
    bias = jax.device_put(x, jax.NamedSharding(pins["mesh"], P("x")))
    check_equal(step(x, w=w, mode="matmul"), x @ w)
    check_equal(step(x, "none", w, scale=2.0, bias=bias), x * 3)
    assert step.plan(x, "none", w, bias=bias).traffic_bytes == 0  # it is taken as it lies
    compiled = step.lower(x, mode="matmul", w=w, scale=2.0).compile()
    check_equal(compiled(x, w=w, scale=3.0), x @ w * 3)


def test_it_runs_under_jit_and_vmap_and_closes_over_traced_values():
    def outer(x, scale):
        return autoshard(lambda x: jnp.roll(x, 1, 0) * scale, **ROWS)(x)

    x = normal(3, 8, 8)
    check_equal(jax.jit(outer)(x[0], 2.0), np.roll(x[0], 1, 0) * 2)
    check_equal(jax.vmap(outer, (0, None))(x, 2.0), np.roll(x, 1, 1) * 2)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({"mesh": None}, (), "there is no mesh"),
        ({"static_argnums": 2}, (), "static_argnums has 2, and the function takes 2"),
        ({"donate_argnames": "z"}, (), "donate_argnames has 'z'"),
        ({"static_argnums": "y"}, (), "static_argnums must be one int"),
        ({"static_argnums": 1}, ([],), "static argument 1 must be hashable"),
        ({"in_specs": (P(),)}, (np.ones(4),), r"it has 1 spec\(s\) for 2 that are not static"),
        ({"out_specs": P(P.UNCONSTRAINED)}, (np.ones(4),), "out_specs: .* give axes or None"),
        ({}, ("text",), "name any others in static_argnums"),
        ({"out_specs": jax.NamedSharding(mesh_of(y=2), P())}, (np.ones(4),), "not the step's mesh"),
    ],
)
def test_bad_options_are_refused_by_name(options, args, message):
    with pytest.raises(PlanError, match=message):
        autoshard(lambda x, y: x, **ROWS | options)(normal(8, 8), *args)


def grouped_convolution(kernel, x):
    numbers = ("NHWC", "HWIO", "NHWC")
    made = lax.conv_general_dilated(x[::-1], kernel, (1, 1), "SAME", None, None, numbers, 4)
    return (made**2).mean()  # the reversal makes jit's program the cheaper


GROUPED = {"mesh": mesh_of(x=2, y=2), "in_specs": (P(), P("x")), "out_specs": P()}


def test_a_grouped_convolution_is_right_where_jit_is_not():
    fn, args = jax.grad(grouped_convolution), (normal(2, 2, 1, 4), normal(12, 4, 8, 4))
    check_equal(autoshard(fn, **GROUPED)(*args), fn(*args))


def test_a_step_that_neither_a_plan_nor_jit_gets_right_is_refused():
    def fn(kernel, x):
        gradient = jax.jit(jax.grad(grouped_convolution))(kernel, x)
        return gradient + jax.pure_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "f4"))

    args = normal(2, 2, 1, 4), normal(12, 4, 8, 4)
    is_right = np.allclose(pinned_jit(fn, **GROUPED)(*args), fn(*args), atol=1e-4)
    if not is_right:
        with pytest.raises(PlanError, match=r"pure_callback .* a mesh of one axis"):
            autoshard(fn, **GROUPED)(*args)
    pins = GROUPED if is_right else GROUPED | {"mesh": mesh_of(x=4)}
    check_equal(autoshard(fn, **pins)(*args), fn(*args))


def test_a_draw_with_no_key_is_the_same_on_all_ranks():
    step = autoshard(lambda x: x + lax.rng_uniform(0.0, 1.0, ()), **ROWS)
    assert len(set(step(np.zeros(4, "float32")).tolist())) == 1


@pytest.mark.parametrize("failing", ["describe", "run"])
def test_a_rule_that_fails_leaves_the_step_to_jit(failing, monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["sin"]._replace(**{failing: lambda _: 1 / 0}))
    step, x = autoshard(jnp.sin, **ROWS), normal(8, 8)
    check_equal(step(x), np.sin(x))
    assert step.plan(x).falls_back
    assert "ZeroDivisionError" in str(step.plan(x))
