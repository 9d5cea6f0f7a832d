"""JAX with 12 CPU devices. Importing this skips a test module where there is no JAX."""

import math

import numpy as np
import pytest

jax = pytest.importorskip("jax")
P = jax.sharding.PartitionSpec
jax.config.update("jax_num_cpu_devices", 12)


def mesh_of(**sizes):
    devices = np.array(jax.devices()[: math.prod(sizes.values())])
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes))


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
