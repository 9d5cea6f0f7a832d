"""Find or make the process group for a collective among some ranks, with only those ranks calling.

`torch.distributed.new_group` cannot do that. Every rank of the job must call it, unless it is told
`use_local_synchronization`. Then it names the group after the number of groups that this process
has, so members that have different numbers never meet, and each group that we made would put the
caller's later ones out of step. So our groups are built from torch's backend classes, and stay out
of its registry. This file holds the backend's uses of torch's private names.
"""

from __future__ import annotations

import hashlib
import sys
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from planner.extras import load
from planner.program.instructions import Sizes

# torch's class for each library that we make groups of. "fake" is its stand-in for tests, which
# waits for nobody, and so can use new_group.
LIBRARIES = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL", "fake": None}

_GRACE_SECONDS = 3  # how long queued work may take to finish, before its group is aborted

# How often this process has made each group. All members count alike, so each name is fresh.
_times_made = weakref.WeakKeyDictionary[Any, Counter[str]]()


class Groups:
    """The groups among the ranks of one parent group, which number their members in rising order.

    Every member asks for a group at the same point in its program, so all of them choose alike.
    """

    def __init__(self, parent: Any) -> None:
        self._dist = load("torch.distributed")
        self._registry = self._dist.distributed_c10d._world
        self._chosen = weakref.WeakValueDictionary[tuple[Sizes, str], Any]()
        self._made: dict[Any, tuple[Any, Any]] = {}  # our groups: the library's object, the device
        self.has_failed = False  # whether a run has stopped half way
        weakref.finalize(parent, _abort, self._made)  # which also runs when the process exits

    def among(self, parent: Any, ranks: Sizes, device: Any, library: str) -> Any:
        """Return the group of these ranks of `parent`, for tensors of this device."""
        if len(ranks) == parent.size():
            return parent
        group = self._chosen.get(key := (ranks, device.type))
        if group is None or not (group in self._made or self.is_alive(group)):
            group = self._of_a_mesh(parent, ranks) or self._make(parent, ranks, device, library)
            self._chosen[key] = group
        return group

    def is_alive(self, group: Any) -> bool:
        """Tell whether a group is in torch's registry, which it leaves when it is destroyed."""
        return group in self._registry.pg_group_ranks

    def close(self, *, abort: bool) -> None:
        """Free the groups that we made. An orderly end could wait for a peer that has failed."""
        if abort or self.has_failed:
            _abort(self._made)
        else:
            _shut_down(self._made)

    def _of_a_mesh(self, parent: Any, ranks: Sizes) -> Any:
        """Return a group that some DeviceMesh has made, since each costs NCCL device memory.

        A backend that was given a group of its own, to keep its traffic apart, borrows none.
        """
        dist = self._dist
        for group, members in self._registry.pg_group_ranks.items():
            if (
                parent is dist.group.WORLD
                and tuple(members) == ranks
                and group.group_desc.startswith("mesh_")
                and dist.get_backend_config(group) == dist.get_backend_config(parent)
            ):
                return group
        return None

    def _make(self, parent: Any, ranks: Sizes, device: Any, library: str) -> Any:
        dist, rank, size = self._dist, ranks.index(parent.rank()), len(ranks)
        if (maker := LIBRARIES[library]) is None:
            members = [dist.get_global_rank(parent, member) for member in ranks]
            return dist.new_group(members, use_local_synchronization=True)
        name = hashlib.blake2b(repr((ranks, device.type)).encode(), digest_size=16).hexdigest()
        times = _times_made.setdefault(parent, Counter())
        times[name] += 1
        _, parents_store = self._registry.pg_map[parent]
        store = dist.PrefixStore(f"reshard-planner/{name}/{times[name]}", parents_store)
        timeout = parent._get_backend(device).options._timeout
        backend = getattr(dist, maker)(store, rank, size, timeout)
        group = dist.ProcessGroup(store, rank, size)
        kind = getattr(dist.ProcessGroup.BackendType, library.upper())
        group._set_default_backend(kind)
        group._register_backend(device, kind, backend)
        self._made[group] = backend, device
        return group


def libraries_of(group: Any) -> dict[str, str]:
    """Return the library for each type of device, for a group that torch's registry may lack."""
    torch = load("torch")
    if isinstance(group, torch.distributed.ProcessGroup):
        return {it.type: group._get_backend(it).name().lower() for it in group._device_types}
    library = group.name().lower()  # it is one library's own object, such as a ProcessGroupGloo
    kinds = torch.distributed.Backend.backend_capability.get(library, ["cpu"])
    return dict.fromkeys(kinds, library)


def is_group(group: object) -> bool:
    """Tell whether something is a process group, or one library's own object for one."""
    c10d = load("torch")._C._distributed_c10d
    return isinstance(group, c10d.ProcessGroup | c10d.Backend)


def was_registered(group: Any) -> bool:
    """Tell whether torch made a group itself. Only then does it give it a name."""
    try:
        return bool(group.group_name) and bool(group.group_desc)
    except (AttributeError, RuntimeError):
        return False


def _shut_down(made: dict[Any, Any]) -> None:
    for backend, _ in made.values():
        # torch 2.6 has only the second name, and only for NCCL.
        if stop := getattr(backend, "shutdown", None) or getattr(backend, "_shutdown", None):
            stop()
    made.clear()


def _abort(made: dict[Any, Any]) -> None:
    """End groups without waiting for any peer. Those of gloo only have to be dropped."""
    on_devices = [(backend, device) for backend, device in made.values() if device.type != "cpu"]
    if on_devices:
        first, device = on_devices[0]
        _let_finish(device)
        first._group_start()  # aborted one by one, a group could wait for another's stuck kernel
        for backend, _ in on_devices:
            backend.abort()
        first._group_end()
    made.clear()


def _let_finish(device: Any) -> None:
    """Wait a little for the device. An abort would spoil the results of runs that are queued."""
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(RuntimeError):  # the device itself may be what has failed
        stream = load("torch").accelerator.current_stream(device)
        while not stream.query() and time.monotonic() < deadline:
            time.sleep(0.001)


@contextmanager
def real_cause() -> Iterator[None]:
    """Let a collective on one of our groups raise the error that it met.

    torch logs a failure with the group's rank. It looks that up in its registry, which lacks our
    groups, and so raises a ValueError about that in place of the failure.
    """
    handled = sys.exception()
    try:
        yield
    except ValueError as error:
        if error.__context__ is None or error.__context__ is handled:
            raise
        raise error.__context__ from None
