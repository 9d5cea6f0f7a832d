"""PaddleBackend, and the Transport that it runs on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from planner.backends.paddle.arrays import PaddleArrays
from planner.backends.paddle.channel import PaddleChannel
from planner.backends.paddle.prepared import PaddlePrepared
from planner.backends.paddle.wire import Wire
from planner.backends.running import Backend
from planner.backends.transport import Arrays
from planner.cost.custom import CustomCollective, declared
from planner.errors import PlanError
from planner.program.jobs import Subject


class PaddleBackend(Backend):
    """Runs plans on Paddle's tensors, among the ranks of a group, by default the world.

    Mesh rank ids are ranks of the group, and results have the emulator's bits. Messages go by
    gloo, so a tensor on an accelerator passes through the host. That has never run on a GPU.
    """

    def __init__(self, group: Any = None, *, collectives: Iterable[CustomCollective] = ()) -> None:
        super().__init__(PaddleTransport(Wire(group)), declared(collectives), PaddlePrepared)


class PaddleTransport:
    """Tensors over Paddle's process groups."""

    on_host = False  # on gloo, an agreement takes as long as a step

    def __init__(self, wire: Wire) -> None:
        self._wire, self._closed = wire, False
        self.rank, self.size = wire.rank, wire.size
        self.arrays: Arrays = PaddleArrays()

    def channel(self, subject: Subject) -> PaddleChannel:
        return PaddleChannel(self._wire, subject)

    def check_open(self) -> None:
        if self._closed:
            raise PlanError("this PaddleBackend is closed")

    def close(self) -> None:
        self._closed = True
