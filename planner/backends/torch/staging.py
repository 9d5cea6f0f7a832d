"""A transport for jobs whose tensors lie on several devices, such as an offloaded trainer's.

Both ends of a message must post it to the same library, so each run has one device that all its
messages leave from and arrive on. A message from or for other memory goes through a copy there.
"""

from __future__ import annotations

from planner.backends.torch.arrays import TorchArrays
from planner.backends.torch.backend import TorchChannel, TorchTransport
from planner.backends.torch.wire import Wire
from planner.backends.transport import Messages
from planner.extras import load
from planner.program.instructions import Style
from planner.program.jobs import Subject


class StagingTransport(TorchTransport):
    """For jobs that only send and receive, and that all the ranks agree on at each run."""

    def __init__(self, wire: Wire, arrays: TorchArrays | None = None) -> None:
        super().__init__(wire, wire.default_device(), Style())
        self.arrays = arrays or TorchArrays(self.device, check_device=None)

    def channel(self, subject: Subject) -> TorchChannel:
        return _StagingChannel(self, subject)


class _StagingChannel(TorchChannel):
    def __init__(self, transport: TorchTransport, subject: Subject) -> None:
        super().__init__(transport, subject)
        self._default = transport.device  # the accelerator, if this rank can send from one
        self._carrier = self._default  # where the messages of this run leave from and arrive

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        """Also choose the device: the accelerator, if all ranks have one and any uses it."""
        lacks, uses = self._default.type == "cpu", self._default.type in self.device_types
        granted, (any_lacks, any_uses) = self._vote(complaint, option, wish, [lacks, uses])
        on_cpu = "cpu" in self._wire.libraries and (any_lacks or not any_uses)
        self._carrier = load("torch").device("cpu") if on_cpu else self._default
        self._wire.connect(self._carrier)
        return granted

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        device = self._carrier
        inbox = [
            (peer, data if data.device == device else data.new_empty(len(data), device=device))
            for peer, data in receives
        ]
        self._wire.move([(peer, data.to(device)) for peer, data in sends], inbox)
        for (_, data), (_, arrived) in zip(receives, inbox):
            if arrived is not data:
                data.copy_(arrived)
