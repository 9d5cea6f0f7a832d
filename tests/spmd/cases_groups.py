"""Groups, tasks and the life of a world. Each case runs on every rank."""

import gc
import time
import tracemalloc
import warnings
import weakref

import numpy as np

import planner.spmd as dist
from planner import PlanError
from tests.spmd import stress
from tests.spmd.kit import SETTINGS, SIZE, raises, reduced, same, values


def case_default_group(rank):
    group = dist.get_group()
    assert dist.is_initialized() and dist.init_parallel_env() is group
    assert (group.id, group.rank, group.ranks, group.nranks) == (0, rank, [0, 1, 2, 3], SIZE)
    assert (dist.get_rank(group), dist.get_world_size()) == (rank, SIZE)


def case_new_group_sorts_ranks_and_roots_are_global(rank):
    group = dist.new_group([3, 1])
    assert group.ranks == [1, 3] and dist.get_group(group.id) is group
    assert dist.get_rank(group) == {1: 0, 3: 1}.get(rank, -1)
    assert dist.get_world_size(group) == (2 if rank % 2 else -1)
    assert [group.get_group_rank(3), group.get_group_rank(2), group.get_global_rank(1)] == [
        1,
        -1,
        3,
    ]
    x = np.full(2, rank)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        dist.broadcast(x, 3, group).wait()
    assert [w.filename for w in warned] == [__file__] * (rank % 2 == 0)
    assert x.tolist() == [[0, 3, 2, 3][rank]] * 2
    dist.destroy_process_group(group)
    with raises(PlanError, "destroyed"):
        dist.barrier(group)
    with raises(PlanError, "no group"):
        dist.get_group(group.id)


def case_only_members_need_make_a_group(rank):
    for members in ([0, 1], [0, 1, 2], [2], [1, 3], [0, 1]):
        if rank in members:
            x = np.array(10**rank)
            dist.all_reduce(x, group=dist.new_group(members))
            assert x == sum(10**member for member in members)


def case_mesh_groups_follow_the_mesh_order(rank):
    mesh = dist.ProcessMesh([[3, 0], [1, 2]], ["x", "y"])
    for axes, rows in [
        (["x"], [[3, 1], [0, 2]]),
        ([1], [[3, 0], [1, 2]]),
        ([], [[3, 0, 1, 2]]),
        (["y", "x"], [[3, 1, 0, 2]]),
        ([["y", "x"]], [[3, 1, 0, 2]]),
    ]:
        group, found = dist.get_mesh_group(mesh, *axes), []
        assert group is dist.get_mesh_group(mesh, *axes)
        dist.all_gather(found, np.array(rank), group)
        assert [[int(x) for x in found]] == [row for row in rows if rank in row]
        x = values(rank, 9)
        dist.all_reduce(x, group=group)
        yield same(x, reduced([values(int(member), 9) for member in found]))
    assert dist.get_mesh_group(mesh[0], "y").is_member() == (rank in (3, 0))


def case_tasks_start_and_end_in_any_order_across_groups(rank):
    groups = [dist.new_group() for _ in range(SIZE)]
    arrays = [values([rank, at], 5000) for at in range(SIZE)]
    order = np.roll(range(SIZE), rank)
    tasks = [dist.all_reduce(arrays[at], group=groups[at], sync_op=False) for at in order]
    for task in reversed(tasks):
        assert task.wait() and task.is_completed() and task.wait()
    for at, array in enumerate(arrays):
        yield same(array, reduced([values([peer, at], 5000) for peer in range(SIZE)]))


def case_tasks_that_share_an_array_keep_their_order(rank):
    mesh = dist.ProcessMesh.from_shape([2, 2])
    x = np.full(3000, rank + 1)
    time.sleep(0.01 * (rank == 1))
    dist.all_reduce(x, "sum", dist.get_mesh_group(mesh, 1), sync_op=False)
    dist.all_reduce(x[:2000], "prod", dist.get_mesh_group(mesh, 0), sync_op=False)
    last = dist.all_reduce(x[1000:2000], "sum", sync_op=False)
    dist.dtensor_from_local(x[:2000], mesh, [])
    assert last.is_completed()
    same(x, np.repeat([21, 84, 3 if rank < 2 else 7], 1000))


def case_random_overlapping_tasks_act_as_if_run_in_turn(rank):
    assert stress.main(5 * SETTINGS["random_cases"]) > 0


def case_a_task_is_pending_until_all_have_called(rank):
    x, go = np.ones(2), np.zeros(1)
    if rank == 1:
        dist.recv(go, 0)
    task = dist.all_reduce(x, sync_op=False)
    if rank == 0:
        assert not task.is_completed()
        dist.send(go, 1)
    while not task.is_completed():
        time.sleep(0.001)
    assert x.tolist() == [4, 4]


def case_a_task_advances_while_its_rank_does_other_work(rank):
    x = np.ones(1)
    task = dist.all_reduce(x, sync_op=False)
    for _ in range(30_000):
        if x[0] == SIZE:
            break
        time.sleep(0.001)
    assert x[0] == SIZE
    task.wait()


def case_nothing_leaks(rank):
    def churn(times):
        for _ in range(times):
            group = dist.new_group()
            dist.all_reduce(np.ones(2), group=group, sync_op=False).wait()
            dist.destroy_process_group(group)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    array = np.ones(10)
    task, watch = dist.all_reduce(array), weakref.ref(array)
    del array
    assert watch() is None and task.is_completed()
    tracemalloc.start()
    before, after = churn(10), churn(100)
    tracemalloc.stop()
    assert after - before < 6000, after - before


def case_a_world_can_be_destroyed_and_made_again(rank):
    for _ in range(3):
        old, x = dist.new_group(), np.ones(1)
        dist.all_reduce(x, sync_op=False)
        dist.destroy_process_group()
        assert x == SIZE and not dist.is_initialized() and dist.get_rank() == rank
        with raises(PlanError, "init_parallel_env"):
            dist.barrier()
        dist.init_parallel_env()
        with raises(PlanError, "destroyed"):
            dist.barrier(old)
