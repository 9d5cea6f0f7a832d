"""Under torchrun: TorchBackend on the MPI backend's cases, then its edges. Argument: COUNT."""

import itertools
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from placements import Layout, Partial, ProcessMesh, Replicate, Shard
from planner import Plan, PlanError, plan_reshard
from planner.backends import Emulator, TorchBackend
from planner.backends.torch.arrays import TorchArrays
from planner.model import plan_model
from planner.program.instructions import Style
from tests.interop.devices import DEVICE
from tests.interop.torchrun import world
from tests.support import oracle

DTYPES = ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool"]
DTYPES += ["int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "complex64"]


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape).to(DEVICE)


def to_numpy(tensor, dtype):
    data = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return np.frombuffer(bytes(data.view(torch.uint8).tolist()), dtype).reshape(tensor.shape)


def awkward(tensor):
    """The same values, transposed in memory and with gaps."""
    room = torch.zeros((*tensor.shape[::-1], 2), dtype=tensor.dtype)[..., 1]
    return room.permute(list(range(tensor.ndim))[::-1]).copy_(tensor)


def run(backend, plan, shards, *, strided=False, into=False):
    """Run a plan on this rank's shard, and check the bits against the emulator's."""
    rank, dtype = backend.rank, plan.src.dtype
    local = to_torch(shards[rank]) if rank in shards else None
    local = awkward(local) if strided and local is not None else local
    out = None
    if into and rank in plan.dst.mesh:
        out = awkward(to_torch(np.zeros(plan.dst.local_shape(rank), dtype)))
    result = backend.run(plan, local, out=out)
    assert (result is None) == (rank not in plan.dst.mesh)
    assert out is None or result is out
    if local is not None:
        assert to_numpy(local, dtype).tobytes() == shards[rank].tobytes()
        if result is not None and result.numel():
            assert result.untyped_storage().data_ptr() != local.untyped_storage().data_ptr()
    if result is None:
        return None
    result, emulated = to_numpy(result, dtype), Emulator().run(plan, shards)[rank]
    if dtype.kind == "c":  # the libraries round complex products and quotients differently
        np.testing.assert_allclose(result, emulated, rtol=1e-5, atol=1e-6)
    else:
        assert result.tobytes() == emulated.tobytes(), (plan, dtype, result, emulated)
    return result


def conformance(backend, count):
    names, results, cases = [], [], [None]
    if backend.rank == 0:
        from tests.support.conformance import plans  # slow to import

        cases = [[(name, plan.to_json()) for name, plan in plans(backend.size, count)]]
    dist.broadcast_object_list(cases)
    for number, (name, text) in enumerate(cases[0]):
        plan = Plan.from_json(text)
        expected, shards = oracle.make(plan.src)
        results.append(run(backend, plan, shards, strided=number % 2, into=number % 3 == 0))
        names.append((name, plan, expected))
    everyone = [None] * backend.size
    dist.gather_object(results, everyone if backend.rank == 0 else None)
    for (name, plan, expected), found in zip(names, zip(*everyone) if backend.rank == 0 else ()):
        shards = {rank: shard for rank, shard in enumerate(found) if shard is not None}
        oracle.check(plan.dst, shards, expected, tolerance=oracle.tolerance(plan.src))
        print("ok", name)


def noise(layout, rank):
    """Values whose sums round, and integers that overflow and have the top bit set."""
    rng, shape, dtype = np.random.default_rng(rank), layout.local_shape(rank), layout.dtype
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.normal(size=shape).astype(dtype)


def every_op_on_every_dtype(backend):
    for members, dtype in itertools.product([2, 3], DTYPES):
        if backend.rank >= members:
            continue
        mesh = ProcessMesh.from_shape([members])
        for op in ["sum", "avg", "max", "min", "prod", "any", "all"]:
            try:
                partial = Layout(mesh, [Partial(op)], shape=(5, 7), dtype=dtype)
            except ValueError:
                continue
            other = Layout(
                mesh, [Shard(1) if members == 3 else Replicate()], shape=(5, 7), dtype=dtype
            )
            pairs = [(partial, other), (other, partial)]
            for src, dst in pairs[: members - 1]:
                shards = {rank: noise(src, rank) for rank in range(members)}
                run(backend, plan_reshard(src, dst), shards)


def line(size, first=0):
    mesh = ProcessMesh.from_shape([size], ranks=range(first, first + size))
    return plan_reshard(*[Layout(mesh, [Shard(dim)], shape=(size, size)) for dim in (0, 1)])


def one_bad_rank_fails_all_and_loses_nothing(backend):
    plan, good = line(backend.size), torch.full((1, backend.size), float(backend.rank))
    room = torch.zeros(backend.size, 1)
    for local, out, message in [
        (None, None, "not None"),
        (good.cpu().numpy(), None, "not a ndarray"),
        (good.double(), None, "not torch.float64"),
        (good.T, None, "must be a plain tensor of torch.float32"),
        (good.to_sparse(), None, "sparse"),
        (good, room[:1].expand_as(room), "share memory"),
        (good, good.T, "overlaps"),
        (good, room.clone().requires_grad_(), "requires grad"),
        (good, room.to("meta"), "one device"),
    ]:
        with pytest.raises(PlanError, match=f"rank 1's .*{message}"):
            backend.run(plan, local, out=out) if backend.rank == 1 else backend.run(plan, good)
    with pytest.raises(PlanError, match=r"different plans.*; rank 2: float32"):
        backend.prepare(plan_reshard(plan.dst, plan.src) if backend.rank == 2 else plan)
    with pytest.raises(PlanError, match=f"only {backend.size} ranks"):
        backend.prepare(line(backend.size + 1))
    with pytest.raises(PlanError, match="expected a Plan"):
        backend.run("S(0)", good)
    again = backend.prepare(plan)
    for scale in (1, 2):
        assert again((good * scale).requires_grad_(), out=room) is room
        assert room.flatten().tolist() == [scale * rank for rank in range(backend.size)]


def a_subgroup_numbers_its_own_ranks(backend):
    group = dist.new_group([1, 3])
    if backend.rank not in (1, 3):
        with pytest.raises(PlanError, match="that this rank belongs to"):
            TorchBackend(group)
        return
    with TorchBackend(group) as small:
        again = small.prepare(line(2))
        assert again(torch.full((1, 2), float(backend.rank))).tolist() == [[1], [3]]
    with pytest.raises(PlanError, match="closed"):
        again(torch.zeros(1, 2))


def the_callers_messages_are_left_alone(backend):
    if DEVICE != "cpu":
        return  # NCCL has no tags
    inbox = torch.zeros(1)
    pending = dist.irecv(inbox, 1) if backend.rank == 0 else None
    if backend.rank < 2:  # and the other ranks need not call
        assert backend.run(line(2), torch.ones(1, 2)).tolist() == [[1], [1]]
    if backend.rank == 1:
        dist.send(torch.tensor([7.0]), 0)
    if pending:
        pending.wait()
        assert inbox.item() == 7


def single_calls_cannot_deadlock_even_if_each_blocks(backend):
    """This is the path for a group that NCCL has not set up yet, or of a library unknown to us."""

    def blocking(call):
        return lambda *args, **kwargs: mock.Mock(done=call(*args, **kwargs).wait())

    plan = line(backend.size - 1)
    with (
        mock.patch.object(backend.transport.wire, "libraries", {DEVICE: "unknown"}),
        mock.patch.object(backend.transport, "style", Style()),
        mock.patch.object(backend.transport.wire, "_connected", set()),
        mock.patch.object(dist, "isend", blocking(dist.isend)),
        mock.patch.object(dist, "irecv", blocking(dist.irecv)),
        mock.patch.object(dist, "batch_isend_irecv", None),
    ):
        run(backend, plan, oracle.make(plan.src)[1])


def tensors_stay_on_their_device(backend):
    """A meta tensor has no data, so any trip through numpy or the host would raise."""
    mesh = ProcessMesh.from_shape([2])
    src = Layout(mesh, [Partial("avg")], shape=(6, 6), dtype="bfloat16")
    dst = Layout(ProcessMesh([1, 2]), [Shard(1)], shape=(6, 6), dtype="bfloat16")
    local = torch.empty(6, 6, dtype=torch.bfloat16, device="meta") if backend.rank < 2 else None
    result = TorchBackend(device="meta").run(plan_reshard(src, dst), local)
    assert backend.rank not in (1, 2) or (result.is_meta and result.shape == (6, 3))
    other = "cuda" if DEVICE == "cpu" else "cpu"
    with pytest.raises(PlanError, match=f"cannot send and receive {other}"):
        TorchBackend(device=other)


def peak_memory_is_within_max_scratch(backend):
    from torch.profiler import profile

    mesh = ProcessMesh.from_shape([4])
    src, dst = (Layout(mesh, [p], shape=(256, 256), dtype="bf16") for p in (Partial(), Shard(1)))
    plan = plan_reshard(src, dst, max_scratch=100_000)
    assert plan.rounds > 1
    if backend.rank < 4:
        again, local = backend.prepare(plan), torch.ones(256, 256, dtype=torch.bfloat16)
        out = torch.empty(256, 64, dtype=torch.bfloat16)
        with profile(profile_memory=True) as watched:
            again(local, out=out)
        events = [e for e in watched.profiler.kineto_results.events() if e.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
        assert 0 < max(itertools.accumulate(sizes)) <= plan.scratch_bytes
        assert (out == 4).all()


def the_librarys_reductions(backend):
    mesh, rank = ProcessMesh.from_shape([3]), backend.rank
    with TorchBackend(reductions="library") as library:
        for dtype, op, end in itertools.product(
            ["float32", "bfloat16", "int16", "int64", "bool", "complex64"],
            ["sum", "avg", "max", "prod", "any", "all"],
            [Replicate(), Shard(1)],
        ):
            try:
                src = Layout(mesh, [Partial(op)], shape=(5, 7), dtype=dtype)
            except ValueError:
                continue
            if rank < 3:
                plan = plan_reshard(src, Layout(mesh, [end], shape=(5, 7), dtype=dtype))
                shards = {member: noise(src, member) for member in range(3)}
                found = to_numpy(library.run(plan, to_torch(shards[rank])), src.dtype)
                slack = {"bfloat16": 0.05, "float32": 1e-5, "complex64": 1e-5}.get(dtype, 0)
                both = [a.astype(complex) for a in (found, Emulator().run(plan, shards)[rank])]
                np.testing.assert_allclose(*both, rtol=slack, atol=slack)
        with pytest.raises(PlanError, match=r"different plans.*reductions='library'"):
            (library if rank == 1 else backend).prepare(line(backend.size))


def fortran_order(backend):
    """Messages go column by column only if every rank's tensors lie so."""
    mesh, whole = ProcessMesh.from_shape([4]), torch.arange(96.0).reshape(8, 12)
    plan = plan_reshard(*[Layout(mesh, [Shard(dim)], shape=(8, 12)) for dim in (0, 1)])
    for odd_one in (None, 2) if backend.rank < 4 else ():
        local = whole.chunk(4)[backend.rank]
        local = local if backend.rank == odd_one else local.T.contiguous().T
        found = backend.run(plan, local, order="F")
        assert found.stride() == (1, 8) and torch.equal(found, whole.chunk(4, 1)[backend.rank])


def a_model_of_mixed_dtypes(backend):
    model = {dtype: ((9, 7), dtype) for dtype in ["bool", "float64", "bfloat16", "int16"]}
    src, dst = (
        {name: Layout(mesh, [Shard(dim)], shape=(9, 7), dtype=name) for name in model}
        for dim, mesh in enumerate([ProcessMesh([0, 1, 2, 3]), ProcessMesh([3, 5, 6])])
    )
    made, rank = {name: oracle.make(layout) for name, layout in src.items()}, backend.rank
    shards = {name: to_torch(held[rank]) for name, (_, held) in made.items() if rank in held}
    found = plan_model(model, src, dst).run(backend, shards)
    assert set(found) == (set(model) if rank in (3, 5, 6) else set())
    for name, tensor in found.items():
        whole = torch.cat([to_torch(made[name][1][member]) for member in range(4)])
        assert torch.equal(tensor, whole.chunk(3, 1)[[3, 5, 6].index(rank)])


def our_groups_leave_the_callers_alone(backend):
    """Ranks 0 and 1 make a group that 2 does not, and then all three make one of each kind."""
    with TorchBackend() as fresh:
        if fresh.rank < 2:
            fresh.run(line(2), torch.ones(1, 2))
        if fresh.rank < 3:
            assert fresh.run(line(3), torch.ones(1, 3)).tolist() == [[1]] * 3
    for local in (True, False):
        group = dist.new_group([0, 1, 2], use_local_synchronization=local)
        if backend.rank < 3:
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total.item() == 3


def part_of_a_subgroup(backend):
    group = dist.new_group([2, 4, 5, 7])
    if backend.rank in (2, 4, 5, 7):
        with TorchBackend(group) as small:
            local = torch.full((1, 3), float(backend.rank)) if small.rank else None
            found = small.run(line(3, first=1), local)
        assert found is None if backend.rank == 2 else found.tolist() == [[4], [5], [7]]


def a_planted_fault_is_caught(backend):
    """The comparison in `run` must be able to fail."""
    mesh = ProcessMesh.from_shape([backend.size])
    src, dst = (Layout(mesh, [p], shape=(8, 3)) for p in (Partial(), Shard(0)))
    shards, real = {rank: noise(src, rank) for rank in range(backend.size)}, TorchArrays.reduce

    def forgetful(self, out, operands, *rest):
        real(self, out, operands[:-1], *rest)

    with mock.patch.object(TorchArrays, "reduce", forgetful), pytest.raises(AssertionError):
        run(TorchBackend(), plan_reshard(src, dst), shards)
    run(backend, plan_reshard(src, dst), shards)


EDGES = [
    our_groups_leave_the_callers_alone,  # first, while all ranks have made as many groups
    the_librarys_reductions,
    fortran_order,
    a_model_of_mixed_dtypes,
    part_of_a_subgroup,
    a_planted_fault_is_caught,
    every_op_on_every_dtype,
    one_bad_rank_fails_all_and_loses_nothing,
    a_subgroup_numbers_its_own_ranks,
    the_callers_messages_are_left_alone,
    single_calls_cannot_deadlock_even_if_each_blocks,
    tensors_stay_on_their_device,
    peak_memory_is_within_max_scratch,
]


def main(count):
    with world() as rank, TorchBackend() as backend:
        conformance(backend, count)
        for edge in EDGES:
            edge(backend)
            dist.barrier()
            if rank == 0:
                print("ok", edge.__name__)


if __name__ == "__main__":
    main(int(sys.argv[1]))
