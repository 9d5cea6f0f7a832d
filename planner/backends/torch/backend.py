"""TorchBackend, and the Transport that it runs on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from placements.errors import brief
from planner.backends.running import Backend, checked_options
from planner.backends.torch.agreement import agree
from planner.backends.torch.arrays import Tensor, TorchArrays
from planner.backends.torch.collectives import (
    call_collective,
    can_reduce_keeping_nans,
    torch_style,
)
from planner.backends.torch.wire import Wire
from planner.backends.transport import Arrays, Messages
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Call, Sizes, Style
from planner.program.jobs import Subject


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
        wire.connect(self.device)
        style = Style(library_reduces=can_reduce_keeping_nans) if library_reductions else Style()
        super().__init__(TorchTransport(wire, self.device, style), customs)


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
        self.device = wire.default_device() if device.type == "meta" else device  # for agreements
        self.style = torch_style(wire.libraries.get(self.device.type), wanted)
        self.option = " with reductions='library'" * (wanted != Style())
        self.preferred = {} if preferred is None else preferred

    def channel(self, subject: Subject) -> TorchChannel:
        return TorchChannel(self, subject)

    def check_open(self) -> None:
        if self._closed:
            raise PlanError("this TorchBackend is closed")

    def close(self) -> None:
        self._closed = True
        self.wire.groups.close()


class TorchChannel:
    """One job's messages. It does not hold its transport, under which the job stores it weakly."""

    def __init__(self, transport: TorchTransport, subject: Subject) -> None:
        self._wire, self._device, self._subject = transport.wire, transport.device, subject
        self._option, self._preferred = transport.option, transport.preferred
        self.style = transport.style

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        option += self._option
        return agree(self._wire, self._device, self._subject, complaint, option, wish)

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        self._wire.move(sends, receives)

    def call(self, call: Call, send: Tensor, receive: Tensor) -> None:
        if not send.is_meta:
            wire, device = self._wire, send.device
            group = self._preferred.get(call.ranks) or wire.among(call.ranks, device)
            call_collective(call, send, receive, group, wire.libraries[device.type])

    def abandon(self) -> None:
        """torch's own timeout ends what is left."""
