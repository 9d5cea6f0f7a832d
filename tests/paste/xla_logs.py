"""Make XLA warn by compiling reshards, explain the log, and compile the advice.

    python -m tests.paste.xla_logs [--pairs N] [--seed S] [--gspmd] [--grad-only] [--save LOG]

It needs jax, and a process of its own: it sets the device count and captures file descriptor 2.
"""

import argparse
import contextlib
import io
import json
import math
import os
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from planner.cli import run

WARNING = "Involuntary full rematerialization"
MESHES = [(4, 2), (2, 2, 2), (2, 3), (2, 4, 2), (3, 4), (2, 3, 2), (4, 4), (2, 2, 2, 2), (6, 2)]
FIELD = [
    ({"x": 4, "y": 2}, (16, 16, 16), P("y", None, "x"), P(None, ("x", "y"))),
    (
        {"C": 1, "D": 2, "Y": 8, "X": 4, "T": 4},
        (2048, 2048),
        P("D", ("X", "Y")),
        P(None, ("D", "Y", "X", "T")),
    ),
]
# XLA prints one group of devices for these, and for the second it reshapes the tensor first.
IN_GROUPS = [
    ({"w": 2, "x": 2, "y": 2}, (2, 8, 4, 24), P("w", None, "x", "y"), P("w", ("y", "x"))),
    (
        {"w": 2, "x": 2, "y": 2, "z": 2},
        (96, 4, 4),
        P(("x", "z", "y"), None, "w"),
        P(("x", "z"), ("w", "y")),
    ),
]


def compiled(function, shape, src, dst):
    """Return the executable, and what XLA wrote to stderr while it compiled."""
    with tempfile.TemporaryFile("w+") as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            jitted = jax.jit(function, in_shardings=src, out_shardings=dst)
            result = jitted.lower(jax.ShapeDtypeStruct(shape, "float32")).compile(
                {"xla_backend_optimization_level": 0}
            )
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        return result, log.read()


def explained(log, *flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        Path(folder, "log").write_text(log)
        assert run(["explain", f"{folder}/log", "--format", "json", *flags]) == 0
    table = json.loads(out.getvalue())
    assert sum(entry["count"] for entry in table["warnings"]) == log.count(WARNING)
    return table["warnings"]


def collectives(executable):
    """Return the bytes that a device receives in the compiled program, and the largest result."""
    traffic = largest = 0
    pattern = r"= (\(.*?\)|\S+) (all-gather|all-to-all|collective-permute|all-reduce)\((.*)"
    for result, kind, rest in re.findall(pattern, executable.as_text()):
        shapes = re.findall(r"f32\[([\d,]*)\]", result)
        sizes = [4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
        if kind == "all-to-all":
            traffic += sum(sizes[1:])
        elif kind == "all-gather":
            traffic += sizes[0] - sizes[0] // group_size(rest)
        else:
            traffic += sizes[0]
        largest = max(largest, sum(sizes))
    return traffic, largest


def group_size(text):
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", named[2]))
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(iota[1])
    return re.search(r"replica_groups=\{\{(.*?)\}", text)[1].count(",") + 1


def random_case(rng):
    axes = dict(zip("wxyz", rng.choice(MESHES)))
    ndim = rng.choice([2, 3, 3, 4])
    specs, shape = [], [1] * ndim
    for _ in range(2):
        dims = [[] for _ in range(ndim + 1)]
        for name in rng.sample(list(axes), len(axes)):
            rng.choice(dims[:-1] * 2 + dims[-1:]).append(name)
        shape = [math.lcm(n, math.prod(map(axes.get, names))) for n, names in zip(shape, dims)]
        specs.append(P(*[tuple(names) or None for names in dims[:-1]]))
    return axes, tuple(length * rng.choice([1, 2, 12, 12]) for length in shape), *specs


def advised(code, mesh, x):
    names = {"jax": jax, "Mesh": Mesh, "NamedSharding": NamedSharding, "P": P, "mesh": mesh, "x": x}
    exec(code, names)
    return names["x"]


def check(case, *, tell_mesh, logs):
    """Return what came of one reshard, and the traffic before, after and as predicted.

    Without `tell_mesh`, the command gets only the flags that it cannot do without.
    """
    axes, shape, *specs = case
    devices = np.array(jax.devices()[: math.prod(axes.values())])
    mesh = Mesh(devices.reshape(list(axes.values())), tuple(axes))
    src, dst = (NamedSharding(mesh, spec) for spec in specs)
    plain, log = compiled(lambda x: jax.lax.with_sharding_constraint(x + 1, dst), shape, src, dst)
    logs.append(log)
    if WARNING not in log:
        return "no warning", None
    flags = ["--mesh", ",".join(f"{name}={size}" for name, size in axes.items())]
    (found,) = explained(log, *flags)
    in_groups = any("one group" in note for note in found["notes"])
    if in_groups and tell_mesh:
        (found,) = explained(log, *flags, "--src", str(specs[0]), "--dst", str(specs[1]))
    elif in_groups:
        (found,) = explained(log, *flags, "--shape", str(shape))
    elif not tell_mesh:
        (found,) = explained(log)
    assert found["error"] is None and tuple(found["shape"]) == shape, (case, log, found["error"])
    before, whole = collectives(plain)
    permute = 4 * math.prod(dst.shard_shape(shape)) * in_groups  # to line the groups up
    more = before - found["replicating"]["traffic_bytes"]
    assert more > 0 if "copy(%all-gather" in log else more in (0, permute), (case, before)
    assert whole == found["replicating"]["largest_shard_bytes"], (case, whole)
    advice = found["constraints"]
    assert advice, (case, found["no_constraints"])

    better, log = compiled(lambda x: advised(advice["code"], mesh, x + 1), shape, src, dst)
    assert WARNING not in log, (case, advice["code"], log)
    after, largest = collectives(better)
    assert largest <= advice["largest_shard_bytes"] < whole, (case, advice, largest)
    assert after <= advice["traffic_bytes"], (case, advice, after)
    if mesh.size <= 16:
        values = np.arange(math.prod(shape), dtype="float32").reshape(shape)
        assert np.array_equal(better(jax.device_put(values, src)), values + 1), case
    kind = "removed" + " in groups" * in_groups + ", axes guessed" * (in_groups and not tell_mesh)
    return kind, (before, after, advice["traffic_bytes"])


def check_under_grad():
    """The advice for the forward reshard silences both passes, whatever made the value."""
    for axes, shape, *specs in [FIELD[0], *IN_GROUPS]:
        devices = np.array(jax.devices()[: math.prod(axes.values())])
        mesh = Mesh(devices.reshape(list(axes.values())), tuple(axes))
        src, dst = (NamedSharding(mesh, spec) for spec in specs)
        flags = ["--mesh", ",".join(f"{name}={size}" for name, size in axes.items())]
        flags += ["--src", str(specs[0]), "--dst", str(specs[1])]
        values = np.linspace(-1, 1, math.prod(shape), dtype="float32").reshape(shape)
        for before in (jax.numpy.tanh, jax.nn.gelu, lambda x: x * jax.numpy.exp(x)):

            def gradient(code, before=before, mesh=mesh, src=src, dst=dst, shape=shape):
                def loss(a):
                    y = jax.lax.with_sharding_constraint(advised(code, mesh, before(a)), dst)
                    return (jax.numpy.sin(y) ** 2).sum()

                return compiled(jax.grad(loss), shape, src, src)

            plain, log = gradient("")
            advice = explained(log, *flags)[0]["constraints"]["code"]
            better, log = gradient(advice)
            assert WARNING not in log, (specs, advice, log)
            x = jax.device_put(values, src)
            np.testing.assert_allclose(better(x), plain(x), atol=1e-5)


def check_odd_ends():
    """Ends on two meshes that have no common refinement, and ends that XLA pads."""
    devices = np.array(jax.devices()[:12])
    first, second = Mesh(devices.reshape(3, 4), ("x", "y")), Mesh(devices.reshape(2, 6), ("a", "b"))
    whole = NamedSharding(first, P())
    for shape, other, spec in [
        ((12, 12, 12), second, P(None, None, ("b", "a"))),
        ((12, 12, 12), second, P(None, "a", "b")),
        ((10, 7, 13), first, P(None, None, ("y", "x"))),
        ((10, 7, 24), first, P(None, None, ("y", "x"))),
        ((12, 12, 13), first, P(None, None, ("y", "x"))),
    ]:
        ends = NamedSharding(first, P("x", "y")), NamedSharding(other, spec)

        def through(code, ends=ends, shape=shape):
            def function(x):
                x = jax.lax.with_sharding_constraint(x + 1, ends[0])
                return jax.lax.with_sharding_constraint(advised(code, first, x), ends[1]).sum()

            return compiled(function, shape, whole, whole)[1]

        (found,) = explained(through(""), "--mesh", "x=3,y=4", "--shape", str(shape))
        assert WARNING not in through(found["constraints"]["code"]), (shape, spec)


def check_one_device(logs):
    """A host callback runs on device 0, and no constraint keeps its result from being copied."""
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    whole, dst = NamedSharding(mesh, P()), NamedSharding(mesh, P("x", "y"))

    def through(spec):
        def function(x):
            x = jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
            return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec)) + 1

        return compiled(function, (8, 8), whole, dst)

    logs.append(log := through(dst.spec)[1])
    (found,) = explained(log)
    assert found["shape"] == [8, 8] and "on one device" in found["no_constraints"], found
    for spec in (P(), P("x"), P(None, "y"), P(("y", "x"))):
        executable, log = through(spec)
        assert collectives(executable)[1] == 8 * 8 * 4 and "all-reduce" in executable.as_text(), (
            spec
        )
        assert (WARNING in log) == (spec != P()), spec


def check_inside_shard_map(logs):
    """The warning is about the axes that are not manual, and so is the advice."""
    mesh = Mesh(np.array(jax.devices()[:16]).reshape(2, 4, 2), ("m", "x", "y"))
    src, dst = (NamedSharding(mesh, spec) for spec in (P("m"), P("m", ("x", "y"))))

    def through(specs):
        def inner(x):
            for spec in specs:
                x = jax.lax.with_sharding_constraint(x, spec)
            return x

        outer = jax.shard_map(inner, mesh=mesh, in_specs=P("m"), out_specs=P("m"), axis_names={"m"})
        return compiled(outer, (32, 16, 16), src, dst)[1]

    ends = FIELD[0][2:]
    logs.append(log := through(ends))
    (found,) = explained(log, "--mesh", "x=4,y=2")
    between = [eval(spec, {"P": P}) for spec in found["constraints"]["specs"]]
    assert found["shape"] == [16, 16, 16] and WARNING not in through([ends[0], *between, ends[1]])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gspmd", action="store_true", help="the partitioner before Shardy")
    parser.add_argument("--grad-only", action="store_true", help="only the advice under jax.grad")
    parser.add_argument("--save", type=Path, help="keep the field cases' log")
    given = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 256)
    jax.config.update("jax_use_shardy_partitioner", not given.gspmd)
    check_under_grad()
    if given.grad_only:
        return
    logs = []
    for case in FIELD:
        for tell_mesh in (True, False):
            outcome, figures = check(case, tell_mesh=tell_mesh, logs=logs)
            assert outcome == "removed", (case, outcome)
        print(f"{case[2]} to {case[3]}: bytes before, after and predicted: {figures}")
    for case in IN_GROUPS:
        for tell_mesh in (True, False):
            assert "in groups" in check(case, tell_mesh=tell_mesh, logs=logs)[0], case
    check_odd_ends()
    check_one_device(logs)
    check_inside_shard_map(logs)
    if given.save:
        given.save.write_text("".join(logs))
    rng = random.Random(given.seed)
    results = [check(random_case(rng), tell_mesh=n % 2, logs=logs) for n in range(given.pairs)]
    outcomes = [outcome for outcome, _ in results]
    print({outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})
    figures = [figures for _, figures in results if figures]
    if not figures:
        sys.exit("no random pair made XLA warn, so no advice was checked")
    savings = [before / after for before, after, _ in figures]
    errors = [after / predicted for _, after, predicted in figures]
    print(
        f"traffic before / after: geometric mean {statistics.geometric_mean(savings):.2f}, "
        f"{min(savings):.2f} to {max(savings):.2f}\n"
        f"compiled / predicted: equal in {errors.count(1)} of {len(errors)}, "
        f"{min(errors):.2f} to {max(errors):.2f}"
    )


if __name__ == "__main__":
    main()
