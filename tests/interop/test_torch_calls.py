"""Count one rank's calls among 1,024, on torch's fake group, which sends nothing."""

import pytest

from placements import parse_layout
from planner import plan_reshard
from planner.backends import TorchBackend
from planner.interop.torch import redistribute

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")
theirs = pytest.importorskip("torch.distributed.tensor")
fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
real = pytest.importorskip("tests.interop.torch_cases")
modes = pytest.importorskip("torch.utils._python_dispatch")
R, P, S0, S1 = theirs.Replicate(), theirs.Partial(), theirs.Shard(0), theirs.Shard(1)


class Calls(modes.TorchDispatchMode):
    """Lists the operators of torch.distributed that run, single sends and receives included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.names.append(func.__name__.split(".")[0].strip("_"))
        return func(*args, **kwargs or {})


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", rank=5, world_size=1024, store=fake.FakeStore())
    yield real.grid(x=32, y=32)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("src", "dst", "reductions", "expected"),
    [
        ("S(0)", "R", "ordered", ["allgather_base"]),
        ("S(0)", "S(1)", "ordered", ["alltoall_base"]),
        ("P(sum)", "S(0)", "ordered", ["alltoall_base"]),
        ("P(sum)", "R", "ordered", ["alltoall_base", "allgather_base"]),
        ("P(sum)", "S(0)", "library", ["reduce_scatter_base"]),
        ("P(sum)", "R", "library", ["allreduce"]),
    ],
)
def test_the_backend_agrees_in_one_call_and_then_calls_collectives(
    mesh, src, dst, reductions, expected
):
    ends = [parse_layout(text, mesh="x=1024", shape=(1024, 1024)) for text in (src, dst)]
    backend, local = TorchBackend(reductions=reductions), torch.ones(ends[0].local_shape(5))
    with Calls() as calls:
        backend.run(plan_reshard(*ends), local)
    assert calls.names == ["allreduce", *expected]


@pytest.mark.parametrize(
    ("src", "dst", "expected"),
    [
        ((R, P), (R, R), "allreduce"),
        ((P, R), (S0, R), "reduce_scatter_base"),
        ((R, S0), (R, R), "allgather_base"),
        ((S0, R), (S1, R), "alltoall_base"),
        ((P, P), (R, R), "allreduce"),
        ((S0, S1), (S1, S0), "alltoall_base"),
    ],
)
def test_redistribute_makes_one_call(mesh, src, dst, expected):
    shape = [64 // 32 ** sum(p.is_shard(dim) for p in src) for dim in (0, 1)]
    x = theirs.DTensor.from_local(torch.ones(shape), mesh, src)
    with Calls() as calls:
        redistribute(x, mesh, dst)
    assert calls.names == [expected]
