"""TorchBackend, and the Transport that it runs on."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from placements.errors import brief
from placements.ranks import ranks_text
from planner.backends.part import Bound
from planner.backends.running import Backend, Prepared, checked_options
from planner.backends.torch.agreement import agree, swap
from planner.backends.torch.arrays import Tensor, TorchArrays
from planner.backends.torch.collectives import (
    call_collective,
    can_reduce_keeping_nans,
    torch_style,
)
from planner.backends.torch.groups import real_cause
from planner.backends.torch.wire import Wire
from planner.backends.transport import Arrays, Messages
from planner.backends.verdict import LIBRARY_OPTION
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Call, Sizes, Style
from planner.program.jobs import Job, Subject


class TorchBackend(Backend):
    """Runs plans over a process group, by default the world. Making one is collective over it.

    Mesh rank ids are ranks of the group. A result is on the device of `local`. On a rank that has
    no source shard it is on `device`: by default the current accelerator, or the CPU under gloo.
    `reductions="library"` lets gloo or NCCL add in its own order, where "ordered" has the
    emulator's bits.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: Any = None,
        collectives: Iterable[CustomCollective] = (),
        reductions: str = "ordered",
    ) -> None:
        customs, library_reductions = checked_options(collectives, reductions)
        wire = Wire(group)
        try:
            self.device = wire.default_device() if device is None else load("torch").device(device)
        except (RuntimeError, TypeError):
            raise PlanError(f"{brief(device)} is not a device, such as 'cpu' or 'cuda:0'") from None
        wire.check(self.device)
        style = Style(library_reduces=can_reduce_keeping_nans) if library_reductions else Style()
        transport = TorchTransport(wire, self.device, style)
        super().__init__(transport, customs, TorchPrepared)
        if wire.has_two_libraries:
            channel = transport.channel(Subject(b"", "a new TorchBackend", range(wire.size)))
            channel.device_types = {self.device.type}
            channel.agree(None, "", False)
        wire.connect(self.device)


class TorchPrepared(Prepared):
    """A prepared job that tells its channel which devices the tensors of a call are on."""

    def __init__(
        self,
        transport: TorchTransport,
        job: Job,
        collectives: tuple[CustomCollective, ...],
        check: bool,
        order: str,
    ) -> None:
        super().__init__(transport, job, collectives, check, order)
        # Ranks could post to different libraries, so even an unchecked job agrees once.
        self._must_vote = transport.wire.has_two_libraries

    def _before_agreeing(self, bound: Bound) -> None:
        assert isinstance(self._channel, TorchChannel)
        devices = {tensor.device for tensor in bound.memory.values()}
        self._channel.device_types = {device.type for device in devices}
        self._must_vote = False


class TorchTransport:
    """Tensors over a process group, which stays the caller's to destroy.

    `wanted` says which reductions and exchanges are to be the library's. `preferred` has groups to
    use for collectives, such as a DeviceMesh's, under their ranks in the group's own order.
    """

    on_host = False

    def __init__(
        self, wire: Wire, device: Any, wanted: Style, preferred: Mapping[Sizes, Any] | None = None
    ) -> None:
        self.wire, self._closed = wire, False
        self.rank, self.size = wire.rank, wire.size
        self.arrays: Arrays = TorchArrays(device, wire.check)
        self.device = wire.default_device() if device.type == "meta" else device
        self.style = torch_style(wire.collective_library(self.device), wanted)
        self.option = "" if wanted == Style() else LIBRARY_OPTION
        self.preferred = {} if preferred is None else preferred

    def channel(self, subject: Subject) -> TorchChannel:
        return TorchChannel(self, subject)

    def check_open(self) -> None:
        if self._closed:
            raise PlanError("this TorchBackend is closed")

    def close(self) -> None:
        self._closed = True
        self.wire.groups.close(abort=sys.exception() is not None)


class TorchChannel:
    """One job's messages. It does not hold its transport, under which the job stores it weakly."""

    def __init__(self, transport: TorchTransport, subject: Subject) -> None:
        self._wire, self._subject = transport.wire, subject
        self._device = transport.wire.agreeing_device(transport.device)
        self._option, self._preferred = transport.option, transport.preferred
        self.style = transport.style
        self.device_types: Collection[str] = ()  # of this rank's tensors, for the next agreement

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        """The ranks must also have one type of device, or each would wait in another library."""
        own = ",".join(sorted(self.device_types)).encode()
        code = zlib.crc32(own)  # all ranks' are equal if the highest is the lowest
        granted, (highest, minus_lowest) = self._vote(complaint, option, wish, [code, -code])
        if highest == -minus_lowest:
            return granted
        by_device_type: dict[str, list[int]] = {}
        ranks = tuple(self._subject.ranks)
        for rank, kind in swap(self._wire, ranks, self._device, own.ljust(32)).items():
            by_device_type.setdefault(kind.decode().strip(), []).append(rank)
        found = ", and ".join(
            f"{kind} on {ranks_text(some)}" for kind, some in by_device_type.items()
        )
        raise PlanError(
            f"the ranks need one type of device, and have {found}; move the tensors, or give "
            "TorchBackend that device, which is where a rank with no shard gets its result"
        )

    def _vote(
        self, complaint: str | None, option: str, wish: bool, votes: list[int]
    ) -> tuple[bool, list[int]]:
        """Agree. Return whether all have the wish, and the largest of each further vote."""
        self.device_types = ()
        option += self._option
        declined, *largest = agree(
            self._wire, self._device, self._subject, complaint, option, [not wish, *votes]
        )
        return not declined, largest

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        self._wire.move(sends, receives)

    def call(self, call: Call, send: Tensor, receive: Tensor) -> None:
        if not send.is_meta:
            wire, device = self._wire, send.device
            group = self._preferred.get(call.ranks) or wire.among(call.ranks, device)
            with real_cause():
                call_collective(call, send, receive, group, wire.libraries[device.type])

    def abandon(self) -> None:
        self._wire.groups.has_failed = True
