"""`audit`: its prices against figures worked out by hand, and its advice against pasting it."""

import contextlib
import linecache
import pathlib
import runpy
import sysconfig

import pytest

from planner import PlanError
from planner.interop.jax import audit
from tests.autoshard.devices import P, jax, mesh_of

SOURCE = """
import jax
from jax.sharding import NamedSharding, PartitionSpec as P

def layer(x, pair):
    return x + jax.nn.silu(x @ pair[0]) @ pair[1], None

def loss(p, tokens):
    x = p["table"][tokens]
    x, _ = {layers}
    logits = jax.nn.log_softmax(x @ p["head"])
    return -jax.numpy.take_along_axis(logits, tokens[..., None], -1).mean()

step = jax.value_and_grad(loss)
"""
LAYERS = ['layer(x, [w[0] for w in p["layers"]])', 'jax.lax.scan(layer, x, p["layers"])']


def shape(*lengths, dtype="float32"):
    return jax.ShapeDtypeStruct(lengths, dtype)


@pytest.mark.parametrize("layers", LAYERS, ids=["plain", "scanned"])
def test_pasting_the_advice_gives_the_advised_bytes(layers, tmp_path):
    mesh, source = mesh_of(x=4), SOURCE.format(layers=layers)
    params = {"table": shape(4096, 64), "head": shape(64, 4096)}
    params["layers"] = (shape(2, 64, 128), shape(2, 128, 64))
    specs = {"table": P(None, "x"), "head": P("x"), "layers": (P(None, "x"), P(None, None, "x"))}

    def audited(name, text, **options):
        (tmp_path / name).write_text(text)
        step = runpy.run_path(str(tmp_path / name), {"mesh": mesh})["step"]
        pins = {"mesh": mesh, "in_specs": (specs, P("x")), "out_specs": (P(), specs)}
        return audit(step, params, shape(8, 128, dtype="int32"), **pins, **options)

    report = audited("model.py", source, max_compiles=12)
    assert report.plan.traffic_bytes <= report.advised_bytes < report.compiled_bytes / 2
    assert all(text in str(report) for text in ["model.py:11", "not step times"])
    assert all(line.code in str(report) for line in report.constraints)
    lines, edits = source.splitlines(), []
    for line in report.constraints:
        before, _, after = line.code.partition(f"({line.place.source()}")
        edits += [(*line.place[1:3], before + "("), (*line.place[3:], after)]
    for number, column, text in sorted(edits, reverse=True):
        lines[number - 1] = lines[number - 1][:column] + text + lines[number - 1][column:]
    pasted = audited("pasted.py", "\n".join(lines), max_compiles=0)
    assert pasted.compiled_bytes == report.advised_bytes


@pytest.mark.parametrize(("dtype", "itemsize"), [("float32", 4), ("bfloat16", 2)])
@pytest.mark.parametrize(("out", "passes"), [(P(), 2), (P("x"), 1)])
def test_two_partial_products_that_are_added_cost_one_reduction(out, passes, dtype, itemsize):
    args = [shape(8, 512, dtype=dtype), shape(512, 16, dtype=dtype)] * 2
    specs = (P(None, "x"), P("x")) * 2
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    report = audit(
        lambda a, b, c, d: a @ b + c @ d, *args, mesh=mesh, in_specs=specs, out_specs=out
    )
    assert report.compiled_bytes == report.plan.traffic_bytes == passes * 8 * 16 * itemsize * 3 // 4
    assert report.advised_bytes == report.compiled_bytes
    assert "nothing to gain" in str(report)


def test_too_few_devices_are_refused():
    mesh = jax.sharding.AbstractMesh((64,), ("x",))
    with pytest.raises(PlanError, match="JAX_NUM_CPU_DEVICES=64"):
        audit(abs, shape(64), mesh=mesh, in_specs=P(), out_specs=P())


@pytest.mark.parametrize("is_set", [False, True])
def test_on_explicit_axes_it_reports_what_jit_moves(is_set):
    mesh = jax.make_mesh((4,), ("x",))
    rows = jax.NamedSharding(mesh, P("x"))

    def fn(x):  # on Auto axes XLA would spare itself this round trip
        return jax.reshard(jax.reshard(x, jax.NamedSharding(mesh, P(None, "x"))) * 2, rows)

    def local(x):
        return jax.numpy.sin(x) + jax.numpy.zeros(x.shape, out_sharding=jax.typeof(x).sharding)

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        moved, still = (audit(f, shape(64, 64), in_specs=rows, out_specs=rows) for f in (fn, local))
    assert moved.compiled_bytes == 2 * 16 * 48 * 4
    assert moved.plan.traffic_bytes == still.compiled_bytes == 0
    assert "On Explicit axes" in str(moved)


def test_a_function_that_needs_auto_axes_is_audited_on_them():
    mesh, args = jax.make_mesh((4,), ("x",)), (shape(8, 512), shape(512, 16))
    with jax.set_mesh(mesh):
        report = audit(jax.numpy.dot, *args, in_specs=(P(None, "x"), P("x")), out_specs=P("x"))
    assert report.compiled_bytes == 8 * 16 * 4 * 3 // 4
    assert "cannot trace this function on Explicit axes" in str(report)


def test_it_points_to_the_lines_of_an_installed_model():
    source = SOURCE.format(layers=LAYERS[1])
    installed = pathlib.Path(sysconfig.get_path("purelib"), "their_model", "layers.py")
    linecache.cache[str(installed)] = (0, None, source.splitlines(True), str(installed))
    exec(compile(source, installed, "exec"), names := {})
    params = {"table": shape(4096, 64), "head": shape(64, 4096)}
    params["layers"] = (shape(2, 64, 128), shape(2, 128, 64))
    specs = {"table": P(None, "x"), "head": P("x"), "layers": P(None, "x")}
    pins = {"mesh": mesh_of(x=4), "in_specs": (specs, P("x")), "out_specs": (P(), specs)}
    args = params, shape(8, 128, dtype="int32")
    report = audit(lambda *args: names["step"](*args), *args, **pins, max_compiles=4)
    assert {own.place.file for own in report.collectives if own.place} == {str(installed)}
    assert {own.place.file for own in report.constraints} == {str(installed)}


def test_it_counts_the_collectives_of_an_inner_shard_map():
    mesh = mesh_of(x=4)
    summed = jax.shard_map(
        lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P()
    )
    report = audit(summed, shape(64, 8), mesh=mesh, in_specs=P("x"), out_specs=P())
    assert report.compiled_bytes == report.plan.traffic_bytes == 2 * 16 * 8 * 4 * 3 // 4


def test_it_says_when_xla_beats_the_plan():
    pins = {"mesh": mesh_of(x=4), "in_specs": (P("x"),), "out_specs": P("x")}
    report = audit(lambda x: x[::-1], jax.numpy.ones((400, 64)), **pins)
    assert report.compiled_bytes < report.plan.traffic_bytes
    assert "XLA beats the plan" in str(report)
