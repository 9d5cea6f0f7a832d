"""On 4 ranks in two torch.distributed worlds of 2: one group over both, made as engines make it."""

import os
import sys
import tempfile
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from placements import parse_layout
from planner import plan_reshard
from planner.backends import TorchBackend
from planner.interop.torch import WeightSync
from tests.interop.forking import forked

WAIT = timedelta(seconds=60)
WHOLE = torch.arange(70.0).view(7, 10)


def gloo_itself(store, rank):
    return dist.ProcessGroupGloo(store, rank, 4, WAIT)


def outside_the_registry(store, rank):
    """As vLLM's stateless groups are."""
    group, kind = dist.ProcessGroup(store, rank, 4), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, gloo_itself(store, rank))
    return group


def registered_under_other_ranks(store, rank):
    """As those of SGLang, OpenRLHF and verl are."""
    group, _ = c10d._new_process_group_helper(
        4, rank, [], dist.Backend("gloo"), store, group_name="weights", timeout=WAIT
    )
    c10d._world.pg_group_ranks[group] = {it: it for it in range(4)}
    return group


def plans_run(group, rank):
    def layout(text):
        return parse_layout(text, mesh="x=2,y=2", shape=WHOLE.shape, dtype="float32")

    with TorchBackend(group) as backend:
        rows_to_columns = plan_reshard(layout("S(0),R"), layout("R,S(1)"))
        found = backend.run(rows_to_columns, WHOLE.chunk(2)[rank // 2].contiguous())
        assert torch.equal(found, WHOLE.chunk(2, 1)[rank % 2])
        summing = plan_reshard(layout("P(sum),P(sum)"), layout("R,R"))
        assert torch.equal(backend.run(summing, WHOLE * (rank + 1)), WHOLE * 10)


def weights_arrive(group, rank, is_trainer):
    src = dst = None
    if is_trainer:
        src = {"w": distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [Shard(0)])}
    else:
        dst = {"w": torch.zeros(7, 5)}
    first = rank // 2 * 2 if dst else 2 - rank // 2 * 2
    rules = {"mesh": f"tp=2@{first}-{first + 1}", "tensors": {"w": "S(1)"}}
    refusing = mock.Mock(side_effect=AssertionError("a pickle was read"))
    with mock.patch.object(c10d, "_unpickler", refusing), mock.patch("pickle.loads", refusing):
        WeightSync(src, dst, dst_rules=rules, group=group)()
    assert is_trainer or torch.equal(dst["w"], WHOLE.chunk(2, 1)[rank % 2])


def dtensors_arrive(group, rank, is_trainer):
    """Each world's mesh has the ranks 0 and 1."""
    mesh = init_device_mesh("cpu", (2,))
    own = {"w": distribute_tensor(WHOLE * is_trainer, mesh, [Shard(int(is_trainer))])}
    WeightSync(own if is_trainer else None, None if is_trainer else own, group=group)()
    assert torch.equal(own["w"].full_tensor(), WHOLE)


def work(own_rank, world, make, folder):
    rank = 2 * world + own_rank
    group = make(dist.FileStore(f"{folder}/both", 4), rank)
    plans_run(group, rank)
    for trainers in range(2):
        weights_arrive(group, rank, world == trainers)
        dtensors_arrive(group, rank, world == trainers)


def main():
    for make in (gloo_itself, outside_the_registry, registered_under_other_ranks):
        with tempfile.TemporaryDirectory() as folder:
            if (other := os.fork()) == 0:
                os._exit(not forked(2, work, 1, make, folder, library="gloo"))
            is_ok = forked(2, work, 0, make, folder, library="gloo")
            print("ok" if not os.waitpid(other, 0)[1] and is_ok else "failed", make.__name__)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
