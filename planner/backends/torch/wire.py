"""A torch.distributed group: what it can carry, its smaller groups, and batches of messages."""

from __future__ import annotations

import weakref
from typing import Any

from placements.errors import brief
from planner.backends.torch.arrays import as_bytes
from planner.backends.torch.groups import LIBRARIES, Groups, is_group, libraries_of, was_registered
from planner.backends.transport import Messages
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Sizes

TAG = 0x72736864  # keeps these messages apart from the caller's on gloo; NCCL ignores tags


class Wire:
    """A process group, by default the world. Making one sends nothing.

    The group may span two torch.distributed worlds, as those of vLLM and SGLang do. torch's
    registry then lacks it, or numbers its ranks by this process's world, so we ask the group.
    """

    def __init__(self, group: Any = None) -> None:
        dist = self._dist = load("torch.distributed")
        if not dist.is_available() or (group is None and not dist.is_initialized()):
            raise PlanError(
                "torch.distributed is not set up; call torch.distributed.init_process_group first"
            )
        group = dist.group.WORLD if group is None else group
        if not is_group(group):
            raise PlanError(
                f"group must be a ProcessGroup that this rank belongs to, not {brief(group)}"
            )
        self.groups = Groups(group)
        self._is_registered = self.groups.is_alive(group) or was_registered(group)
        self.group = weakref.ref(group)  # so that destroy_process_group can free it
        # The registry keeps its own groups alive. For any other, the caller may have no reference.
        self._kept = None if self._is_registered else group
        self.rank: int = self.live_group().rank()
        self.size: int = group.size()
        if self._is_registered:
            self._config: str = dist.get_backend_config(group)  # "cpu:gloo,cuda:nccl"
        else:
            self._config = ",".join(map(":".join, libraries_of(group).items()))
        pairs = [entry.split(":") for entry in self._config.split(",") if entry]
        # gloo claims CUDA, but only for collectives: its send would read the pointer as the host's.
        self.libraries = {kind: name for kind, name in pairs if kind == "cpu" or name != "gloo"}
        self.has_two_libraries = len(set(self.libraries.values())) > 1
        self._connected = {"cpu"}  # the types of device that need no `connect` any more
        if (bound := getattr(group, "bound_device_id", None)) is not None:
            self._connected.add(bound.type)

    def world_ranks(self) -> dict[int, int]:
        """Return the group's rank for each member's rank in this world, or {} if it spans two."""
        dist, group = self._dist, self.live_group()
        if not (self._is_registered and dist.is_initialized()):
            return {}
        members = dist.get_process_group_ranks(group)
        ranks = {member: dist.get_group_rank(group, member) for member in members}
        is_inside = max(members) < dist.get_world_size() and ranks.get(dist.get_rank()) == self.rank
        return ranks if is_inside else {}

    def collective_library(self, device: Any) -> str | None:
        """Return the library for collectives on a device, or None if we cannot make groups."""
        library = self.libraries.get(device.type)
        return library if library in LIBRARIES and self._is_registered else None

    def default_device(self) -> Any:
        """Return the current accelerator if the group can send from it, and else the CPU."""
        torch = load("torch")
        available = torch.accelerator.is_available()
        accelerator = torch.accelerator.current_accelerator() if available else None
        if accelerator is None or accelerator.type not in self.libraries:
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    def agreeing_device(self, device: Any) -> Any:
        """Return a device on which ranks meet even if their tensors are on different ones."""
        if "cpu" in self.libraries:
            return load("torch").device("cpu")
        return device if device.type in self.libraries else self.default_device()

    def check(self, device: Any) -> None:
        """Refuse a device that the group cannot send from."""
        if device.type not in self.libraries and device.type != "meta":
            raise PlanError(
                f"the process group ({self._config}) cannot send and receive {device.type} "
                "tensors; use gloo for cpu and nccl for cuda, as in "
                "init_process_group('cpu:gloo,cuda:nccl')"
            )

    def connect(self, device: Any) -> None:
        """Allow batches on a device. Every rank of the group must call this.

        NCCL sets up a group in its first call, which therefore may not be among only some ranks.
        """
        self.check(device)
        if device.type not in self._connected and device.type != "meta":
            self.live_group().allreduce([load("torch").zeros(1, device=device)]).wait()
            self._connected.add(device.type)

    def among(self, ranks: Sizes, device: Any) -> Any:
        """Return the group for a collective of these ranks. They all call this, and no other."""
        return self.groups.among(self.live_group(), ranks, device, self.libraries[device.type])

    def live_group(self) -> Any:
        """Return the group, unless it has been destroyed."""
        group = self.group()
        if group is None or (self._is_registered and not self.groups.is_alive(group)):
            raise PlanError("the process group has been destroyed")
        return group

    def move(self, sends: Messages, receives: Messages) -> None:
        """Send and receive flat, contiguous tensors, at most one each way for a peer."""
        if not (sends or receives) or (kind := (sends or receives)[0][1].device.type) == "meta":
            return
        dist, group = self._dist, self.live_group()
        # (peer, whether it is a send, its bytes)
        calls = [(peer, False, as_bytes(tensor)) for peer, tensor in receives]
        calls += [(peer, True, as_bytes(tensor)) for peer, tensor in sends]
        if kind in self._connected and self._is_registered:  # a batch needs torch's registry
            batch = []
            for peer, is_send, data in calls:
                function = dist.isend if is_send else dist.irecv
                batch.append(dist.P2POp(function, data, group=group, tag=TAG, group_peer=peer))
            works = dist.batch_isend_irecv(batch)
        else:
            # Single calls connect just their two ranks, and may block. Every rank takes its pairs
            # in one global order, and the lower rank sends first, so none waits in a circle.
            calls.sort(key=lambda call: (call[0], call[1] != (self.rank < call[0])))
            works = [
                dist.isend(data, group=group, tag=TAG, group_dst=peer)
                if is_send
                else dist.irecv(data, group=group, tag=TAG, group_src=peer)
                for peer, is_send, data in calls
            ]
        for work in works:
            work.wait()
