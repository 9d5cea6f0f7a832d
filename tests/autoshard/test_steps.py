"""What `autoshard` compiles to, on small versions of the benchmark's steps, and its interface."""

import numpy as np
import pytest

from planner import PlanError, Topology
from planner.interop.jax import audit, autoshard
from planner.interop.jax.auditing import compiled_traffic
from tests.autoshard.devices import P, check_equal, jax, mesh_of, small_step
from tests.autoshard.models import MODELS, normal

jnp = jax.numpy


@pytest.mark.parametrize("name", ["lm.fsdp_tp_sp.grad", "moe.ep_tp.grad"])
def test_a_training_step_is_right_and_moves_what_was_planned_and_less_than_xla(name):
    model = small_step(name)
    step, rng = autoshard(model.run, **model.pins), np.random.default_rng(0)
    args = jax.tree.map(
        lambda a: (rng.random(a.shape) * (40 if a.dtype == "int32" else 0.1)).astype(a.dtype),
        model.args,
    )
    check_equal(step(*args), jax.jit(model.run)(*args))
    plan, ours = step.plan(*args), compiled_traffic(step.lower(*model.args))
    theirs = compiled_traffic(model.jit().lower(*model.args))
    assert not plan.falls_back
    assert plan.jit.traffic_bytes == theirs.nbytes > ours.nbytes == plan.traffic_bytes
    assert ours.matmul_flops <= theirs.matmul_flops


def test_the_bytes_of_a_loop_count_on_every_trip():
    fn, args, in_specs, out_specs = MODELS["scanned_layers_with_checkpoint"]()
    pins = {"mesh": mesh_of(x=2, y=3), "in_specs": in_specs, "out_specs": out_specs}
    planned = audit(fn, *args, **pins, max_compiles=0).plan.traffic_bytes
    assert planned == compiled_traffic(autoshard(fn, **pins).lower(*args)).nbytes


def test_it_is_used_as_a_jitted_function_is():
    mesh = jax.make_mesh((3, 2), ("x", "y"))  # its axes are Explicit

    def fn(w, x):
        return {"out": jax.lax.stop_gradient(w) * (x.T @ x @ w)}

    topology = Topology.preset("h100", 2)
    step = autoshard(fn, mesh=mesh, in_specs=[P("y"), P("x")], out_specs=P("x"), topology=topology)
    w, x = normal(6, 6), normal(12, 6)
    placed = jax.device_put(x, jax.NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        found = step.lower(w, placed).compile()(w, placed)
    check_equal(found, fn(w, x))
    assert found["out"].sharding.is_equivalent_to(jax.NamedSharding(mesh, P("x")), 2)
    assert step.plan(w, x).estimated_seconds > 0
    step = autoshard(fn, mesh=mesh_of(x=3), in_specs=P("x"), out_specs=P("x"))
    check_equal(*(jax.grad(lambda w, f=f: f(w, x)["out"].sum())(w) for f in (step, fn)))


@pytest.mark.parametrize(
    ("in_specs", "out_specs", "message"),
    [
        (P("z"), P(), r"in_specs\[0\].*z"),
        (P(None, "x"), P(), r"in_specs\[0\] has length 4 in dim 1"),
        (P("x", "x"), P(), r"in_specs\[0\].*duplicate"),
        ((P(), P()), P(), "in_specs does not match the function's arguments"),
        (P(), P(None, None, "x"), "out_specs.*3 entries"),
        (P(), "x", "out_specs must be a PartitionSpec"),
    ],
)
def test_bad_specs_are_refused_by_name(in_specs, out_specs, message):
    with pytest.raises(PlanError, match=message):
        autoshard(jnp.sin, mesh=mesh_of(x=3), in_specs=in_specs, out_specs=out_specs)(normal(6, 4))
