"""Groups, collectives and distributed tensors in the shape of paddle.distributed, on numpy arrays.

`import planner.spmd as dist`. One script runs under mpiexec and, through `reshard launch`, on
emulated ranks.
"""

from placements import Partial, ProcessMesh, Replicate, Shard
from planner.spmd.collectives import (
    ReduceOp,
    ReduceType,
    all_gather,
    all_reduce,
    alltoall,
    alltoall_single,
    barrier,
    broadcast,
    gather,
    irecv,
    isend,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
    wait,
)
from planner.spmd.errors import DeadlockError, MismatchError, RankError
from planner.spmd.launcher import launch, spawn
from planner.spmd.makers import dtensor_from_fn, dtensor_from_local, shard_tensor
from planner.spmd.targets import DistAttr
from planner.spmd.tasks import Task
from planner.spmd.tensor import DistTensor, apply, einsum, reshard, unshard_dtensor
from planner.spmd.world import (
    Group,
    destroy_process_group,
    get_backend,
    get_group,
    get_mesh_group,
    get_rank,
    get_world_size,
    init_parallel_env,
    is_initialized,
    new_group,
)

__all__ = [
    "DeadlockError",
    "DistAttr",
    "DistTensor",
    "Group",
    "MismatchError",
    "Partial",
    "ProcessMesh",
    "RankError",
    "ReduceOp",
    "ReduceType",
    "Replicate",
    "Shard",
    "Task",
    "all_gather",
    "all_reduce",
    "alltoall",
    "alltoall_single",
    "apply",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "dtensor_from_fn",
    "dtensor_from_local",
    "einsum",
    "gather",
    "get_backend",
    "get_group",
    "get_mesh_group",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "irecv",
    "is_initialized",
    "isend",
    "launch",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reshard",
    "scatter",
    "send",
    "shard_tensor",
    "spawn",
    "unshard_dtensor",
    "wait",
]
