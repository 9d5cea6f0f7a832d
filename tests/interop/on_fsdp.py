"""Under torchrun on 6 ranks: fully_shard's and parallelize_module's weights, against the whole."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from placements import PlacementError, parse_layout
from planner import plan_reshard
from planner.backends import TorchBackend
from planner.interop.torch import layout_of, redistribute, to_dtensor
from tests.interop.torch_cases import (
    ORDER_FLAG,
    TRAINS_ON_CPU,
    UNEVEN_STRIDES,
    cut,
    grid,
    linear,
    numbered_weight,
    parallel_weights,
)
from tests.interop.torchrun import world

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def spread(whole, mesh, placements):
    local = cut(whole, mesh, placements)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def gathers(x, whole):
    """Check torch's own gather, but not of uneven strided shards in 2.9, which errs or hangs."""
    is_strided = any(type(p) is _StridedShard for p in x.placements)
    if ORDER_FLAG or not is_strided or len(whole) % x.device_mesh.size() == 0:
        assert torch.equal(x.full_tensor(), whole)


def there_and_back(whole, weight, mesh, placements):
    """The gradient is -whole, so each rank must get back the negative of its own shard."""
    moved, shard = redistribute(weight, mesh, placements), weight.detach().to_local()
    assert torch.equal(moved.detach().to_local(), cut(whole, mesh, placements))
    (grad,) = torch.autograd.grad(moved, weight, spread(-whole, mesh, placements))
    assert (grad.device_mesh, grad.placements) == (weight.device_mesh, weight.placements)
    assert torch.equal(grad.to_local(), -shard)
    back = redistribute(moved.detach(), weight.device_mesh, weight.placements)
    assert torch.equal(back.to_local(), shard)
    return back


def parameters_move_to_the_parent_and_back(wide, tall):
    for mesh, rows in [(tall, 13), (tall, 12), (wide, 7), (wide, 2), (grid(r=1, dp=3, tp=2), 13)]:
        for _, whole, weight in parallel_weights(mesh, rows):
            back = there_and_back(whole, weight, mesh, [R] * (mesh.ndim - 2) + [S1, S0])
            gathers(back, whole)


def a_vocabulary_of_50257_rows(wide, tall):
    whole = numbered_weight(50257 if UNEVEN_STRIDES else 50256, 2)
    weight = linear(whole, tp=tall["tp"], dp=tall["dp"]).weight
    for mesh, placements in [(tall, (R, R)), (wide, (S0, S0)), (wide["tp"], (S0,))]:
        gathers(there_and_back(whole, weight, mesh, placements), whole)


def slices_move_to_other_slices(wide, tall):
    whole = numbered_weight(7)
    weight = linear(whole, dp=tall["dp"]).weight
    for mesh in (tall["tp"], wide["dp"], wide["tp"], tall._flatten("all")):
        there_and_back(whole, weight, mesh, (S0,))
    addend = DTensor.from_local(whole, tall, (P, P))
    (grad,) = torch.autograd.grad(redistribute(weight, tall, (R, R)), weight, addend)
    assert torch.equal(grad.full_tensor(), 6 * whole)


def pipeline_stages_keep_their_own_weights(wide, tall):
    mesh = grid(pp=2, dp=3, tp=1)
    other, whole = grid(pp=2, all=3)["all"], numbered_weight(7) + 100 * mesh["pp"].get_local_rank()
    weight = linear(whole, dp=mesh["dp"]).weight
    there_and_back(whole, weight, other, (S1,))
    if dist.get_rank() < 3:  # the other stage does not call
        there_and_back(whole, weight, mesh["dp", "tp"], (S1, S0))


def gradients_and_optimizer_state_of_a_real_step(wide, tall):
    whole, inputs = numbered_weight(13 if UNEVEN_STRIDES else 12), numbered_weight(2)
    layer = linear(whole, tp=tall["tp"], dp=tall["dp"])
    if TRAINS_ON_CPU:
        outputs = layer(inputs)
    else:
        outputs = inputs @ redistribute(layer.weight, tall, (R, R)).to_local().T
    (outputs * outputs).sum().backward()
    expected = 2 * (inputs @ whole.T).T @ inputs
    optimizer = torch.optim.Adam(layer.parameters(), betas=(0.5, 0.5))
    optimizer.step()
    for found, scale in [(layer.weight.grad, 1), (optimizer.state[layer.weight]["exp_avg"], 0.5)]:
        torch.testing.assert_close(redistribute(found, tall, (R, R)).to_local(), scale * expected)


def a_plan_of_ones_own(wide, tall):
    backend = TorchBackend()
    for _, whole, weight in parallel_weights(tall, 13):
        src, shard = layout_of(weight), weight.detach().to_local()
        dst = parse_layout("R,R", mesh=src.mesh, shape=src.shape)
        assert torch.equal(backend.run(plan_reshard(src, dst), shard), whole)
        local = backend.run(plan_reshard(dst, src), whole)
        assert torch.equal(local, shard)
        for mesh in (tall, weight.device_mesh):
            gathers(to_dtensor(local, src, mesh), whole)


def strided_shards_as_distribute_tensor_cuts_them(wide, tall):
    if not ORDER_FLAG:
        return  # this torch's specs have no way to ask for that reading
    whole, strided = numbered_weight(13), (_StridedShard(0, split_factor=2), S0)
    x = spread(whole, tall, strided)
    if dist.get_rank() >= 4:
        with pytest.raises(PlacementError, match="distribute the tensor as Replicate"):
            layout_of(x)
    advised = redistribute(distribute_tensor(whole, tall, (R, R)), tall, strided)
    assert torch.equal(advised.full_tensor(), whole)

    fields = {"tensor_meta": x._spec.tensor_meta, "use_strided_shard_as_shard_order": False}
    x = DTensor(x.to_local(), type(x._spec)(tall, strided, **fields), requires_grad=False)
    y = redistribute(x.requires_grad_(), tall, (R, S1))
    assert torch.equal(y.detach().full_tensor(), whole)
    (grad,) = torch.autograd.grad(y, x, spread(-whole, tall, (R, S1)))
    assert torch.equal(grad.to_local(), -x.detach().to_local())
    assert torch.equal(grad.full_tensor(), -whole)


CHECKS = [
    parameters_move_to_the_parent_and_back,
    a_vocabulary_of_50257_rows,
    slices_move_to_other_slices,
    pipeline_stages_keep_their_own_weights,
    gradients_and_optimizer_state_of_a_real_step,
    a_plan_of_ones_own,
    strided_shards_as_distribute_tensor_cuts_them,
]


def main():
    with world() as rank:
        wide, tall = grid(dp=2, tp=3), grid(dp=3, tp=2)
        for check in CHECKS:
            check(wide, tall)
            dist.barrier()
            if rank == 0:
                print("ok", check.__name__)


if __name__ == "__main__":
    main()
