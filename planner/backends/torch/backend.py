"""TorchBackend, and the Transport that it runs on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from placements.errors import brief
from planner.backends.running import Backend, checked_options
from planner.backends.torch.agreement import agree
from planner.backends.torch.arrays import Tensor, TorchArrays
from planner.backends.torch.wire import Wire
from planner.backends.transport import Arrays, Messages
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Call, Style
from planner.program.jobs import Subject


class TorchBackend(Backend):
    """Runs plans over a process group, by default the world. Making one is collective over it.

    Mesh rank ids are ranks of the group. A result is on the device of `local`. On a rank that has
    no source shard it is on `device`: by default the current accelerator, or the CPU under gloo.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: Any = None,
        collectives: Iterable[CustomCollective] = (),
        reductions: str = "ordered",
    ) -> None:
        customs, _ = checked_options(collectives, reductions)
        wire = Wire(group)
        try:
            self.device = wire.default_device() if device is None else load("torch").device(device)
        except (RuntimeError, TypeError):
            raise PlanError(f"{brief(device)} is not a device, such as 'cpu' or 'cuda:0'") from None
        wire.connect(self.device)
        super().__init__(TorchTransport(wire, self.device), customs)


class TorchTransport:
    """Tensors over a process group, which stays the caller's to destroy."""

    on_host = False

    def __init__(self, wire: Wire, device: Any) -> None:
        self.wire, self._device, self._closed = wire, device, False
        self.rank, self.size = wire.rank, wire.size
        self.arrays: Arrays = TorchArrays(device, wire.check)

    def channel(self, subject: Subject) -> TorchChannel:
        return TorchChannel(self.wire, self._device, subject)

    def check_open(self) -> None:
        if self._closed:
            raise PlanError("this TorchBackend is closed")

    def close(self) -> None:
        self._closed = True


class TorchChannel:
    """One job's messages."""

    def __init__(self, wire: Wire, device: Any, subject: Subject) -> None:
        self._wire, self._device, self._subject = wire, device, subject
        self.style = Style()

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        ticket = self._subject.digest + bytes([bool(option)])
        agree(self._wire, self._device, self._subject.ranks, ticket, complaint)
        return False

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        self._wire.move(sends, receives)

    def call(self, call: Call, send: Tensor, receive: Tensor) -> None:
        raise AssertionError("this style has no collectives")

    def abandon(self) -> None:
        """torch's own timeout ends what is left."""
