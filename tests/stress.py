"""Many random reshards on the emulator: python -m tests.stress COUNT [FIRST_SEED]."""

import contextlib
import random
import sys
import traceback

from planner import PlanError, plan_reshard
from tests.support import checks, problems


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


def main(count, first=0):
    failed = 0
    for seed in range(first, first + count):
        try:
            one(random.Random(seed))
        except Exception:
            failed += 1
            print(f"seed {seed}:", *map(repr, problem(random.Random(seed))), sep="\n  ")
            traceback.print_exc(limit=-3, file=sys.stdout)
    print(f"{count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
