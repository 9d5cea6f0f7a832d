"""`autoshard` and `audit` beside XLA's own layouts and hand-written constraints.

python -m benchmarks.autoshard [bytes | advice | time | flax | calls] [NAME ...]

Bytes are those that a rank sends in the module compiled for 8 or 16 CPU devices, with XLA priced
as `audit` prices it. They are not step times. Nothing is run, so no weights are allocated.
`advice` takes minutes for all 17 steps; name some, or set MAX_COMPILES below audit's default.
`flax` runs smaller steps beside `jax.jit`, and needs `pip install '.[jax]' flax optax`.
`calls` times a call that has 900 arrays.
"""

import os
import resource
import subprocess
import sys
import time
from statistics import geometric_mean

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each device is a thread already

import jax
import numpy as np

from benchmarks.training_steps import NAMES, TrainingStep, pinned_jit
from planner.graph import plan_graph
from planner.interop.jax import audit, autoshard
from planner.interop.jax.auditing import compiled_traffic
from planner.interop.jax.footprints import Footprint
from planner.interop.jax.program import Program
from planner.units import bytes_text

BUDGET = {"max_compiles": int(os.environ["MAX_COMPILES"])} if "MAX_COMPILES" in os.environ else {}
TIMED = ["llama.fsdp_tp_sp.grad", "lm*32.fsdp_tp_sp.grad", "lm*32.dp_fsdp_tp.grad"]


def compare_bytes(names):
    print(f"{'step':22} {'ours':>9} XLA/ours hand/ours flops/XLA's")
    rows = []
    for name in names or NAMES:
        model, by_hand = TrainingStep(name), TrainingStep(name, by_hand=True)
        step = autoshard(model.run, **model.pins)
        ours, xla, hand = (
            compiled_traffic(one.lower(*model.args)) for one in (step, model.jit(), by_hand.jit())
        )
        row = [xla.nbytes / ours.nbytes, hand.nbytes / ours.nbytes]
        row += [ours.matmul_flops / xla.matmul_flops]
        rows.append(row)
        note = "falls back" if step.plan(*model.args).falls_back else ""
        cells = map("{:9.3f}".format, row)
        print(f"{name:22} {bytes_text(ours.nbytes):>9}", *cells, note, flush=True)
    xla, hand, flops = zip(*rows)
    print(f"XLA / ours: geometric mean {geometric_mean(xla):.3f}, worst {min(xla):.9f}")
    print(f"by hand / ours: geometric mean {geometric_mean(hand):.3f}")
    print(f"our matmul flops / XLA's: at most {max(flops):.4f}")


def compare_advice(names):
    print(f"{'step':22} XLA/advised XLA/ours lines CPU seconds")
    gains = []
    for name in names or NAMES:
        model, start = TrainingStep(name), time.process_time()
        report = audit(model.run, *model.args, **model.pins, **BUDGET)
        gains.append(report.compiled_bytes / report.advised_bytes)
        print(
            f"{name:22} {gains[-1]:11.3f} {report.compiled_bytes / report.plan.traffic_bytes:8.3f}",
            f"{len(report.constraints):5} {time.process_time() - start:11.1f}",
            flush=True,
        )
    print(
        f"XLA / XLA with advice: geometric mean {geometric_mean(gains):.3f}, worst {min(gains):.3f}"
    )


def time_planning(names):
    """Each step is planned in a new process, so that no price is cached and the peak is its own."""
    if len(names) != 1:
        for name in names or TIMED:
            subprocess.run([sys.executable, "-m", __spec__.name, "time", name], check=True)
        return
    model = TrainingStep(names[0])
    start = time.process_time()
    program = Program(model.run, model.args, **model.pins)  # any jit needs this trace too
    traced = time.process_time()
    plan = plan_graph(program.described().graph)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{names[0]}: {len(plan.graph.ops)} ops; CPU seconds: {traced - start:.2f} for JAX to "
        f"trace, {time.process_time() - traced:.2f} to plan; peak {bytes_text(peak)}; "
        f"gap {plan.gap:.3%}; traffic {bytes_text(plan.traffic_bytes)}"
    )


def beside_jit(run, args, pins):
    """Return our step, jit's, and the arguments laid out for them."""
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(pins["mesh"], spec), pins["in_specs"])
    return autoshard(run, **pins), pinned_jit(run, **pins), jax.device_put(args, shardings)


def time_in_turns(ours, theirs, args, budget=4.0):
    """Return the median of our time over theirs, by the clock and in CPU time, and their CPU time.

    They run in turns, each first in every other one, so that a busy machine slows both alike.
    """

    def seconds(function):
        start = np.array([time.perf_counter(), time.process_time()])
        jax.block_until_ready(function(*args))
        return [time.perf_counter(), time.process_time()] - start

    seconds(ours), seconds(theirs)
    turns, end = [], time.perf_counter() + budget
    while len(turns) < 10 or time.perf_counter() < end:
        order = -1 if len(turns) % 2 else 1
        turns.append([seconds(function) for function in (ours, theirs)[::order]][::order])
    our_times, their_times = np.swapaxes(turns, 0, 1)
    return *np.median(our_times / their_times, 0), np.median(their_times[:, 1])


def compare_flax(names):
    from benchmarks.flax_steps import STEPS, check_alike

    print(f"{'ours / jit':18} {'bytes':>9}     flops      peak      time  CPU time  jit's CPU ms")
    rows = []
    for name in names or STEPS:
        step, jitted, args = beside_jit(*STEPS[name]())
        check_alike(step(*args), jitted(*args))
        ours, theirs = (Footprint.of(one.lower(*args).compile()) for one in (step, jitted))
        fields = ("traffic_bytes", "looped_flops", "peak_bytes")
        row = [getattr(ours, field) / getattr(theirs, field) for field in fields]
        *ratios, seconds = time_in_turns(step, jitted, args)
        rows.append(row + ratios)
        note = "falls back" if step.plan(*args).falls_back else ""
        cells = map("{:9.3f}".format, rows[-1])
        print(f"{name:18}", *cells, f"{seconds * 1e3:13.1f}", note, flush=True)
    for title, summary in (("geometric mean", geometric_mean), ("worst", max)):
        print(f"{title:18}", *[f"{summary(column):9.3f}" for column in zip(*rows)])


def compare_calls(_):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:8], ("x",)), jax.sharding.PartitionSpec("x")
    pins = {"mesh": mesh, "in_specs": spec, "out_specs": spec}
    arrays = {str(at): np.ones(8, "float32") for at in range(900)}
    step, jitted, args = beside_jit(lambda tree: sum(tree.values()), (arrays,), pins)
    by_clock, in_cpu, _ = time_in_turns(step, jitted, args)
    print(f"a call with 900 arrays, ours / jit's: time {by_clock:.3f}, CPU time {in_cpu:.3f}")


if __name__ == "__main__":
    parts = {"bytes": compare_bytes, "advice": compare_advice, "time": time_planning}
    parts |= {"flax": compare_flax, "calls": compare_calls}
    parts[sys.argv[1] if sys.argv[1:] else "bytes"](sys.argv[2:])
