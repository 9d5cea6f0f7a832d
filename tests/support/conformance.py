"""The plans that every backend must run."""

import random

from planner import PlanError, plan_reshard
from tests.support import data, problems


def plans(ranks, count, first=0):
    """Yield (name, plan): the field cases that fit on `ranks` ranks, then `count` random ones."""
    for case in data.load("field_cases")["cases"]:
        src, dst = data.small_field_pair(case)
        if max(src.mesh.process_ids + dst.mesh.process_ids) < ranks:
            yield case["id"], plan_reshard(src, dst)
    for seed in range(first, first + count):
        rng = random.Random(seed)
        src, dst = problems.pair(rng, ranks)
        plan = plan_reshard(src, dst, topology=problems.topology(rng) if seed % 5 == 0 else None)
        try:
            if seed % 4 == 1:
                plan = plan_reshard(src, dst, ops="regular")
            elif seed % 8 == 2:
                plan = plan_reshard(src, dst, max_scratch=plan.scratch_bytes // 2)
        except PlanError:
            pass
        yield f"seed-{seed}", plan
