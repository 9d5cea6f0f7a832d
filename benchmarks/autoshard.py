"""`autoshard` and `audit` beside XLA's own layouts and hand-written constraints.

python -m benchmarks.autoshard [bytes | advice | time] [NAME ...]

Bytes are those that a rank sends in the module compiled for 8 or 16 CPU devices, with XLA priced
as `audit` prices it. They are not step times. Nothing is run, so no weights are allocated.
`advice` takes minutes for all 17 steps; name some, or set MAX_COMPILES below audit's default.
"""

import os
import resource
import subprocess
import sys
import time
from statistics import geometric_mean

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "16")

import jax

from benchmarks.training_steps import NAMES, TrainingStep
from planner.interop.jax import audit, autoshard
from planner.interop.jax.auditing import compiled_traffic
from planner.units import bytes_text

BUDGET = {"max_compiles": int(os.environ["MAX_COMPILES"])} if "MAX_COMPILES" in os.environ else {}
TIMED = ["llama.fsdp_tp_sp.grad", "lm*32.fsdp_tp_sp.grad", "lm*32.dp_fsdp_tp.grad"]


def compare_bytes(names):
    print(f"{'step':22} {'ours':>9} XLA/ours hand/ours flops/XLA's predicted/compiled")
    rows = []
    for name in names or NAMES:
        model, by_hand = TrainingStep(name), TrainingStep(name, by_hand=True)
        step = autoshard(model.run, **model.pins)
        ours, xla, hand = (
            compiled_traffic(one.lower(*model.args)) for one in (step, model.jit(), by_hand.jit())
        )
        row = [xla.nbytes / ours.nbytes, hand.nbytes / ours.nbytes]
        row += [ours.matmul_flops / xla.matmul_flops]
        row += [step.plan(*model.args).traffic_bytes / ours.nbytes]
        rows.append(row)
        print(f"{name:22} {bytes_text(ours.nbytes):>9}", *map("{:9.3f}".format, row), flush=True)
    xla, hand, flops, predicted = zip(*rows)
    print(f"XLA / ours: geometric mean {geometric_mean(xla):.3f}, worst {min(xla):.9f}")
    print(f"by hand / ours: geometric mean {geometric_mean(hand):.3f}")
    print(f"our matmul flops / XLA's: at most {max(flops):.4f}")
    print(f"predicted against compiled bytes: within {max(abs(p - 1) for p in predicted):.4%}")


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
    step = autoshard(model.run, **model.pins)
    start = time.process_time()
    jax.make_jaxpr(model.run)(*model.args)  # JAX keeps the trace, and any jit needs it too
    traced = time.process_time()
    plan = step.plan(*model.args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{names[0]}: {len(plan.graph.ops)} ops; CPU seconds: {traced - start:.2f} for JAX to "
        f"trace, {time.process_time() - traced:.2f} to plan; peak {bytes_text(peak)}; "
        f"gap {plan.gap:.3%}; traffic {bytes_text(plan.traffic_bytes)}"
    )


if __name__ == "__main__":
    parts = {"bytes": compare_bytes, "advice": compare_advice, "time": time_planning}
    parts[sys.argv[1] if sys.argv[1:] else "bytes"](sys.argv[2:])
