"""Save from running ranks, and load into another layout. Run under mpiexec, or with torchrun."""

import sys
from pathlib import Path

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, load_sharded, save_sharded
from planner.model import Rules
from tests.checkpoint.stores import same_bits, small_model, small_shards


def main(folder, comm, rank, size, wrap=lambda array: array):
    model, path = small_model(), folder / "saved"
    model["norm"] = model["norm"].astype("bfloat16")
    rules = {"up.*": "S(0)", "down.*": "S(1)", "*": "R"}
    layouts = Rules({"mesh": f"tp={size}", "tensors": rules}).layouts(model)
    mine = {name: wrap(array) for name, array in small_shards(model, rank, size).items()}
    save_sharded(path, mine, layouts, comm=comm)

    # A fault on one rank raises on all of them, and the earlier save stays.
    def fails(error, words, shards, given=layouts, force=True):
        with pytest.raises(error, match=words):
            save_sharded(path, shards, given, comm=comm, force=force)

    fails(PlanError, "--force", mine, force=False)
    fails(
        PlanError, "rank 1 has no shard of tensor 'norm'", mine | {"norm": None} if rank else mine
    )
    fails(CheckpointError, "'norm' disagree", mine | {"norm": np.full(4, rank, "bfloat16")})
    fails(PlanError, "different", *([{}, {}] if rank else [mine, layouts]))

    loaded = load_sharded(path, Rules({"mesh": "tp=3", "tensors": rules}), rank=rank)
    assert same_bits(loaded, small_shards(model, rank, 3))


def under_torch(folder):
    import torch
    import torch.distributed as dist

    def wrap(array):
        kind = getattr(torch, array.dtype.name)
        return torch.nn.Parameter(torch.tensor(array.astype("float32")).to(kind).t().clone().t())

    dist.init_process_group("gloo")
    main(folder, dist.group.WORLD, dist.get_rank(), dist.get_world_size(), wrap)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "torch" in sys.argv[2:]:
        under_torch(Path(sys.argv[1]))
    else:
        from mpi4py.MPI import COMM_WORLD

        main(Path(sys.argv[1]), COMM_WORLD, COMM_WORLD.rank, COMM_WORLD.size)
