"""What the cases on 4 ranks share."""

from mpi4py import MPI

from placements import parse_layout
from planner import PlanError, plan_reshard
from tests.support import oracle

WORLD = MPI.COMM_WORLD
RANK = WORLD.rank


def plan_of(src="S0", dst="S1", mesh="x=4", to=None, shape=(8, 8), dtype="float32", **options):
    ends = ((src, mesh), (dst, to or mesh))
    layouts = [parse_layout(text, mesh=on, shape=shape, dtype=dtype) for text, on in ends]
    return plan_reshard(*layouts, **options)


def shard(plan):
    return oracle.make(plan.src)[1].get(RANK)


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except PlanError as error:
        return str(error)
    return None


def all_raise(words, function, *arguments, **options):
    errors = WORLD.allgather(error_of(function, *arguments, **options))
    assert errors[0] and words in errors[0] and set(errors) == {errors[0]}, errors


def runs_right(mpi, plan, call=None):
    expected, shards = oracle.make(plan.src)
    result = call(shards.get(RANK)) if call else mpi.run(plan, shards.get(RANK))
    results = {rank: r for rank, r in enumerate(WORLD.allgather(result)) if r is not None}
    oracle.check(plan.dst, results, expected)
