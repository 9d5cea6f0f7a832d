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
from placements.errors import brief, listed, whole
from placements.ranks import ranks_text
from placements.reading import check_mesh
from planner.errors import PlanError
from planner.spmd.engine import Engine
from planner.spmd.over_hub import HubTransport
from planner.spmd.over_mpi import MPITransport, under_mpiexec, world_communicator

Timeout = datetime.timedelta | float
DEFAULT_TIMEOUT = 1800.0


def _digest(ranks: Sequence[int]) -> bytes:
    return hashlib.blake2b(repr(list(ranks)).encode(), digest_size=12).digest()


class Group:
    """Ranks that call collectives together. Get one from `new_group` or `get_mesh_group`."""

    def __init__(self, world: World, ranks: Sequence[int], serial: int, timeout: float) -> None:
        self._world, self.rank_ids, self._timeout = world, tuple(ranks), timeout
        self._sorted = sorted(ranks)
        self._places = {rank: place for place, rank in enumerate(ranks)}
        # Members work out the same key without a message, whatever other groups they have made.
        self._key = (world.number, _digest(self._sorted), serial)
        self._order = b"" if list(ranks) == self._sorted else _digest(ranks)
        self._id = -1
        self._destroyed = False

    @property
    def id(self) -> int:
        """The number that `get_group` takes. The default group is 0."""
        return self._id

    @property
    def ranks(self) -> list[int]:
        """The members' global ranks, in the group's order."""
        return list(self.rank_ids)

    @property
    def rank(self) -> int:
        """This process's index in the group, or -1."""
        return self._places.get(self._world.rank, -1)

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
        return self._world.engine.transport.name

    def is_member(self) -> bool:
        """Tell whether this process is in the group."""
        return self._world.rank in self._places

    def get_group_rank(self, rank: int) -> int:
        """Return the index of a global rank, or -1."""
        return self._places.get(whole(rank, "rank"), -1)

    def get_global_rank(self, rank: int) -> int:
        """Return the global rank at an index."""
        if not 0 <= whole(rank, "rank") < self.nranks:
            raise PlanError(f"this group's indices are 0 to {self.nranks - 1}, not {brief(rank)}")
        return self.rank_ids[rank]

    def __str__(self) -> str:
        members = f"ranks {brief(self.ranks)}" if self._order else ranks_text(self.rank_ids)
        return f"group {self._id} ({members})" if self._key[2] else members

    def __repr__(self) -> str:
        return f"<Group id={self._id} ranks={brief(self.ranks)} rank={self.rank}>"


class World:
    """All that lasts from `init_parallel_env` to `destroy_process_group`."""

    def __init__(self, engine: Engine, number: int, timeout: float) -> None:
        self.engine, self.number, self.timeout = engine, number, timeout
        self.rank, self.size = engine.transport.rank, engine.transport.size
        self.groups: dict[int, Group] = {}
        self.serials: Counter[bytes] = Counter()
        self.mesh_groups: dict[tuple[int, ...], Group] = {}
        self.group_of = lru_cache(maxsize=256)(self._group_of)
        self._ids = itertools.count()
        self.default = self.register(Group(self, range(self.size), 0, timeout))

    def register(self, group: Group) -> Group:
        """Give a group its id."""
        group._id = next(self._ids)
        self.groups[group._id] = group
        return group

    def _group_of(self, meshes: tuple[ProcessMesh, ...]) -> Group:
        """Return the ranks of some meshes, as a group that has no id."""
        for mesh in meshes:
            self.check_ranks(mesh.rank_ids, "the mesh")
        return Group(self, sorted({r for mesh in meshes for r in mesh.rank_ids}), 0, self.timeout)

    def check_ranks(self, ranks: Sequence[int], what: str) -> None:
        """Refuse ranks that do not exist."""
        for rank in (min(ranks), max(ranks)):
            if not 0 <= rank < self.size:
                running = ranks_text(range(self.size))
                raise PlanError(f"{what} has rank {brief(rank)}, and this run has only {running}")


class _Process:
    world: World | None = None
    link: HubTransport | None = None  # set in an emulated rank
    worlds_made = 0


def become_emulated(link: HubTransport) -> None:
    """Make this process an emulated rank, forgetting whatever it inherited."""
    _Process.world, _Process.link, _Process.worlds_made = None, link, 0


def was_launched() -> bool:
    """Tell whether this process is a rank that mpiexec or the emulator started."""
    return _Process.link is not None or under_mpiexec()


def drain() -> None:
    """Finish the tasks that are still under way."""
    if _Process.world is not None:
        _Process.world.engine.drain()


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
    return _Process.world or init_parallel_env()._world


def resolve(group: Group | None) -> Group:
    """Return the group that an argument means."""
    if group is None:
        return current().default
    if not isinstance(group, Group):
        raise PlanError(f"group must come from new_group or get_mesh_group, not be {brief(group)}")
    if group._destroyed or group._world is not _Process.world:
        raise PlanError(f"group {group.id} was destroyed; make another with new_group")
    return group


def _seconds(timeout: Timeout | None, default: float) -> float:
    if timeout is None:
        return default
    seconds: Any = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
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
        world = World(Engine(_Process.link or HubTransport()), _Process.worlds_made, seconds)
    else:
        world = World(Engine(MPITransport(comm, _finish)), 0, seconds)
    _Process.world = world
    _Process.worlds_made += 1
    return world.default


def is_initialized() -> bool:
    """Tell whether the default group exists."""
    return _Process.world is not None


def destroy_process_group(group: Group | None = None) -> None:
    """Forget a group. For the default group, finish this rank's tasks and forget every group."""
    group = resolve(group)
    world = group._world
    if group is world.default:
        _Process.world = None
        world.engine.close()
        return
    group._destroyed = True
    del world.groups[group.id]
    if world.mesh_groups.get(group.rank_ids) is group:
        del world.mesh_groups[group.rank_ids]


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
    return world.register(Group(world, members, world.serials[key], seconds))


def get_mesh_group(mesh: ProcessMesh, *axes: int | str | Sequence[int | str]) -> Group:
    """Return the ranks that differ from this one only along `axes`, first axis major.

    With no axes it is the whole mesh. A rank outside the mesh gets a group that it is not in.
    """
    check_mesh(mesh)
    world = started()
    world.check_ranks(mesh.rank_ids, "the mesh")
    rows = mesh.groups(*(axes or range(mesh.ndim)))
    ranks = next((row for row in rows if world.rank in row), rows[0])
    if ranks not in world.mesh_groups:
        world.mesh_groups[ranks] = world.register(Group(world, ranks, 0, world.timeout))
    return world.mesh_groups[ranks]


def get_group(id: int = 0) -> Group:
    """Return the group that has this id."""
    groups = current().groups
    if whole(id, "id") not in groups:
        raise PlanError(f"there is no group {brief(id)}; the ids are {brief(list(groups))}")
    return groups[id]


def get_backend(group: Group | None = None) -> str:
    """Return "mpi" or "emulator"."""
    return resolve(group).backend


def _place() -> tuple[int, int]:
    if known := _Process.world or _Process.link:
        return known.rank, known.size
    comm = world_communicator()
    return (0, 1) if comm is None else (comm.Get_rank(), comm.Get_size())


def get_rank(group: Group | None = None) -> int:
    """Return this process's global rank, or its index in a group (-1 outside it)."""
    return _place()[0] if group is None else resolve(group).rank


def get_world_size(group: Group | None = None) -> int:
    """Return the number of ranks, in all or in a group (-1 outside it)."""
    return _place()[1] if group is None else resolve(group).world_size
