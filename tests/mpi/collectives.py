"""Cases of guards.py for MPI's own collectives, and for the memory order of messages."""

import itertools
from collections import Counter
from unittest import mock

import numpy as np
from mpi4py import MPI

from planner.backends import MPIBackend, running
from planner.backends.mpi import groups, style
from planner.program import chunks
from tests.mpi.common import (
    RANK,
    WORLD,
    all_raise,
    error_of,
    plan_of,
    runs_right,
    shard,
)
from tests.support import oracle

in_any_group = mock.patch.object(style, "LEAST_GROUP", 2)
CALLS = Counter()
MAKE = groups.Communicators.make
counted = mock.patch.object(groups.Communicators, "make", lambda *given: Counting(MAKE(*given)))


class Counting(MPI.Intracomm):
    """A communicator that counts its nonblocking calls. mpi4py's copies of it are of this class."""

    def __getattribute__(self, name):
        if name in ("Isend", "Irecv") or name.startswith(("Iall", "Ireduce")):
            CALLS[name] += 1
        return super().__getattribute__(name)


def calls_of(function, *arguments, **options):
    CALLS.clear()
    function(*arguments, **options)
    return dict(CALLS)


@in_any_group
@counted
def calls_do_not_grow_with_the_group(_):
    expected = {
        ("S0", "S1"): ["Ialltoallv"],
        ("S0", "R"): ["Ialltoallv"],
        ("P", "S1"): ["Ialltoallv"],
        ("P", "R"): ["Ialltoallv", "Ialltoallv"],
    }
    with MPIBackend(Counting(WORLD)) as mpi:
        for (ends, names), size in itertools.product(expected.items(), (2, 3, 4)):
            plan = plan_of(*ends, mesh=f"x={size}", shape=(12, 12))
            again = mpi.prepare(plan)
            runs_right(mpi, plan, again)
            wanted = Counter(names + ["Isend", "Irecv"] * len(names)) if size > RANK else {}
            assert calls_of(again, shard(plan)) == wanted


@in_any_group
def chunks_rounds_and_every_width_of_dtype(_):
    small = mock.patch.multiple(chunks, ROUND_BYTES=256, LEAST_MESSAGE_BYTES=8)
    with small, MPIBackend() as mpi:
        for dtype, rows in (("int8", 149), ("bfloat16", 75), ("complex128", 11)):
            for ends in (("S1", "R"), ("P", "R")):
                plan = plan_of(*ends, "x=4@2,0,3,1", shape=(rows, 7), dtype=dtype)
                assert chunks.in_chunks(plan).rounds > 1
                runs_right(mpi, plan)
        plan = plan_of("P", "S1", shape=(9, 3), max_scratch=100)
        assert plan.rounds > 1
        runs_right(mpi, plan)


@counted
def the_librarys_reductions(mpi):
    ops = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    dtypes = ["int8", "uint16", "int32", "int64", "uint64", "float32"]
    with MPIBackend(Counting(WORLD), reductions="library") as library:
        for (op, ufunc), dtype in itertools.product(ops.items(), dtypes):
            rng = np.random.default_rng(0)
            if dtype[0] == "f":
                values = rng.integers(-4, 5, (4, 67, 3)).astype(dtype)
                values[np.arange(4), np.arange(4)] = np.nan
            else:  # over the whole range, so sums wrap
                limits = np.iinfo(dtype)
                values = rng.integers(limits.min, limits.max, (4, 67, 3), dtype)
            whole = ufunc.reduce(values, dtype=dtype)
            result = library.run(plan_of(f"P({op})", "R", shape=(67, 3), dtype=dtype), values[RANK])
            np.testing.assert_array_equal(result, whole, f"{op} of {dtype}")
        for src, dst, mesh, shape in (
            ("P", "S1", "x=4@3,1,0,2", (8, 8)),
            ("P(avg)", "S0", "x=4", (7, 5)),
            ("P", "S0", "x=4", (2, 5)),
            ("P,S0", "R,S1", "x=2,y=2", (6, 6)),
            ("S1,P(avg)", "S1,R", "x=2,y=2", (5, 1)),
        ):
            for dtype in ("float32", "complex128"):
                runs_right(library, plan_of(src, dst, mesh, shape=shape, dtype=dtype))
        for dst, name in (("R", "Iallreduce"), ("S0", "Ireduce_scatter_block")):
            plan = plan_of("P", dst)
            assert calls_of(library.prepare(plan), shard(plan)) == {name: 1, "Isend": 1, "Irecv": 1}
    with MPIBackend(reductions="library" if RANK else "ordered") as mixed:
        all_raise("reductions='library'", mixed.run, plan, shard(plan))
    assert "reductions must be" in error_of(MPIBackend, reductions="fast")


def memory_orders_may_be_mixed_and_may_change(_):
    """Each call has one letter for each rank's arrays. The thresholds say when the ranks vote."""
    calls = ["FFFF", "FCFF", "CCCC"]
    never = 2**62
    for least, once, always, ends in (
        (2, 0, 0, ("S0", "S1")),
        (never, 0, never, ("S1", "R")),
        (2, never, never, ("P", "S1")),
    ):
        votes = mock.patch.multiple(running, VOTE_ONCE_BYTES=once, VOTE_ALWAYS_BYTES=always)
        with votes, mock.patch.object(style, "LEAST_GROUP", least), MPIBackend() as mpi:
            for order in "CF":
                plan = plan_of(*ends, shape=(9, 10))
                again, local = mpi.prepare(plan, order=order), shard(plan)
                wanted = mpi.run(plan, local)
                oracle.check(
                    plan.dst, dict(enumerate(WORLD.allgather(wanted))), oracle.make(plan.src)[0]
                )
                for letters in calls:
                    mine = np.array(local, order=letters[RANK])
                    out = np.zeros_like(wanted, order=letters[RANK])
                    new = mpi.run(plan, mine, order=letters[RANK])
                    assert new.flags[f"{letters[RANK]}_CONTIGUOUS"]
                    for result in (again(mine, out=out), new, last := again(mine)):
                        assert np.array_equal(result, wanted)
                    assert last.flags[f"{order}_CONTIGUOUS"]


def a_wrong_order_on_one_rank_raises_on_all(mpi):
    plan, order = plan_of(), "K" if RANK == 2 else "F"
    all_raise("order must be", mpi.run, plan, shard(plan), order=order)
    all_raise("order must be", mpi.prepare, plan, order=order)


@in_any_group
def groups_beyond_the_limit_are_not_kept_and_none_leaks(_):
    """With room for two groups, the rest each get a communicator for one call."""
    made = []

    def make(*given):
        made.append(MAKE(*given))
        return made[-1]

    limit = mock.patch.object(groups, "MOST_GROUPS", 2)
    with limit, mock.patch.object(groups.Communicators, "make", make), MPIBackend() as mpi:
        for size in (2, 3):  # some members will have room when others have none
            for ranks in itertools.combinations("0123", size):
                plan = plan_of("S0", "R", f"x={size}@{','.join(ranks)}")
                runs_right(mpi, plan)
                runs_right(mpi, plan)
        kept = sum(comm != MPI.COMM_NULL for comm in made)
        assert kept == [2, 2, 2, 0][RANK] and len(made) == 12 - kept
    assert all(comm == MPI.COMM_NULL for comm in made)


@in_any_group
def a_rank_that_misses_a_collective_is_named(_):
    plan = plan_of("S0", "R", "x=3")
    for has_communicator in (False, True):
        with MPIBackend(timeout=60) as mpi:
            again = mpi.prepare(plan)
            if has_communicator:
                again(shard(plan))
            WORLD.Barrier()
            mpi.transport.wire.timeout = 0.2
            errors = WORLD.allgather(error_of(again, shard(plan)) if RANK < 2 else None)
            assert "waited 0.2 s for rank 2" in errors[0] and "waited 0.2 s" in errors[1]
            mpi.transport.wire.abandon(())  # as rank 2 has messages that it never read


@in_any_group
def collectives_out_of_turn_do_not_take_each_others_data(_):
    plans = [plan_of(), plan_of(dtype="int32")]
    with MPIBackend(timeout=60) as mpi:
        calls = [mpi.prepare(plan) for plan in plans]
        mpi.transport.wire.timeout = 0.2
        assert "same order" in error_of(calls[RANK // 2], shard(plans[RANK // 2]))
        WORLD.Barrier()


CASES = [
    calls_do_not_grow_with_the_group,
    chunks_rounds_and_every_width_of_dtype,
    the_librarys_reductions,
    memory_orders_may_be_mixed_and_may_change,
    a_wrong_order_on_one_rank_raises_on_all,
    groups_beyond_the_limit_are_not_kept_and_none_leaks,
    a_rank_that_misses_a_collective_is_named,
    collectives_out_of_turn_do_not_take_each_others_data,
]
