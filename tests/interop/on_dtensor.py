"""Under torchrun on 4 ranks: redistribute against DTensor's own values and gradients.

The custom collectives, which also need 4 ranks, share the launch.
"""

import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._redistribute import Redistribute
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from placements import PlacementError, parse_layout
from planner import PlanError, Topology, plan_reshard
from planner.backends import TorchBackend
from planner.backends.torch import backend
from planner.interop.torch import from_mesh, layout_of, redistribute, routes, to_dtensor, to_mesh
from tests.interop.devices import DEVICE
from tests.interop.torch_cases import CASTS, ORDER_FLAG, UNEVEN_STRIDES, cut
from tests.interop.torchrun import world
from tests.support.custom import check_on_ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
PLACEMENTS = list(itertools.product([R, P, S0, S1], repeat=2))


def values(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-9, 10, shape, generator=generator, device="cpu").to(DEVICE, torch.float32)


def make(mesh, placements, shape=(5, 7), seed=0):
    """Return a DTensor whose addends all differ, built with torch alone."""
    coords = mesh.get_coordinate() or [0] * mesh.ndim
    seed += sum(10 * 7**axis * coords[axis] for axis, p in enumerate(placements) if p.is_partial())
    whole, plain = values(shape, seed), [R if p.is_partial() else p for p in placements]
    local = cut(whole, mesh, plain)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def same(ours, theirs):
    assert (ours.device_mesh, ours.placements) == (theirs.device_mesh, theirs.placements)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert ours.requires_grad == theirs.requires_grad
    torch.testing.assert_close(ours.to_local(), theirs.to_local(), rtol=1e-6, atol=1e-6)


def accepted(src, dst):
    return all(a == b or not b.is_partial() for a, b in zip(src, dst))


def by_torch(x, mesh, placements, **options):
    """DTensor.redistribute. An older one keeps a Partial only when it is called from inside."""
    if any(p.is_partial() for p in placements) and not CASTS:
        return Redistribute.apply(x, mesh, tuple(placements), False)
    return x.redistribute(mesh, placements, **options)


def compare(x, placements, grad=None, **options):
    """Check the value, and the gradient if one is given, against DTensor.redistribute."""
    x = x.detach().requires_grad_(grad is not None)
    ours = redistribute(x, x.device_mesh, placements, **options)
    theirs = by_torch(x, x.device_mesh, placements, **options)
    same(ours, theirs)
    if grad is not None and ORDER_FLAG:
        same(*[torch.autograd.grad(y, x, grad)[0] for y in (ours, theirs)])
    elif grad is not None:  # an older DTensor's own backward pass fails on some Partials
        found = torch.autograd.grad(ours, x, grad)[0].full_tensor()
        torch.testing.assert_close(found, grad.full_tensor().to(x.dtype), rtol=1e-3, atol=1e-6)


def every_pair_that_dtensor_accepts(mesh):
    pairs = [pair for pair in itertools.product(PLACEMENTS, repeat=2) if accepted(*pair)]
    assert len(pairs) == 169
    for number, (src, dst) in enumerate(pairs):
        # The next operation decides the gradient's placements, so they can be any.
        shape, grad = (5, 7) if number % 3 else (8, 4), PLACEMENTS[number * 7 % 16]
        compare(make(mesh, src, shape), dst, make(mesh, grad, shape, 1))


def new_partials_keep_the_value(mesh):
    for src, dst in itertools.islice(itertools.product(PLACEMENTS, repeat=2), 0, None, 3):
        if not accepted(src, dst):
            x, grad = make(mesh, src).requires_grad_(), make(mesh, (R, S1), seed=1)
            y = redistribute(x, mesh, dst)
            y.backward(grad)
            assert y.placements == dst
            assert torch.equal(y.full_tensor(), x.full_tensor())
            assert torch.equal(x.grad.full_tensor(), grad.full_tensor())


def other_placements_and_shapes(mesh):
    a, b, c, d = (values((5, 7), seed) for seed in (0, 10, 70, 80))  # the addends that `make` uses
    known = {"avg": (a + b) / 2, "max": a.maximum(b), "min": a.minimum(b), "product": a * b}
    for op, whole in known.items():
        x = make(mesh, (Partial(op), S0))
        assert torch.equal(redistribute(x, mesh, (S1, R)).to_local(), cut(whole, mesh, (S1, R)))
        if ORDER_FLAG:  # an older DTensor gets some of these wrong on gloo
            compare(x, (S1, R), make(mesh, (S1, R), seed=1))
    mixed = redistribute(make(mesh, (P, Partial("avg"))), mesh, (R, S0))
    assert torch.equal(mixed.to_local(), cut((a + b + c + d) / 2, mesh, (R, S0)))
    compare(make(mesh, (P, P), ()), (R, R), make(mesh, (R, R), (), 1))
    compare(make(mesh, (S0, S0), (1, 3)), (Shard(-1), R), make(mesh, (S1, R), (1, 3), 1))
    compare(make(mesh, (S0, R), (4, 6)).t(), (R, S0), make(mesh, (R, S0), (6, 4), 1))
    fsdp_on_tp = (_StridedShard(0, split_factor=2), S0)
    for src, dst in itertools.permutations([fsdp_on_tp, (S0, S0)]):
        same(redistribute(make(mesh, src, (8, 3)), mesh, dst), make(mesh, dst, (8, 3)))
    if ORDER_FLAG:  # an older DTensor takes a _StridedShard for a Shard, and moves nothing
        compare(make(mesh, fsdp_on_tp, (8, 3)), (S0, S0), make(mesh, (S0, S0), (8, 3), 1))
        compare(make(mesh, (S1, P), (8, 4)), fsdp_on_tp, make(mesh, fsdp_on_tp, (8, 4), 1))
    uneven = [((9, 2), (_StridedShard(0, split_factor=3), R)), ((7, 2), fsdp_on_tp)]
    for shape, strided in uneven if UNEVEN_STRIDES else [((8, 2), fsdp_on_tp)]:
        same(redistribute(make(mesh, (S0, S1), shape), mesh, strided), make(mesh, strided, shape))
    pending = make(mesh, (S0, S1)).redistribute(mesh, (S0, R), async_op=True)
    same(redistribute(pending, mesh, (S1, S0)), make(mesh, (S1, S0)))
    flags = DTensor.from_local(values((6,), dist.get_rank()) > 4, mesh, [Partial("bor")] * 2)
    expected = torch.stack([values((6,), rank) > 4 for rank in range(4)]).any(0)
    assert torch.equal(redistribute(flags, mesh, (R, R)).to_local(), expected)


def options(mesh):
    x, grad = make(mesh, (S0, P)), make(mesh, (S1, R), seed=1)
    half = {"forward_dtype": torch.bfloat16}
    if CASTS:
        compare(x, (S1, R), grad.bfloat16(), **half)
        compare(x, (S0, P), grad.bfloat16(), **half)
        compare(x, (S1, R), grad / 3, backward_dtype=torch.float16, async_op=True)
    assert torch.equal(redistribute(x, mesh, (R, R), **half).to_local(), x.full_tensor().bfloat16())
    x = make(mesh, (S0, S1), (16, 16))
    for extra in [{"max_scratch": 256}, {"topology": Topology.preset("h100", ranks_per_node=2)}]:
        y = redistribute(x, device_mesh=mesh, placements=[R, S0], **extra)
        same(y, make(mesh, (R, S0), (16, 16)))
    assert redistribute(x, placements=(S0, S1)).to_local().data_ptr() == x.to_local().data_ptr()
    with torch.inference_mode():
        same(redistribute(x, mesh, (R, R)), make(mesh, (R, R), (16, 16)))


def partials_that_only_dtensor_can_finish(mesh):
    weight = make(mesh, (R, S0), (6, 4))
    tokens = distribute_tensor(torch.tensor([0, 5, 2, 3]), mesh, (R, R))
    masked = torch.nn.functional.embedding(tokens, weight)
    with pytest.raises(PlacementError, match=r"cannot express _MaskPartial"):
        layout_of(masked)
    found = redistribute(masked, mesh, (S0, S1)).full_tensor()
    assert torch.equal(found, values((6, 4), 0)[[0, 5, 2, 3]])
    if DEVICE == "cpu":  # NCCL has no bitwise reductions
        bits = DTensor.from_local(torch.tensor([1 << dist.get_rank()]), mesh, [Partial("bxor")] * 2)
        assert redistribute(bits, mesh, (R, R)).to_local().tolist() == [15]
    norm = redistribute(torch.linalg.vector_norm(weight), mesh, (R, R))
    torch.testing.assert_close(norm.to_local(), values((6, 4), 0).norm())


def a_training_step_and_second_derivatives(mesh):
    found = []  # an older DTensor.redistribute has no second derivative
    for move in (redistribute, DTensor.redistribute) if ORDER_FLAG else (redistribute,):
        x, w = make(mesh, (S0, S1), (4, 8)), make(mesh, (S1, S0), (8, 6), 1).requires_grad_()
        y = move(x @ move(w, mesh, (R, S0)), mesh, (S1, S1))
        (grad,) = torch.autograd.grad((y * y).sum(), w, create_graph=True)
        (grad * grad).sum().backward()
        found.append((grad.detach(), w.grad))
    x, w = values((4, 8), 0), values((8, 6), 1)
    first = 2 * x.T @ x @ w
    for ours, whole in zip(found[0], (first, 4 * x.T @ x @ first)):
        torch.testing.assert_close(ours.full_tensor(), whole)
    for ours, theirs in zip(*found) if ORDER_FLAG else ():
        same(ours, theirs)


def compiled_whole_with_its_backward_pass(mesh):
    network, other = Topology.preset("h100", ranks_per_node=2), DeviceMesh(DEVICE, [1, 2, 3])

    def step(x, w):
        y = redistribute(x * 2, mesh, (S0, S1)) @ w
        y = redistribute(y, placements=[R, Shard(-1)], topology=network, max_scratch="1MiB")
        return redistribute(y + 1, mesh, (S1, S0))

    with warnings.catch_warnings(action="ignore"):
        compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
        for rows in (4, 8):  # at the second, the compiler tries to leave the size open
            x, w = make(mesh, (S1, S0), (rows, 4)), make(mesh, (R, S0), (4, 6), 1)
            y = compiled(x.requires_grad_(), w.requires_grad_())
            y.backward(make(mesh, (S1, S0), (rows, 6), 2))
            a, b, grad = values((rows, 4), 0), values((4, 6), 1), values((rows, 6), 2)
            assert y.placements == (S1, S0)
            assert torch.equal(y.full_tensor(), 2 * a @ b + 1)
            assert torch.equal(x.grad.full_tensor(), 2 * grad @ b.T)
            assert torch.equal(w.grad.full_tensor(), 2 * a.T @ grad)
        # Rank 0 gets nothing, and must send all the same.
        cross = torch.compile(
            lambda x: redistribute(x, other, (R,)), backend="aot_eager", fullgraph=True
        )
        y = cross(make(mesh, (S0, S1), (4, 4))).to_local()
    assert torch.equal(y, values((4, 4), 0)) if dist.get_rank() else not y.numel()


def a_move_on_one_axis_is_one_call_on_the_meshs_group(mesh):
    for src, dst in [(P, R), (P, S0), (S0, R), (S0, S1), (Partial("max"), R)]:
        x = make(mesh, (R, src), (6, 10))
        with (
            CommDebugMode() as watched,
            mock.patch.object(backend, "call_collective", wraps=backend.call_collective) as call,
        ):
            redistribute(x, mesh, (R, dst))
        assert watched.get_total_counts() == 1
        assert call.call_args.args[3] is mesh.get_group("y")


def a_mesh_whose_ranks_are_out_of_order(_):
    mesh = DeviceMesh(DEVICE, [[3, 1], [0, 2]])
    for src, dst in [((S0, S1), (R, R)), ((P, S0), (S1, S0)), ((S0, R), (S1, R))]:
        found = redistribute(make(mesh, src), mesh, dst).to_local()
        whole = values((5, 7), 0) + (values((5, 7), 10) if P in src else 0)
        assert torch.equal(found, cut(whole, mesh, dst))


def across_meshes(mesh):
    left, right, three = (DeviceMesh(DEVICE, ranks) for ranks in ([0, 1], [2, 3], [1, 2, 3]))
    sides = [(left, (S0,)), (right, (S1,)), (three, (P,)), (mesh, (S1, P)), (three, (S0,))]
    sides.append((init_device_mesh(DEVICE, (4,)), (S1,)))
    for (source, src), (target, dst) in itertools.permutations(sides, 2):
        x = make(source, src).requires_grad_()
        y = redistribute(x, target, dst)
        assert (y.device_mesh, y.placements, y.shape) == (target, dst, x.shape)
        whole = [x.detach().full_tensor()]
        dist.broadcast_object_list(whole, src=int(source.mesh.min()))
        if target.get_coordinate() is None:
            assert y.to_local().numel() == 0
            y.to_local().sum().backward()  # it knows nothing of the others' gradient
        else:
            assert torch.equal(y.detach().full_tensor(), whole[0])
            y.backward(make(target, [P] * target.ndim, seed=1))
        grad = [make(target, [P] * target.ndim, seed=1).full_tensor()]
        dist.broadcast_object_list(grad, src=int(target.mesh.min()))
        if source.get_coordinate() is not None:
            assert x.grad.device_mesh == source
            assert torch.equal(x.grad.full_tensor(), grad[0])


def two_pipeline_stages(mesh):
    """Every rank runs the same lines, from a plain leaf on one mesh to a loss on the other."""
    first, second = DeviceMesh(DEVICE, [0, 1]), DeviceMesh(DEVICE, [2, 3])
    whole, weight, rank = values((4, 6), 0), values((6, 2), 1), dist.get_rank()
    leaf = (whole.chunk(2)[rank].clone() if rank < 2 else torch.empty(0)).requires_grad_()
    x = DTensor.from_local(leaf, first, (S0,), shape=whole.shape, stride=whole.stride())
    w = distribute_tensor(weight, second, (S1,)).requires_grad_()
    (redistribute(x * 2, second, (R,)) @ w).sum().backward()
    if rank < 2:
        assert torch.equal(leaf.grad, 2 * weight.sum(1).expand(2, 6))
    else:
        assert torch.equal(w.grad.full_tensor(), 2 * whole.sum(0)[:, None].expand(6, 2))


def slices_of_a_mesh(mesh):
    if dist.get_rank() < 2:  # the other row does not call
        compare(make(mesh["y"], (S0,)), (S1,), make(mesh["y"], (P,), seed=1))
    compare(make(mesh["x"], (P,)), (S0,))
    same(redistribute(make(mesh["x"], (S0,)), mesh["y"], (S0,)), make(mesh["y"], (S0,)))
    x, column, three = (
        make(mesh["x"], (S0,)),
        DeviceMesh(DEVICE, [0, 2]),
        DeviceMesh(DEVICE, [1, 2, 3]),
    )
    with pytest.raises(PlacementError, match=r"is a slice of a larger one.*wrap the source anew"):
        redistribute(x, three, (R,))
    x = DTensor.from_local(x.to_local(), column, x.placements, shape=x.shape, stride=x.stride())
    y = redistribute(x, three, (R,)).to_local()
    assert torch.equal(y, values((5, 7), 0)) if dist.get_rank() else not y.numel()


def bad_input(mesh):
    x = make(mesh, (S0, R))
    for arguments, message in [
        ((x.to_local(), mesh, (R, R)), "expected a DTensor"),
        ((x, from_mesh(mesh), (R, R)), "expected a torch DeviceMesh"),
        ((x, mesh), "placements must be a list"),
        ((x, mesh, (R,)), "one placement for each axis"),
        ((x, mesh, ("R", "R")), "not a torch placement"),
        ((x, mesh, (Shard(2), R)), "at least 3 dims"),
        ((x, mesh, (Shard(-3), R)), "at least 3 dims"),
        ((x, mesh, (P, Partial("max"))), "mixes no Partial ops"),
        ((x, mesh, (R, Partial("bxor"))), "ask for Replicate instead"),
    ]:
        with pytest.raises(PlacementError, match=message):
            redistribute(*arguments)
    lying = DTensor.from_local(torch.ones(9, 7), mesh, (S0, R), shape=x.shape, stride=x.stride())
    with pytest.raises(PlanError, match=r"not torch.float32\[9, 7\]"):
        redistribute(lying, mesh, (R, R))


def a_repeated_call_does_not_plan(mesh):
    redistribute(make(mesh, (S0, R), (3, 3)), mesh, (R, S1))
    with mock.patch.object(routes, "plan_reshard", None):
        y = redistribute(make(mesh, (Shard(0), R), (3, 3), 1), mesh, [Replicate(), Shard(1)])
    same(y, make(mesh, (R, S1), (3, 3), 1))


def a_plan_of_ones_own_from_dtensor_to_dtensor(mesh):
    x = make(mesh, (S1, P), (8, 6))
    src = layout_of(x)
    dst = parse_layout("[[y,x],[]]", mesh=src.mesh, shape=src.shape)
    assert to_mesh(src.mesh, DEVICE) == mesh
    y = to_dtensor(TorchBackend().run(plan_reshard(src, dst), x.to_local()), dst, mesh)
    assert torch.equal(y.full_tensor(), x.full_tensor())
    with pytest.raises(PlacementError, match="shard must be"):
        to_dtensor(x.to_local(), dst, mesh)


def custom_collectives(_):
    def gather(tensor):
        everyone = [None] * 4
        dist.all_gather_object(everyone, tensor.cpu().numpy())
        return everyone

    check_on_ranks(lambda collectives: TorchBackend(collectives=collectives), gather, torch.tensor)


CHECKS = [
    custom_collectives,
    every_pair_that_dtensor_accepts,
    new_partials_keep_the_value,
    other_placements_and_shapes,
    options,
    partials_that_only_dtensor_can_finish,
    a_training_step_and_second_derivatives,
    compiled_whole_with_its_backward_pass,
    a_move_on_one_axis_is_one_call_on_the_meshs_group,
    a_mesh_whose_ranks_are_out_of_order,
    across_meshes,
    two_pipeline_stages,
    slices_of_a_mesh,
    bad_input,
    a_repeated_call_does_not_plan,
    a_plan_of_ones_own_from_dtensor_to_dtensor,
]


def main():
    with world() as rank:
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("x", "y"))
        for check in CHECKS:
            check(mesh)
            dist.barrier()
            if rank == 0:
                print("ok", check.__name__)


if __name__ == "__main__":
    main()
