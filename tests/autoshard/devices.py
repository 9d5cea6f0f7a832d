"""JAX with 12 CPU devices. Importing this skips a test module where there is no JAX."""

import math
import os
import random

import numpy as np
import pytest

from planner.graph import choose, plan_graph
from planner.interop.jax.program import Program
from planner.interop.jax.running import as_function

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec
jax.config.update("jax_num_cpu_devices", 12)
# To try more choices of layouts than a check has time for, set this to their number.
SEEDS = range(int(os.environ.get("RESHARD_RANDOM_PLANS", 1)))


def mesh_of(**sizes):
    devices = np.array(jax.devices()[: math.prod(sizes.values())])
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes))


def mesh_for(seed):
    return [mesh_of(y=2, x=2), mesh_of(x=2, z=2, y=3), mesh_of(y=3, z=1, x=4)][seed % 3]


def check_equal(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4)


def small_step(name):
    """Return one of the benchmark's steps at a small size, on a mesh of 2 x 3."""
    from benchmarks.training_steps import STYLES, Sizes, TrainingStep

    sizes = Sizes(6, 12, 24, 48, heads=6, kv_heads=3, head=4, vocabulary=120, experts=6)
    style = STYLES[name.split(".")[1]]._replace(mesh={"fsdp": 2, "tp": 3})
    return TrainingStep(name, sizes=sizes, style=style)


def compiled_plan(fn, args, mesh, in_specs, out_specs):
    """Return a plan as a function and the plan, even where `autoshard` would use jit's program."""
    program = Program(fn, args, mesh, in_specs, out_specs)
    described = program.described()
    assert not described.obstacles
    plan = plan_graph(described.graph)
    compiled = program.lower(as_function(program, described, plan)).compile()
    return lambda *args: program.out_tree.unflatten(compiled(*jax.tree.leaves(args))), plan


def run_plan(fn, args, *pins):
    run, plan = compiled_plan(fn, args, *pins)
    return run(*args), plan


def choose_at_random(seed, monkeypatch):
    """The best plans use few of the strategies and moves. Random ones reach the rest."""
    rng = random.Random(seed)

    def any_choice(problem):
        return {node: rng.randrange(len(costs)) for node, costs in problem.own.items()}, 0

    monkeypatch.setattr(choose, "cheapest", any_choice)
