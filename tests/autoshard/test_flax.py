"""Some of the benchmark's flax steps: each gives jit's numbers, and runs its own plan."""

import pytest

from planner.interop.jax import autoshard
from tests.autoshard.devices import jax

flax_steps = pytest.importorskip("benchmarks.flax_steps")


@pytest.mark.parametrize("name", ["ragged_moe", "decode"])
def test_it_gives_one_devices_numbers_and_does_not_fall_back(name):
    run, args, pins = flax_steps.STEPS[name]()
    step = autoshard(run, **pins)
    flax_steps.check_alike(step(*args), jax.jit(run)(*args))
    assert not step.plan(*args).falls_back
