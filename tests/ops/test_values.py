"""Every rule's plans run on the emulator, and give what numpy gives."""

import os
import random

import numpy as np
import pytest

from placements import parse_layout
from planner.backends import Emulator
from planner.ops import infer
from planner.ops.rules import RULES
from tests.ops.calls import CALLS, Case
from tests.support import oracle, problems

SEEDS = int(os.environ.get("RESHARD_TEST_OP_CASES", 1))


def run(name, case):
    held = []
    case.converted(lambda layout, whole, shards: held.append(shards))
    plan = infer(name, *case.args, dst=case.dst, **case.kwargs)
    fitted = [Emulator().run(move, shards) for move, shards in zip(plan.inputs, held, strict=True)]
    ranks = plan.outputs[0].src.mesh.process_ids
    computed = {rank: plan.compute(rank, *[each[rank] for each in fitted]) for rank in ranks}
    for at, (move, expected) in enumerate(zip(plan.outputs, case.expected, strict=True)):
        assert (move.dst.shape, move.dst.dtype) == (expected.shape, expected.dtype)
        assert case.dst is None or move.dst == case.dst[at]
        result = Emulator().run(move, {rank: computed[rank][at] for rank in ranks})
        oracle.check(move.dst, result, expected, tolerance=case.tolerance)
    for end in [*(move.dst for move in plan.inputs), *(move.src for move in plan.outputs)]:
        assert end == parse_layout(str(end), mesh=end.mesh, shape=end.shape, dtype=end.dtype)


@pytest.mark.parametrize("name", CALLS)
def test_random_calls(name):
    for seed in range(SEEDS):
        rng = random.Random(f"{name} {seed}")
        case = Case(name, rng, problems.mesh(rng, 4 if seed < 2 else 6))
        try:
            run(name, case)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {case.args} {case.kwargs} to {case.dst}") from error


def test_every_rule_has_a_random_call():
    """The ufuncs share one rule, of which those that pass a Partial are all tried."""
    tried = {RULES[name] for name in CALLS}
    ufuncs = {name for name in RULES if isinstance(getattr(np, name, None), np.ufunc)}
    assert not [name for name, rule in RULES.items() if rule not in tried and name not in ufuncs]
