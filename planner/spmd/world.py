"""This process's place among the ranks, and its groups."""

from __future__ import annotations

import datetime
import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from placements import ProcessMesh
from placements.errors import brief, is_number, listed, whole
from placements.ranks import ranks_text
from planner.errors import PlanError
from planner.spmd.hub_link import HubLink
from planner.spmd.mpi_link import MPILink, under_mpiexec, world_communicator
from planner.spmd.targets import mesh_of
from planner.spmd.tasks import Scheduler

Timeout = datetime.timedelta | float
DEFAULT_TIMEOUT = 1800.0


def _digest(ranks: Sequence[int]) -> bytes:
    return hashlib.blake2b(repr(list(ranks)).encode(), digest_size=12).digest()


class Members:
    """A group as the calls see it. The ranks of some meshes are one too, but have no Group."""

    def __init__(self, world: World, ranks: Sequence[int], serial: int, timeout: float) -> None:
        self.scheduler, self.ranks, self.timeout = world.scheduler, tuple(ranks), timeout
        self.ascending, self.index = sorted(ranks), {rank: at for at, rank in enumerate(ranks)}
        self.me, self.size, self.id = self.index.get(world.rank, -1), len(ranks), -1
        # Members work out the same key without a message, whatever other groups they have made.
        self.key = (world.number, _digest(self.ascending), serial)
        self.order = b"" if list(ranks) == self.ascending else _digest(ranks)

    def __str__(self) -> str:
        members = f"ranks {brief(list(self.ranks))}" if self.order else ranks_text(self.ranks)
        return f"group {self.id} ({members})" if self.key[2] else members


class Group:
    """Ranks that call collectives together. Get one from `new_group` or `get_mesh_group`."""

    def __init__(self, members: Members) -> None:
        self._members, self.rank_ids = members, members.ranks

    @property
    def id(self) -> int:
        """The number that `get_group` takes. The default group is 0."""
        return self._members.id

    @property
    def ranks(self) -> list[int]:
        """The members' global ranks, in the group's order."""
        return list(self.rank_ids)

    @property
    def rank(self) -> int:
        """This process's index in the group, or -1."""
        return self._members.me

    @property
    def nranks(self) -> int:
        """The number of members."""
        return len(self.rank_ids)

    @property
    def world_size(self) -> int:
        """The number of members, or -1 if this process is not one."""
        return self.nranks if self.is_member() else -1

    @property
    def backend(self) -> str:
        """Either "mpi" or "emulator"."""
        return self._members.scheduler.link.name

    def is_member(self) -> bool:
        """Tell whether this process is in the group."""
        return self.rank >= 0

    def get_group_rank(self, rank: int) -> int:
        """Return the index of a global rank, or -1."""
        return self._members.index.get(whole(rank, "rank"), -1)

    def get_global_rank(self, rank: int) -> int:
        """Return the global rank at an index."""
        if not 0 <= whole(rank, "rank") < self.nranks:
            raise PlanError(f"this group's indices are 0 to {self.nranks - 1}, not {brief(rank)}")
        return self.rank_ids[rank]

    def __str__(self) -> str:
        return str(self._members)

    def __repr__(self) -> str:
        return f"<Group id={self.id} ranks={brief(self.ranks)} rank={self.rank}>"


class World:
    """All that lasts from `init_parallel_env` to `destroy_process_group`."""

    def __init__(self, scheduler: Scheduler, number: int, timeout: float) -> None:
        self.scheduler, self.number, self.timeout = scheduler, number, timeout
        self.rank, self.size = scheduler.link.rank, scheduler.link.size
        self.groups: dict[Group, Members] = {}  # those not destroyed
        self.serials: Counter[bytes] = Counter()
        self.mesh_groups: dict[tuple[int, ...], Group] = {}
        self.group_of = lru_cache(maxsize=256)(self._group_of)
        self._ids = itertools.count()
        self.default = self.new_group(range(self.size), 0, timeout)

    def new_group(self, ranks: Sequence[int], serial: int, timeout: float) -> Group:
        """Return a group with the next id."""
        members = Members(self, ranks, serial, timeout)
        members.id = next(self._ids)
        self.groups[group := Group(members)] = members
        return group

    def _group_of(self, meshes: tuple[ProcessMesh, ...]) -> Members:
        """Return the ranks of some meshes, as a group that has no id."""
        for mesh in meshes:
            self.check_ranks(mesh.rank_ids, "the mesh")
        return Members(self, sorted({r for mesh in meshes for r in mesh.rank_ids}), 0, self.timeout)

    def check_ranks(self, ranks: Sequence[int], what: str) -> None:
        """Refuse ranks that do not exist."""
        for rank in (min(ranks), max(ranks)):
            if not 0 <= rank < self.size:
                running = ranks_text(range(self.size))
                raise PlanError(f"{what} has rank {brief(rank)}, and this run has only {running}")


class _Process:
    world: World | None = None
    link: HubLink | None = None  # set in an emulated rank
    worlds_made = 0


def become_emulated(link: HubLink) -> None:
    """Make this process an emulated rank, forgetting whatever it inherited."""
    _Process.world, _Process.link, _Process.worlds_made = None, link, 0


def was_launched() -> bool:
    """Tell whether this process is a rank that mpiexec or the emulator started."""
    return _Process.link is not None or under_mpiexec()


def drain() -> None:
    """Finish the tasks that are still under way."""
    if _Process.world is not None:
        _Process.world.scheduler.drain()


def _finish() -> None:
    if _Process.world is not None and _Process.link is None:
        destroy_process_group()


def current() -> World:
    """Return the world, which must exist."""
    if _Process.world is None:
        raise PlanError("there is no process group; call init_parallel_env() first, on every rank")
    return _Process.world


def started() -> World:
    """Return the world, making it if need be."""
    init_parallel_env()
    return current()


def resolve(group: Group | None) -> Members:
    """Return the members of the group that an argument means."""
    if group is None:
        group = current().default
    elif not isinstance(group, Group):
        raise PlanError(f"group must come from new_group or get_mesh_group, not be {brief(group)}")
    if _Process.world is None or group not in _Process.world.groups:
        raise PlanError(f"group {group.id} was destroyed; make another with new_group")
    return _Process.world.groups[group]


def _seconds(timeout: Timeout | None, default: float) -> float:
    if timeout is None:
        return default
    seconds: Any = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not (is_number(seconds) and seconds > 0):
        raise PlanError(f"timeout must be a timedelta or seconds above 0, not {brief(timeout)}")
    return float(min(seconds, 1e18))


def init_parallel_env(*, comm: Any = None, timeout: Timeout | None = None) -> Group:
    """Join the other ranks and return the default group. A second call only returns it.

    `comm` is an mpi4py communicator to use in place of COMM_WORLD. On MPI, a call that makes no
    progress for `timeout`, 30 minutes by default, raises DeadlockError.
    """
    seconds = _seconds(timeout, DEFAULT_TIMEOUT)
    if _Process.world is not None:
        if comm is not None or timeout is not None:
            raise PlanError("the options come too late; call destroy_process_group() first")
        return _Process.world.default
    if _Process.link is not None and comm is not None:
        raise PlanError("an emulated rank cannot use an MPI communicator; leave comm out")
    if _Process.link is not None and _Process.link.spoiled:
        raise PlanError("this rank cannot communicate any more, since a call was cut short")
    if _Process.link is None and comm is None:
        comm = world_communicator()
    if comm is None:
        world = World(Scheduler(_Process.link or HubLink()), _Process.worlds_made, seconds)
    else:
        world = World(Scheduler(MPILink(comm, _finish)), 0, seconds)
    _Process.world = world
    _Process.worlds_made += 1
    return world.default


def is_initialized() -> bool:
    """Tell whether the default group exists."""
    return _Process.world is not None


def destroy_process_group(group: Group | None = None) -> None:
    """Forget a group. For the default group, finish this rank's tasks and forget every group."""
    ranks, world = resolve(group).ranks, current()
    if group is None or group is world.default:
        _Process.world = None
        world.scheduler.close()
        return
    del world.groups[group]
    if world.mesh_groups.get(ranks) is group:
        del world.mesh_groups[ranks]


def new_group(
    ranks: Sequence[int] | None = None, backend: str | None = None, timeout: Timeout | None = None
) -> Group:
    """Return a group of these ranks in ascending order, or of all. Every member must call it."""
    world = current()
    if backend is not None and (not isinstance(backend, str) or backend not in ("mpi", "emulator")):
        raise PlanError(f"the launcher chooses the backend; pass None, not {brief(backend)}")
    given = range(world.size) if ranks is None else listed(ranks, "ranks")
    members = sorted(whole(rank, "a rank") for rank in given)
    if not members or len(set(members)) != len(members):
        raise PlanError(f"a group needs one or more distinct ranks, not {brief(members)}")
    world.check_ranks(members, "the group")
    seconds, key = _seconds(timeout, world.timeout), _digest(members)
    world.serials[key] += 1
    return world.new_group(members, world.serials[key], seconds)


def get_mesh_group(mesh: ProcessMesh, *axes: int | str | Sequence[int | str]) -> Group:
    """Return the ranks that differ from this one only along `axes`, first axis major.

    With no axes it is the whole mesh. A rank outside the mesh gets a group that it is not in.
    """
    mesh, world = mesh_of(mesh), started()
    world.check_ranks(mesh.rank_ids, "the mesh")
    rows = mesh.groups(*(axes or range(mesh.ndim)))
    ranks = next((row for row in rows if world.rank in row), rows[0])
    if ranks not in world.mesh_groups:
        world.mesh_groups[ranks] = world.new_group(ranks, 0, world.timeout)
    return world.mesh_groups[ranks]


def get_group(id: int = 0) -> Group:
    """Return the group that has this id."""
    groups = {group.id: group for group in current().groups}
    if whole(id, "id") not in groups:
        raise PlanError(f"there is no group {brief(id)}; the ids are {brief(list(groups))}")
    return groups[id]


def get_backend(group: Group | None = None) -> str:
    """Return "mpi" or "emulator"."""
    return resolve(group).scheduler.link.name


def _place() -> tuple[int, int]:
    if known := _Process.world or _Process.link:
        return known.rank, known.size
    comm = world_communicator()
    return (0, 1) if comm is None else (comm.Get_rank(), comm.Get_size())


def get_rank(group: Group | None = None) -> int:
    """Return this process's global rank, or its index in a group (-1 outside it)."""
    return _place()[0] if group is None else resolve(group).me


def get_world_size(group: Group | None = None) -> int:
    """Return the number of ranks, in all or in a group (-1 outside it)."""
    if group is None:
        return _place()[1]
    return -1 if resolve(group).me < 0 else group.nranks
