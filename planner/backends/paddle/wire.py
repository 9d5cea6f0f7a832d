"""Messages over Paddle's gloo process groups.

There a send or a receive blocks, and is matched by the number of calls that its rank has made on
the group. So a group of more than two ranks works only if all make equally many calls. Each pair of
ranks therefore gets a group of its own, when it first has a message. No call of the user's is on
those, and making one involves no third rank.

Such a message has no tag, and nothing checks its length: a short one passes in silence, and a long
one aborts the process. So each starts with an *envelope*, which any receive has room for, and
whose label says which plan it belongs to:

    a small message    [label, data]
    a large one        [label], and then [data]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from placements.errors import brief
from planner.backends.custom import nonempty_bytes, wrong_size
from planner.backends.numpy_arrays import Array
from planner.backends.paddle.pairs import MOST_RANKS, PADDLE_ERRORS, pair_group
from planner.backends.transport import Messages, in_parts
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import BYTE

MOST_BYTES = 2**30  # in one message
LABEL_BYTES = 16
ENVELOPE_BYTES = 2**16  # up to this size, two copies are quicker than a second message

# Paddle cannot free a group, so all backends use the same ones. The key is the other global rank,
# and whether this is the pair's second group, which only `move_freely` uses.
_pairs: dict[tuple[int, bool], Any] = {}
_broken: set[int] = set()  # the global ranks with which a failed run left calls unmatched


class Wire:
    """The ranks of one of Paddle's groups, by default the world. Making one sends nothing.

    Here a `rank` is a rank of that group, and a `peer` is a global rank.
    """

    def __init__(self, group: Any = None) -> None:
        dist, self._core = load("paddle.distributed"), load("paddle.base.core")
        self._own, self._world = dist.get_rank(), dist.get_world_size()
        kind = load("paddle.distributed.communication.group").Group
        if group is not None and not (isinstance(group, kind) and self._own in group.ranks):
            raise PlanError(
                "group must be one from paddle.distributed.new_group that this rank belongs to, "
                f"not {brief(group)}"
            )
        if self._world > 1 and not dist.is_initialized():
            raise PlanError(
                "paddle.distributed is not set up; call paddle.distributed.init_parallel_env first"
            )
        if self._world > MOST_RANKS:
            raise PlanError(f"{self._world} ranks are past the limit on Paddle, {MOST_RANKS}")
        self._ranks: Sequence[int] = range(self._world) if group is None else list(group.ranks)
        self.rank, self.size = self._ranks.index(self._own), len(self._ranks)
        self._cpu = self._core.CPUPlace()
        self._envelope = np.empty(LABEL_BYTES + ENVELOPE_BYTES, BYTE)  # calls block, so one will do
        self._whole_envelope = self._tensor(self._envelope)

    def mover(self, label: bytes, sends: Messages, receives: Messages) -> Callable[[], None]:
        """Return what sends and receives these flat arrays of bytes, any number of times.

        All ranks take their pairs in one order, and the lower rank of a pair sends first, so none
        waits in a circle. The order is by `a ^ b`, which leaves no rank idle. Of four ranks, 0-1
        and 2-3 go first, then 0-2 and 1-3, and then 0-3 and 1-2.
        """
        calls, own = [], self._own
        for is_send, messages in ((True, sends), (False, receives)):
            for rank, data in in_parts(messages, MOST_BYTES):
                peer = self._ranks[rank]
                call = (self._sender if is_send else self._receiver)(peer, label, data)
                goes_first = is_send == (own < peer)
                calls.append((peer ^ own, not goes_first, call))
        calls.sort(key=lambda call: call[:2])

        def move() -> None:
            for _, _, call in calls:
                call()

        return move

    def _sender(self, peer: int, label: bytes, data: Array) -> Callable[[], None]:
        inside, after = self._divided(data)
        envelope = self._envelope[: LABEL_BYTES + len(inside)]
        view, tensor = envelope.data, self._tensor(envelope)

        def send() -> None:
            view[:LABEL_BYTES], view[LABEL_BYTES:] = label, inside
            self._call(peer, tensor, is_send=True)
            if after is not None:
                self._call(peer, after, is_send=True)

        return send

    def _receiver(self, peer: int, label: bytes, data: Array) -> Callable[[], None]:
        inside, after = self._divided(data)
        view = self._envelope[: LABEL_BYTES + len(inside)].data

        def receive() -> None:
            self._call(peer, self._whole_envelope, is_send=False)
            if view[:LABEL_BYTES] != label:
                raise PlanError(
                    f"rank {self._own} got a message of another plan from rank {peer}; all ranks "
                    "must make the same moves in the same order, on tensors of the same global "
                    "shape and dtype"
                )
            if after is None:
                inside[:] = view[LABEL_BYTES:]
            else:
                self._call(peer, after, is_send=False)

        return receive

    def _divided(self, data: Array) -> tuple[memoryview, Any]:
        """Return the bytes that go inside an envelope, and the tensor that follows it or None."""
        if len(data) <= ENVELOPE_BYTES:
            return data.data, None
        return data[:0].data, self._tensor(data)

    def connect(self, ranks: Sequence[int]) -> None:
        """Make ready for `move_freely` among these ranks, which all call this."""
        peers = [self._ranks[rank] for rank in ranks if rank != self.rank]
        for peer in sorted(peers, key=lambda other: other ^ self._own):
            for is_second in (False, True):
                self._group(peer, is_second)

    def move_freely(self, sends: Messages, receives: Messages) -> None:
        """Move a custom function's messages, which one rank may batch unlike another.

        Blocking calls could then deadlock in any order. So each message gets a thread, and each
        direction of a pair its own group. The ranks have just agreed on the plan, so a message
        needs no label. Its size goes ahead of it, and one of a wrong size is read and thrown away.
        """

        def carry(rank: int, data: Array, is_send: bool) -> None:
            peer, size = self._ranks[rank], np.array([len(data)], np.int64)
            goes_down = is_send != (self._own < peer)  # from the higher rank to the lower
            call = partial(self._call, peer, is_send=is_send, is_second=goes_down)
            call(self._tensor(size.view(BYTE)))
            fits = size[0] == len(data)
            place = data if fits else np.empty(size, BYTE)
            for _, part in in_parts([(rank, place)], MOST_BYTES):
                call(self._tensor(part))
            if not fits:
                raise wrong_size(self.rank, rank, str(size[0]), len(data))

        with ThreadPoolExecutor(max(1, len(sends) + len(receives))) as threads:
            started = [
                threads.submit(carry, rank, data, is_send)
                for is_send, messages in ((True, sends), (False, receives))
                for rank, data in nonempty_bytes(messages)
            ]
        for each in started:
            each.result()

    def _tensor(self, data: Array) -> Any:
        return self._core.eager.Tensor(value=data, place=self._cpu, zero_copy=True)

    def _group(self, peer: int, is_second: bool) -> Any:
        if peer in _broken:
            raise PlanError(
                f"an earlier plan with rank {peer} was stopped half way, and Paddle cannot recall "
                "its messages; start the job again"
            )
        if (peer, is_second) not in _pairs:
            try:
                _pairs[peer, is_second] = pair_group(self._own, peer, self._world, is_second)
            except PADDLE_ERRORS as error:
                raise self._lost(peer, error) from None
        return _pairs[peer, is_second]

    def _call(self, peer: int, tensor: Any, *, is_send: bool, is_second: bool = False) -> None:
        group = self._group(peer, is_second)
        try:
            (group.send if is_send else group.recv)(tensor, int(peer > self._own), True)
        except PADDLE_ERRORS as error:
            raise self._lost(peer, error) from None

    def _lost(self, peer: int, error: Exception) -> PlanError:
        return PlanError(
            f"rank {self._own} lost rank {peer} ({str(error).strip()[:200]}); all the ranks of a "
            "plan must run it, and run their plans in the same order"
        )

    def abandon(self, ranks: Sequence[int]) -> None:
        """Refuse all further messages with these ranks, which could take those of a failed run."""
        _broken.update(self._ranks[rank] for rank in ranks)
