"""On 4 ranks of one host: arrays from MPIBackend.empty, and arrays that a loop brings again.

The argument is a folder of 8 MiB that stands in for /dev/shm in the last case.
"""

import gc
import os
import random
import sys
import time
import warnings
import weakref
from unittest import mock

import numpy as np

from planner.backends import Emulator, MPIBackend
from planner.backends.mpi import arena, persistent, style
from planner.backends.mpi.neighbours import Neighbours
from tests.mpi.common import RANK, WORLD, all_raise, error_of, plan_of
from tests.support import oracle

LARGE = (256, 260)


class Counting:
    """A communicator that notes whom it sends data to. A receipt of 32 bytes is not data."""

    def __init__(self, mpi):
        self.comm, self.peers = mpi.transport.wire.comm, set()
        mpi.transport.wire.comm = self

    def __getattr__(self, name):
        def counted(data, peer, tag):
            if tag and len(data) not in (0, 1, 32):
                self.peers.add(peer)
            return getattr(self.comm, name)(data, peer, tag)

        return counted if name in ("Isend", "Send_init") else getattr(self.comm, name)


def check_calls(call, plan, local, out, seeds=range(3)):
    """Bring new values to each call, and wreck the source the moment that it returns."""
    for seed in seeds:
        expected, shards = oracle.make(plan.src, seed)
        if local is not None:
            local[...] = shards[RANK]
        result = call(local, out=out)
        if local is not None:
            local[...] = 1
        assert out is None or result is out
        results = {rank: it for rank, it in enumerate(WORLD.allgather(result)) if it is not None}
        if RANK == 0:
            oracle.check(plan.dst, results, expected, tolerance=oracle.tolerance(plan.src))
            for rank, emulated in Emulator().run(plan, shards).items():
                assert emulated.tobytes() == results[rank].tobytes()


def any_array(mpi, layout, rng):
    """Return a rank's shard: shared or plain, in either order, and perhaps reversed."""
    array = mpi.empty(layout, order=rng.choice("CCF"))
    if array is not None and rng.random() < 0.3:
        array = array.copy("K")
    return array[::-1] if array is not None and array.ndim and rng.random() < 0.1 else array


def conformance(mpi, count):
    """Run the plans that every backend must, each rank with its own kinds of array."""
    plans, rng = None, random.Random(RANK)
    if RANK == 0:
        from tests.support import conformance

        plans = [plan for _, plan in conformance.plans(WORLD.size, count)]
    with mock.patch.object(style, "LEAST_SHARED_BYTES", 1):
        for plan in WORLD.bcast(plans):
            arrays = [any_array(mpi, layout, rng) for layout in (plan.src, plan.dst)]
            check_calls(mpi.prepare(plan), plan, *arrays, range(2))


def any_mixture_of_arrays_gives_the_emulators_bits(mpi):
    conformance(mpi, 30)


def nothing_is_sent_inside_a_host(_):
    with MPIBackend(timeout=60) as mpi:
        counting = Counting(mpi)
        steps = plan_of("P,S0", "S1,R", mesh="x=2,y=2", shape=LARGE, ops="regular")
        assert len(steps.steps) > 1
        for plan in (
            steps,
            plan_of("P", "R", shape=(1025, 1031)),  # in rounds
            plan_of("S0", "S1", mesh="x=1", to="x=3@1-3", shape=LARGE),
            plan_of("P", "S1", shape=LARGE, max_scratch="64KiB"),
        ):
            local, out = mpi.empty(plan.src), mpi.empty(plan.dst)
            check_calls(mpi.prepare(plan, check=plan is steps), plan, local, out, range(2))
            check_calls(
                lambda local, out, p=plan: mpi.run(p, local, out=out), plan, local, out, [2]
            )
        assert not counting.peers
        check_calls(mpi.prepare(plan), plan, local.copy(), out, [0])
        assert len(counting.peers) == 3


def each_rank_may_bring_other_arrays_to_each_call(_):
    plan, rng = plan_of("P", "S1", shape=LARGE), random.Random(RANK)
    with MPIBackend(timeout=60) as mpi:
        call = mpi.prepare(plan)
        local, out = (np.empty(end.local_shape(RANK), end.dtype) for end in (plan.src, plan.dst))
        check_calls(call, plan, local, out)  # before there is any shared memory
        sources = [local, mpi.empty(plan.src), mpi.empty(plan.src)]
        for seed in range(12):
            check_calls(call, plan, rng.choice(sources), out, [seed])


def a_slow_reader_holds_up_its_owner(mpi):
    plan = plan_of("S0", "R", shape=LARGE)
    local, out, swap = mpi.empty(plan.src), mpi.empty(plan.dst), Neighbours.swap

    def slowly(*arguments):
        return (swap(*arguments), time.sleep(0.1 * (RANK == 1)))[0]

    with mock.patch.object(Neighbours, "swap", slowly):
        check_calls(mpi.prepare(plan), plan, local, out)


def what_was_read_after_its_owner_timed_out_is_refused(_):
    plan, swap = plan_of("S0", "R", mesh="x=2", shape=LARGE), Neighbours.swap
    with MPIBackend(timeout=60) as mpi:
        local, out, call = mpi.empty(plan.src), mpi.empty(plan.dst), mpi.prepare(plan)
        if RANK < 2:
            for _ in range(3):
                call(local, out=out)
            mpi.transport.wire.timeout = 0.3 if RANK == 0 else 60

            def slowly(*arguments):
                receipts = swap(*arguments)
                if RANK == 1:
                    WORLD.recv(source=0)
                return receipts

            with mock.patch.object(Neighbours, "swap", slowly):
                error = error_of(call, local, out=out)
            if RANK == 0:
                WORLD.send(None, 1)
            assert ("waited 0.3 s for rank 1", "rank 0 left the plan")[RANK] in error, error
            assert "make a new one" in error_of(call, local, out=out)
            assert "make a new one" in error_of(mpi.empty, plan.src)
        WORLD.Barrier()


def a_rank_that_leaves_a_loop_is_named_after_the_timeout(_):
    for plan in (plan_of(), plan_of(shape=LARGE)):  # by messages, and through shared memory
        with MPIBackend(timeout=60) as mpi:
            local, out, call = mpi.empty(plan.src), mpi.empty(plan.dst), mpi.prepare(plan)
            check_calls(call, plan, local, out)
            WORLD.Barrier()
            mpi.transport.wire.timeout = 0.3
            if RANK != 2:
                assert "waited 0.3 s for rank" in error_of(call, local, out=out)
            WORLD.Barrier()


def mistakes_raise_on_all(mpi):
    plan = plan_of(shape=LARGE)
    all_raise("different plans", mpi.empty, plan.dst if RANK == 2 else plan.src)
    all_raise("empty takes a Layout", mpi.empty, plan)
    all_raise("NoneType in place of a Layout", mpi.empty, None if RANK == 2 else plan.src)
    all_raise("order must be", mpi.empty, plan.src, order="K" if RANK == 1 else "C")
    all_raise("only 4 ranks", mpi.empty, plan_of(mesh="x=8").src)
    all_raise("too little shared memory", mpi.empty, plan_of(shape=(2**24, 2**24)).src)
    local, out = mpi.empty(plan.src), mpi.empty(plan.dst)
    all_raise("rank 3's shard is", mpi.run, plan, local[: 1 if RANK == 3 else None], out=out)
    with MPIBackend(timeout=60) as other:
        with mock.patch.object(arena, "FOLDER", "/nowhere" if RANK == 1 else arena.FOLDER):
            all_raise("no shared memory could be had in /nowhere", other.empty, plan.src)
        check_calls(other.prepare(plan), plan, other.empty(plan.src), out)  # another backend's out
    assert "closed" in error_of(other.empty, plan.src)


def an_array_that_changed_since_the_last_call_is_checked_again(mpi):
    plan = plan_of(shape=(8, 8))
    call, local, out = mpi.prepare(plan), np.empty((2, 8), "f4"), np.empty((8, 2), "f4")
    check_calls(call, plan, local, out)
    out.flags.writeable = False
    assert "read-only" in error_of(call, local, out=out)
    out.flags.writeable, local.shape = True, (8, 2)
    assert "shard is float32[8, 2]" in error_of(call, local, out=out)
    local.shape, local.dtype = (2, 8), np.dtype("int32")
    assert "shard is int32" in error_of(call, local, out=out)
    local.dtype = np.dtype("float32")
    check_calls(call, plan, local, out)
    watched = weakref.ref(local), weakref.ref(out)
    del local, out
    assert [ref() for ref in watched] == [None, None]


def a_loop_gives_no_warning(mpi):
    """One that is made an error would leave the other ranks waiting."""
    for op in ("sum", "prod", "max", "min"):
        plan = plan_of(f"P({op})", "R", mesh="x=2")
        call, out = mpi.prepare(plan), np.empty((8, 8), "f4")
        local = np.full((8, 8), 3e38 if RANK else 2e38, "f4")
        with warnings.catch_warnings(action="error"):
            for _ in range(3 if RANK < 2 else 0):
                wanted = {"max": 3e38, "min": 2e38}.get(op, np.inf)
                assert (call(local, out=out) == np.float32(wanted)).all()


def a_loop_has_room_for_its_requests(mpi):
    plan = plan_of("P", "R", shape=LARGE)
    with mock.patch.object(persistent, "MOST_REQUESTS", 0):
        check_calls(mpi.prepare(plan), plan, mpi.empty(plan.src), mpi.empty(plan.dst))
    local, out = np.ones(LARGE, "f4"), np.ones(LARGE, "f4")
    for _ in range(20):
        call = mpi.prepare(plan)
        for _ in range(3):
            call(local, out=out)
    gc.collect()
    assert persistent.REQUESTS.has_room(persistent.MOST_REQUESTS - 400)


def a_model_gets_a_dict_of_arrays(mpi):
    wanted = {"cut": plan_of(mesh="x=3", shape=(7, 2)).src, "own": np.empty((RANK, 2), "int8")}
    shapes = {name: (it.shape, it.dtype.name) for name, it in mpi.empty(wanted).items()}
    cut = {"cut": (([3, 3, 1][RANK], 2), "float32")} if RANK < 3 else {}
    assert shapes == cut | {"own": ((RANK, 2), "int8")}
    assert (mpi.empty(wanted["cut"]) is None) == (RANK == 3)


def arrays_outlive_their_backend_and_a_fork(_):
    layout, files = plan_of(shape=(4096, 1024)).src, len(os.listdir("/proc/self/fd"))
    with MPIBackend(timeout=60) as mpi:
        many = mpi.empty(dict.fromkeys(range(2000), plan_of().src))
        assert len(os.listdir("/proc/self/fd")) < files + 10
        view = mpi.empty(layout)[5:].T
        view[...] = RANK + 1
    del mpi, many
    gc.collect()
    if not (child := os.fork()):
        del view
        os._exit(0)
    os.waitpid(child, 0)
    assert (view == RANK + 1).all()
    view += 1
    assert not [name for name in os.listdir(arena.FOLDER) if name.startswith("reshard-")]


def memory_comes_back_and_a_full_folder_is_an_error(_):
    folder = sys.argv[1]
    large, plan = plan_of(shape=(1280, 1024)).src, plan_of("P,S0", "S1,R", "2x2", shape=LARGE)
    with mock.patch.object(arena, "FOLDER", folder), MPIBackend(timeout=60) as mpi:
        for value in range(60):  # more than a rank has mapped, so that it looks for gaps
            kept = mpi.empty(large)
            kept[...] = value
            if value < 59:
                del kept
                WORLD.Barrier()
        all_raise("need 5 MiB", mpi.empty, large)
        with mock.patch.object(arena, "free_bytes", lambda: 2**40):  # another job was quicker
            all_raise("No space left", mpi.empty, large)
            all_raise("No space left", mpi.empty, plan_of(shape=(4096, 2048)).src)  # huge pages
        local, out = mpi.empty(plan.src), mpi.empty(plan.dst)
        if RANK == 0:
            with open(f"{folder}/filler", "wb") as filler:
                filler.write(bytes(arena.free_bytes()))
        WORLD.Barrier()
        check_calls(mpi.prepare(plan), plan, local, out)  # with no room to tell the others
        assert (kept == 59).all()


CASES = [
    any_mixture_of_arrays_gives_the_emulators_bits,
    nothing_is_sent_inside_a_host,
    each_rank_may_bring_other_arrays_to_each_call,
    a_slow_reader_holds_up_its_owner,
    mistakes_raise_on_all,
    an_array_that_changed_since_the_last_call_is_checked_again,
    a_loop_gives_no_warning,
    a_loop_has_room_for_its_requests,
    a_model_gets_a_dict_of_arrays,
    arrays_outlive_their_backend_and_a_fork,
    what_was_read_after_its_owner_timed_out_is_refused,
    a_rank_that_leaves_a_loop_is_named_after_the_timeout,
    memory_comes_back_and_a_full_folder_is_an_error,
]

if __name__ == "__main__":
    with MPIBackend(timeout=60) as backend:
        for case in CASES:
            case(backend)
            WORLD.Barrier()
            if RANK == 0:
                print("ok", case.__name__, flush=True)
