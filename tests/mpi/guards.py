"""On 4 ranks: mistakes that must not hang or damage anything. Prints the name of each case."""

import gc
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

from planner import Plan
from planner.backends import Emulator, MPIBackend, interpreter
from planner.backends.mpi import agreement, style
from planner.program import chunks
from planner.program.jobs import PlanJob
from tests.mpi import collectives, commands, memory
from tests.mpi.common import RANK, WORLD, all_raise, error_of, plan_of, runs_right, shard
from tests.support import oracle


def different_plans_raise_one_error_and_leave_the_backend_working(mpi):
    usual = plan_of()
    others = [
        plan_of(dst="R"),
        plan_of(dst="S0"),
        plan_of(dtype="int32"),
        plan_of(shape=(8, 12)),
        plan_of(max_scratch=usual.scratch_bytes // 2),
        plan_of(mesh="x=4@3,2,1,0"),
        plan_of(mesh="x=5"),
    ]
    for number, other in enumerate(others):
        plan = other if number % 4 == RANK else usual
        all_raise("different plans", mpi.run, plan, shard(plan))
        all_raise(f"rank {number % 4}: ", mpi.prepare, plan)
        runs_right(mpi, usual)
    all_raise("check=True", mpi.prepare, usual, check=RANK == 2)
    all_raise("uses rank 4, and there are only 4", mpi.prepare, others[-1])
    all_raise("uses rank 4, and there are only 4", mpi.run, others[-1], shard(usual)[:1])
    runs_right(mpi, Plan.from_json(usual.to_json()) if RANK % 2 else usual)


def plans_on_different_ranks_raise_one_error(mpi):
    for meshes in (
        ["x=2", "x=4", "x=4", "x=4"],
        ["x=4", "x=4", "x=4", "x=2@2,3"],
        ["x=3", "x=3", "x=3@1-3", "x=3@1-3"],
    ):
        plan = plan_of(mesh=meshes[RANK])
        all_raise("different plans", mpi.run, plan, shard(plan))
        runs_right(mpi, plan_of())


def a_wrong_array_on_one_rank_raises_on_all(mpi):
    plan = plan_of()
    good, out = shard(plan), np.empty((8, 2), "float32")
    frozen = out.copy()
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(out, strides=(4, 4))
    faults = [
        ("is float32[8, 2], not float32[2, 8]", good.T, None),
        ("is float64[2, 8]", good.astype(float), None),
        ("is >f4[2, 8]", good.astype(">f4"), None),
        ("has no shard", None, None),
        ("not a list", good.tolist(), None),
        ("not a MaskedArray", np.ma.array(good), None),
        ("out is int32[8, 2]", good, out.astype("int32")),
        ("out is read-only", good, frozen),
        ("out overlaps its input", good, good.reshape(8, 2)),
        ("elements may overlap", good, repeating),
    ]
    checked = mpi.prepare(plan, check=True)
    for number, (words, *arrays) in enumerate(faults):
        local, into = arrays if number % 4 == RANK else (good, out)
        out[:] = -1
        all_raise(words, mpi.run, plan, local, out=into)
        all_raise(f"rank {number % 4}", checked, local, out=into)
        assert (out == -1).all()
    all_raise("(ranks 1-3 also had a fault)", mpi.run, plan, good.T)
    runs_right(mpi, plan, checked)
    across = plan_of(mesh="x=2", to="x=2@2,3")
    all_raise("rank 2 is not in the source mesh", mpi.run, across, np.ones((4, 8), "float32"))
    scalar = plan_of("P", "R", shape=())
    all_raise("read-only", mpi.run, scalar, np.float32(1), out=np.float32(0))


def running_out_of_memory_on_one_rank_raises_on_all(mpi):
    plan, local = plan_of(), shard(plan_of())
    with mock.patch.object(
        np, "empty", mock.Mock(side_effect=MemoryError) if RANK == 3 else np.empty
    ):
        errors = [error_of(mpi.run, plan, local), error_of(mpi.prepare, plan)]
    assert all("rank 3 ran out of memory" in error for error in errors)


def agreement_in_stages(_):
    for radix in (2, 3):
        with mock.patch.object(agreement, "RADIX", radix), MPIBackend(timeout=60) as mpi:
            different_plans_raise_one_error_and_leave_the_backend_working(mpi)


def an_unchecked_call_raises_alone_and_can_be_made_again(mpi):
    plan = plan_of()
    again = mpi.prepare(plan)
    if RANK == 1:
        assert "rank 1's shard is" in error_of(again, shard(plan).T)
    runs_right(mpi, plan, again)


def other_ranks_return_at_once(mpi):
    plan = plan_of(mesh="x=2@1,3")
    if RANK not in (1, 3):
        assert mpi.run(plan, None) is None and mpi.prepare(plan, check=True)(None) is None
    WORLD.Barrier()
    if RANK in (1, 3):
        assert mpi.run(plan, shard(plan)).shape == (8, 4)


def a_missing_rank_is_named_after_the_timeout(_):
    plan = plan_of()
    with MPIBackend(timeout=0.2) as mpi:
        if RANK != 2:
            error = error_of(mpi.run, plan, shard(plan))
            assert "waited 0.2 s for rank" in error and "2" in error.partition(" for ")[2][:12]
            assert "make a new one" in error_of(mpi.run, plan, shard(plan))
        WORLD.Barrier()


def prepared_plans_out_of_turn_do_not_take_each_others_data(_):
    plans = [plan_of(mesh="x=2"), plan_of(mesh="x=2", dtype="int32")]
    with MPIBackend(timeout=60) as mpi:
        calls = [mpi.prepare(plan) for plan in plans]
        mpi.transport.wire.timeout = 0.2
        if RANK < 2:
            assert "same order" in error_of(calls[RANK], shard(plans[RANK]))
        WORLD.Barrier()


def the_callers_messages_never_match(mpi):
    plan, note = plan_of("P", "R"), np.zeros(64, "int64")
    anything = WORLD.Irecv(note, MPI.ANY_SOURCE, MPI.ANY_TAG)
    mpi.run(plan, shard(plan))
    assert not anything.Test()
    WORLD.Barrier()
    WORLD.Send(np.full(64, RANK), (RANK + 1) % 4, 9)
    anything.Wait()
    assert (note == (RANK - 1) % 4).all()
    tags = [0, 1 + int.from_bytes(PlanJob(plan).subject.digest) % 32767]
    early = [WORLD.isend("mine", (RANK + 1) % 4, tag) for tag in tags]
    runs_right(mpi, plan)
    assert [WORLD.recv(tag=tag) for tag in tags] == ["mine", "mine"]
    MPI.Request.waitall(early)


def ranks_are_those_of_the_given_communicator(_):
    half, plan = WORLD.Split(RANK % 2, -RANK), plan_of("S0", "R", mesh="x=2", shape=(2,))
    with MPIBackend(half) as mpi:
        assert mpi.run(plan, np.full(1, RANK, "float32")).tolist() == [RANK % 2 + 2, RANK % 2]
        again = mpi.prepare(plan)
    half.Free()
    assert "closed" in error_of(mpi.prepare, plan) and "closed" in error_of(again, None)
    for comm in (MPI.COMM_NULL, half, "world"):
        assert "intracommunicator" in error_of(MPIBackend, comm)
    for timeout in (0, "1", float("nan"), True):
        assert "timeout must be" in error_of(MPIBackend, timeout=timeout)


def long_messages_are_split(_):
    class Counting:
        def __init__(self, comm):
            self.comm, self.lengths = comm, []

        def __getattr__(self, name):
            return getattr(self.comm, name)

        def Irecv(self, data, *arguments):
            self.lengths.append(data.nbytes)
            return self.comm.Irecv(data, *arguments)

    with mock.patch.object(style, "MAX_MESSAGE_BYTES", 7), MPIBackend() as mpi:
        counting = mpi.transport.wire.comm = Counting(mpi.transport.wire.comm)
        for src, dst in (("S0", "S1"), ("S1", "R"), ("P", "R"), ("P", "S1")):
            runs_right(mpi, plan_of(src, dst, shape=(9, 10)))
    assert max(counting.lengths) == 7 and len(counting.lengths) > 100


def rounds_that_are_too_many_to_store(_):
    with mock.patch.object(interpreter, "MAX_STORED_ROUNDS", 1), MPIBackend() as mpi:
        plan = plan_of("P", "S1", shape=(21, 10), max_scratch=400)
        assert plan.rounds > 4
        runs_right(mpi, plan)


def replicas_of_a_reduction_have_the_same_bits(mpi):
    for dtype in ("float32", "float16", "bfloat16", "complex64"):
        for mesh, src, dst in (("x=4", "P", "R"), ("x=2,y=2", "P(avg),S0", "R,R")):
            plan = plan_of(src, dst, mesh, shape=(33, 31), dtype=dtype)
            shapes = [plan.src.local_shape(rank) for rank in range(4)]
            values = [
                np.random.default_rng(r).normal(size=shapes[r]).astype(dtype) for r in range(4)
            ]
            results = WORLD.allgather(mpi.run(plan, values[RANK]).tobytes())
            assert set(results) == {Emulator().run(plan, dict(enumerate(values)))[0].tobytes()}
            if (dtype, src) == ("float32", "P"):
                assert results[0] == (values[0] + values[1] + values[2] + values[3]).tobytes()
                assert results[0] != (values[3] + values[2] + values[1] + values[0]).tobytes()


def next_handles():
    """MPI hands out the lowest or the latest free handle, so a leak changes these."""
    made = [MPI.COMM_SELF.Dup(), MPI.BYTE.Create_contiguous(3)]
    handles = [handle.py2f() for handle in made]
    for handle in made:
        handle.Free()
    return handles


def ten_thousand_runs_leak_nothing(_):
    plan = plan_of("S0", "S1", mesh="x=2")
    pair, local = WORLD.Split(RANK // 2), np.ones((4, 8), "float32")
    before = next_handles()
    leaked = MPI.BYTE.Create_contiguous(2), MPI.COMM_SELF.Dup()
    seen = [a != b for a, b in zip(before, next_handles())]
    # Open MPI numbers a datatype only when asked, so there a leak of one would not show.
    assert seen[0] and (seen[1] or MPI.get_vendor()[0] == "Open MPI"), "this test could not fail"
    for handle in leaked:
        handle.Free()
    before = next_handles()
    if RANK < 2:
        with MPIBackend(pair) as mpi:
            for _ in range(9_700):
                mpi.run(plan, local)
            gc.collect()
            tracemalloc.start()
            for _ in range(300):
                mpi.prepare(plan)(local)
            assert tracemalloc.get_traced_memory()[0] < 8_000
            tracemalloc.stop()
    else:
        for _ in range(2_100):  # MPICH has room for 2,048 communicators
            MPIBackend(MPI.COMM_SELF).close()
    assert next_handles() == before
    done = WORLD.Ibarrier()
    while not done.Test():
        time.sleep(0.01)
    pair.Free()


def scratch_stays_within_the_plans_figure(mpi):
    for name, plan in memory.plans():
        local, out = (
            np.zeros(end.local_shape(RANK), end.dtype, order) if RANK in end.mesh else None
            for end, order in ((plan.src, "CF"[RANK == 1]), (plan.dst, "CF"[RANK == 2]))
        )
        with memory.Peak() as peak:
            again = mpi.prepare(plan)
            again(local, out=out)
        assert peak.arrays <= plan.scratch_bytes + memory.ROUTING_BYTES, (name, peak.arrays)
        assert peak.bytes <= plan.scratch_bytes + memory.INDEX_BYTES, (name, peak.bytes)


def large_plans_run_in_chunks_with_the_same_bits(_):
    small = mock.patch.multiple(chunks, ROUND_BYTES=64, LEAST_MESSAGE_BYTES=8)
    with small, MPIBackend() as mpi:
        for src, dst in (("S0,S0", "S1,S1"), ("P,P", "R,R"), ("S0,P", "R,S1"), ("P,S1", "R,R")):
            plan = plan_of(src, dst, "x=2,y=2", shape=(37, 12), ops="regular")
            assert chunks.in_chunks(plan).rounds > 2
            shards = {rank: np.sin(array) for rank, array in oracle.make(plan.src)[1].items()}
            expected = Emulator().run(plan, shards)[RANK]
            assert mpi.run(plan, shards[RANK]).tobytes() == expected.tobytes()


def prepared_plans_share_scratch_and_allocate_none_when_called(mpi):
    plan = plan_of(shape=(1024, 1024))
    local, out = np.ones((256, 1024), "float32"), np.empty((1024, 256), "float32")
    with memory.Peak() as making:
        calls = [mpi.prepare(plan) for _ in range(5)]
    with memory.Peak() as calling:
        calls[0](local, out=out)
    assert local.nbytes // 2 < making.bytes < local.nbytes and calling.bytes < 8192


def backends_that_are_dropped_without_closing_do_not_pile_up(mpi):
    for _ in range(3):
        MPIBackend()
    alone = [MPIBackend(MPI.COMM_SELF).size for _ in range(2100)]  # MPICH has room for 2,046
    assert alone == [1] * 2100
    with pytest.warns(RuntimeWarning, match="close"):
        kept = [MPIBackend(MPI.COMM_SELF) for _ in range(1000)]
    for backend in kept:
        backend.close()
    runs_right(mpi, plan_of())


CASES = [
    different_plans_raise_one_error_and_leave_the_backend_working,
    plans_on_different_ranks_raise_one_error,
    a_wrong_array_on_one_rank_raises_on_all,
    running_out_of_memory_on_one_rank_raises_on_all,
    agreement_in_stages,
    an_unchecked_call_raises_alone_and_can_be_made_again,
    other_ranks_return_at_once,
    the_callers_messages_never_match,
    ranks_are_those_of_the_given_communicator,
    long_messages_are_split,
    rounds_that_are_too_many_to_store,
    replicas_of_a_reduction_have_the_same_bits,
    ten_thousand_runs_leak_nothing,
    scratch_stays_within_the_plans_figure,
    large_plans_run_in_chunks_with_the_same_bits,
    commands.the_check_of_reshard_run_finds_damage,
    commands.the_commands_run_check_and_refuse,
    *collectives.CASES,
    prepared_plans_share_scratch_and_allocate_none_when_called,
    backends_that_are_dropped_without_closing_do_not_pile_up,
    a_missing_rank_is_named_after_the_timeout,
    prepared_plans_out_of_turn_do_not_take_each_others_data,
]

if __name__ == "__main__":
    with MPIBackend(timeout=60) as backend:
        for case in CASES:
            case(backend)
            WORLD.Barrier()
            if RANK == 0:
                print("ok", case.__name__)
