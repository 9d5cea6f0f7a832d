"""Conversions, against the shards that JAX itself puts on 12 CPU devices."""

import numpy as np
import pytest
from hypothesis import given

from placements import Partial, PlacementError, ProcessMesh, parse_layout, parse_mesh
from planner.interop.jax import from_mesh, from_sharding, layout_of, to_mesh, to_sharding
from tests.interop.cases import any_layout, holdings, numbered, part_of
from tests.support import oracle, problems

jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 12)
P, NamedSharding = jax.sharding.PartitionSpec, jax.sharding.NamedSharding


def check_shards(layout, sharding):
    whole = numbered(layout.shape)
    array = jax.device_put(whole, sharding)
    found = {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}
    assert set(found) == set(layout.mesh.process_ids)
    for rank, indices in holdings(layout).items():
        np.testing.assert_array_equal(found[rank], part_of(whole, indices), strict=True)
    assert holdings(layout_of(array)) == holdings(layout)


@given(problems.drawn(any_layout))
def test_jax_cuts_a_converted_layout_as_we_do(layout):
    try:
        sharding = to_sharding(layout)
    except PlacementError as error:
        assert "JAX cannot express" in str(error)
        return
    check_shards(layout, sharding.update(spec=P(*sharding.spec.partitions)))
    assert from_sharding(sharding, shape=layout.shape, dtype=layout.dtype).equivalent(layout)


def jax_case(rng):
    mesh, ndim = problems.mesh(rng, 12, 12), rng.randint(1, 3)
    entries = [[] for _ in range(rng.randint(0, ndim) + 1)]
    for name in rng.sample(mesh.dim_names, mesh.ndim):
        rng.choice(entries).append(name)
    devices = np.array(jax.devices())[mesh.mesh]
    spec = P(*[tuple(names) or None for names in entries[1:]])
    return NamedSharding(jax.sharding.Mesh(devices, mesh.dim_names), spec), (mesh.size,) * ndim


@given(problems.drawn(jax_case))
def test_we_read_a_named_sharding_as_jax_cuts_it(case):
    sharding, shape = case
    layout = from_sharding(sharding, shape=shape)
    check_shards(layout, sharding)
    assert to_mesh(layout.mesh) == sharding.mesh
    assert to_sharding(layout, sharding.mesh).is_equivalent_to(sharding, len(shape))


def test_unreduced_axes_hold_the_addends_of_a_partial():
    mesh = parse_mesh("x=2,y=2@3,1,0,2")
    layout = parse_layout("S(0),P", mesh=mesh, shape=(4, 4))
    sharding = to_sharding(layout)
    whole = numbered((4, 4))
    a, b = (jax.device_put(whole, sharding.update(spec=spec)) for spec in (P("x", "y"), P("y")))
    with jax.set_mesh(sharding.mesh):
        product = jax.jit(lambda a, b: jax.numpy.dot(a, b, out_sharding=sharding))(a, b)
    assert layout_of(product) == layout
    shards = {shard.device.id: np.asarray(shard.data) for shard in product.addressable_shards}
    oracle.check(layout, shards, whole @ whole)
    with pytest.raises(PlacementError, match="only an Explicit axis may be unreduced"):
        to_sharding(layout, to_mesh(mesh))


def test_uneven_dims_are_padded_and_only_for_jit():
    mesh = jax.sharding.AbstractMesh((2, 2), ("x", "y"))
    layout = from_sharding(NamedSharding(mesh, P(("x", "y"))), shape=(10,))
    assert [layout.local_shape(rank) for rank in range(4)] == [(3,), (3,), (3,), (1,)]
    with pytest.raises(PlacementError, match="needs equal shards"):
        to_sharding(layout)
    sharding = to_sharding(layout, padded=True)
    with pytest.raises(ValueError, match="evenly divide"):
        jax.device_put(np.ones(10), sharding)
    assert jax.jit(lambda x: jax.lax.with_sharding_constraint(x, sharding).sum())(np.ones(10)) == 10


def test_bad_input():
    mesh = to_mesh(ProcessMesh([0, 1], ["x"]))
    for call, message in [
        (lambda: from_sharding(NamedSharding(mesh, P(P.UNCONSTRAINED)), shape=(2,)), "UNCONSTR"),
        (lambda: from_sharding(NamedSharding(mesh, P(None, "x")), shape=(2,)), "has 2 entries"),
        (lambda: from_sharding(P("x"), shape=(2,)), "expected a NamedSharding"),
        (lambda: layout_of(jax.numpy.zeros(2)), "expected a NamedSharding"),
        (lambda: layout_of(np.zeros(2)), "that has a sharding"),
        (lambda: to_mesh(ProcessMesh([0, 99])), "has rank 99"),
        (lambda: from_mesh("x=2"), "expected a JAX Mesh"),
    ]:
        with pytest.raises(PlacementError, match=message):
            call()


@pytest.mark.parametrize("op", ["max", "min"])
def test_an_unreduced_kind_is_that_op(op):
    layout = parse_layout(f"S(0),P({op})", mesh="x=2,y=2@3,1,0,2", shape=(4,))
    if not hasattr(jax.sharding, "UnreducedKind"):
        with pytest.raises(PlacementError, match=f"not of {op}; with JAX 0.12"):
            to_sharding(layout)
        return
    kind, mesh = jax.sharding.UnreducedKind[op], to_mesh(layout.mesh, explicit=["x", "y"])
    sharding = NamedSharding(mesh, P("x", unreduced={"y"}, unreduced_kind=kind))
    assert to_sharding(layout) == sharding and Partial(kind) == Partial(op)
    whole = numbered((4, 6)).astype("float32")
    with jax.set_mesh(mesh):
        reduce = getattr(jax.lax, f"reduce_{op}")
        extreme = jax.jit(lambda a: reduce(a, (1,), out_sharding=sharding))
        array = extreme(jax.device_put(whole, NamedSharding(mesh, P("x", "y"))))
    assert layout_of(array) == layout
    shards = {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}
    oracle.check(layout, shards, getattr(whole, op)(axis=1))
    for printed in (sharding, sharding.spec, jax.typeof(array)):
        assert parse_layout(str(printed), mesh=layout.mesh, shape=(4,)) == layout


@given(problems.drawn(jax_case))
def test_what_this_jax_prints_is_read_as_its_objects_are(case):
    sharding, shape = case
    wanted = from_sharding(sharding, shape=shape)
    for printed in (sharding, sharding.spec, sharding._to_xla_hlo_sharding(len(shape))):
        assert parse_layout(str(printed), mesh=wanted.mesh, shape=shape).equivalent(wanted)


def test_a_type_that_hides_its_cuts_is_refused():
    layout = parse_layout("S(0)", mesh="x=2", shape=(4,))
    auto = jax.device_put(np.ones(4, "float32"), to_sharding(layout))
    with pytest.raises(PlacementError, match="what Auto axes cut"):
        layout_of(jax.typeof(auto))
    with pytest.raises(PlacementError, match="the NamedSharding that you constrain"):
        jax.jit(layout_of)(auto)
    explicit = jax.device_put(auto, to_sharding(layout, to_mesh(layout.mesh, explicit=["x"])))
    assert layout_of(jax.typeof(explicit)) == layout

    def inner(shard):
        return from_sharding(jax.typeof(shard).sharding, shape=shard.shape)

    with pytest.raises(PlacementError, match="Manual axes"):
        jax.shard_map(inner, mesh=auto.sharding.mesh, in_specs=P("x"), out_specs=P("x"))(auto)
