"""Real torch objects for the tests, made in a way that every supported torch allows."""

import inspect

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.interop.devices import DEVICE

# What torch itself can do, and so what it can be the oracle for.
CASTS = "forward_dtype" in inspect.signature(DTensor.redistribute).parameters
UNEVEN_STRIDES = torch.__version__ >= "2.8"
TRAINS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # which fully_shard calls
ORDER_FLAG = hasattr(DTensorSpec, "use_strided_shard_as_shard_order")
_CUTS_LOCALLY = "src_data_rank" in inspect.signature(distribute_tensor).parameters


def cut(whole, mesh, placements):
    """Return the shard that distribute_tensor gives this rank, without sending anything."""
    if _CUTS_LOCALLY:
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
    if mesh.get_coordinate() is None:
        return whole.new_empty(0)
    for axis, (placement, at) in enumerate(zip(placements, mesh.get_coordinate())):
        if placement.is_shard():
            whole = placement._split_tensor(whole, mesh.size(axis), with_padding=False)[0][at]
    return whole.clone()


def grid(**sizes):
    return init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def numbered_weight(rows, columns=6):
    return torch.arange(float(rows * columns)).reshape(rows, columns)


def linear(whole, *, tp=None, dp=None, style=ColwiseParallel):
    """Return a Linear of `whole`, after parallelize_module on `tp` and fully_shard on `dp`."""
    layer = nn.Linear(*whole.shape[::-1], bias=False)
    layer.weight.data.copy_(whole)
    if tp is not None:
        parallelize_module(layer, tp, style())
        # A fake process group scatters nothing, so the shard is filled here.
        layer.weight._local_tensor.data.copy_(cut(whole, tp, layer.weight.placements))
    if dp is not None:
        fully_shard(layer, mesh=dp)
    return layer


def parallel_weights(mesh, rows):
    """Yield a name, the whole weight and the parameter, for each way to use a mesh's axes."""
    dp = mesh[tuple(name for name in mesh.mesh_dim_names if name != "tp")]
    tp, whole = mesh["tp"], numbered_weight(rows)
    ways = {
        "colwise+fsdp": {"tp": tp, "dp": dp},
        "rowwise+fsdp": {"tp": tp, "dp": dp, "style": RowwiseParallel},
        "colwise": {"tp": tp},
        "fsdp": {"dp": dp},
        "fsdp on tp": {"dp": tp},
    }
    if mesh.ndim == 2:
        ways["hsdp"] = {"dp": mesh}
    if not UNEVEN_STRIDES and rows % (mesh["dp"].size() * tp.size()):
        del ways["colwise+fsdp"]  # fully_shard refuses it
    if mesh.mesh_dim_names[-1] != "tp" and not UNEVEN_STRIDES:  # parallelize_module refuses it
        ways = {name: arguments for name, arguments in ways.items() if "tp" not in arguments}
    for name, arguments in ways.items():
        yield name, whole, linear(whole, **arguments).weight
