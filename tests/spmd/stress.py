"""Random overlapping tasks on shared arrays, against the same calls made in turn with numpy.

Runs on any number of ranks, on either backend. Arguments: [CALLS [SEED]].
"""

import random
import sys
import time

import numpy as np

import planner.spmd as dist


def main(calls=300, seed=0):
    dist.init_parallel_env()
    rank, size = dist.get_rank(), dist.get_world_size()
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    groups = [dist.new_group(shared.sample(range(size), shared.randint(1, size))) for _ in range(5)]
    model = np.random.default_rng(seed).integers(0, 1000, (size, 3, 3000))
    mine, tasks = model[rank].copy(), []
    for _ in range(calls):
        group, row = shared.choice(groups), shared.randrange(3)
        ranks, count = group.ranks, group.nranks
        root, peer = shared.choice(ranks), shared.choice(ranks)
        length = shared.choice([1, 40, 2000 // count]) * count
        start = shared.randrange(3000 - length)
        x, all_x = mine[row, start : start + length], model[:, row, start : start + length]
        kind, start_call = shared.randrange(5), None
        if kind == 0:
            all_x[ranks] = all_x[ranks].sum(axis=0)
            start_call = dist.all_reduce, (x, "sum")
        elif kind == 1:
            all_x[ranks] = all_x[root]
            start_call = dist.broadcast, (x, root)
        elif kind == 2:
            all_x[ranks] = all_x[ranks].reshape(count, count, -1).swapaxes(0, 1).reshape(count, -1)
            start_call = dist.alltoall, (x, x)
        elif kind == 3:
            all_x[root] = all_x[ranks].max(axis=0)
            start_call = dist.reduce, (x, root, "max")
        elif root != peer:
            all_x[peer] = all_x[root]
            start_call = {root: (dist.send, (x, peer)), peer: (dist.recv, (x, root))}.get(rank)
        if start_call and group.is_member():
            function, arguments = start_call
            tasks.append(function(*arguments, group=group, sync_op=own.random() < 0.2))
        if tasks and own.random() < 0.2:
            own.choice(tasks).wait()
        if own.random() < 0.02:
            time.sleep(own.random() / 30)
    own.shuffle(tasks)
    assert all(task.wait() for task in tasks)
    assert (mine == model[rank]).all()
    return len(tasks)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
