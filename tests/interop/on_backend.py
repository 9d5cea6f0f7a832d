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
from tests.interop.torchrun import world
from tests.support import oracle

DTYPES = ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool"]
DTYPES += ["int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "complex64"]


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape)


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
        (good.numpy(), None, "not a ndarray"),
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
    with pytest.raises(PlanError, match=r"different plans.*\[2\]"):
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
    """This is the path for a group that NCCL has not set up yet."""

    def blocking(call):
        return lambda *args, **kwargs: mock.Mock(done=call(*args, **kwargs).wait())

    plan = line(backend.size)
    with (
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
    with pytest.raises(PlanError, match="cannot send and receive cuda"):
        TorchBackend(device="cuda")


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


EDGES = [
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
