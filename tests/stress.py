"""Many random reshards on the emulator: python -m tests.stress COUNT [FIRST_SEED]."""

import contextlib
import random
import sys
import traceback

from placements import Layout, Partial
from planner import PlanError, plan_reshard
from planner.backends import Emulator
from tests.support import checks, extremes, problems


def problem(rng):
    return rng.choice([problems.pair, problems.even_pair])(rng, rng.choice([4, 6, 8, 12]))


def one(rng):
    src, dst = problem(rng)
    topology = problems.topology(rng) if rng.random() < 0.2 else None
    plan = plan_reshard(src, dst, topology=topology)
    kind = rng.random()
    with contextlib.suppress(PlanError):  # no regular plan, or a limit that cannot be met
        if kind < 0.25:
            plan = plan_reshard(src, dst, ops="regular", topology=topology)
        elif kind < 0.35:
            plan = plan_reshard(src, dst, topology=topology, max_scratch=plan.scratch_bytes // 3)
    checks.check_run(plan, strided=rng.random() < 0.3)
    checks.check_figures(plan)


def _with_one_op(rng, layout, dtype):
    op = rng.choice(problems.ops_for(dtype))
    placements = [Partial(op) if p.is_partial() else p for p in layout.placements]
    options = {"shape": layout.shape, "split": layout.split, "sizes": layout.sizes}
    return Layout(layout.mesh, placements, dtype=dtype, **options)


def extreme(rng):
    """Reshard values near the limits of their type, with or without a topology."""
    dtype, ends = rng.choice(extremes.DTYPES), problem(rng)
    for _ in range(3):  # most pairs have no Partial, and those that do are the point here
        ends = ends if ends[0].partial_status else problem(rng)
    src, dst = (_with_one_op(rng, end, dtype) for end in ends)
    topology = problems.topology(rng) if rng.random() < 0.5 else None
    plan = plan_reshard(src, dst, topology=topology)
    if rng.random() < 0.25:
        with contextlib.suppress(PlanError):  # no regular plan
            plan = plan_reshard(src, dst, ops="regular", topology=topology)
    expected, shards = extremes.make(src, rng.randrange(2**32))
    emulator = Emulator()
    extremes.check(src, dst, emulator.run(plan, shards), expected)
    assert emulator.traffic_bytes == plan.traffic_bytes


def main(count, first=0):
    failed = 0
    for seed in range(first, first + count):
        try:
            one(random.Random(seed))
            extreme(random.Random(seed))
        except Exception:
            failed += 1
            print(f"seed {seed}:")
            traceback.print_exc(limit=-3, file=sys.stdout)
    print(f"{count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
