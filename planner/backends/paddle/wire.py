"""Messages over Paddle's gloo process groups.

There a send or a receive blocks, and is matched by the number of calls that its rank has made on
the group. So a group of more than two ranks works only if all make equally many calls. Each pair of
ranks therefore gets a group of its own, when it first has a message. No call of the user's is on
those, and making one involves no third rank.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from placements.errors import brief
from planner.backends.numpy_arrays import Array
from planner.backends.transport import Messages, in_parts
from planner.errors import PlanError
from planner.extras import load

MAX_MESSAGE_BYTES = 2**30
FIRST_GROUP_ID = 2**30  # Paddle counts its own groups up from 0, and an id is a C int
MOST_RANKS = 2**15

# Paddle cannot free a group, so all backends use the same ones. They go by the other global rank.
_pairs: dict[int, Any] = {}
_broken: set[int] = set()  # those that a run left with calls unmatched


class Wire:
    """The ranks of one of Paddle's groups, by default the world. Making one sends nothing."""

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
        self._host = self._core.CPUPlace()

    def move(self, sends: Messages, receives: Messages) -> None:
        """Send and receive flat arrays of bytes.

        All ranks take their pairs in one order, and the lower rank of a pair sends first, so none
        waits in a circle. In that order by `a ^ b`, each rank of 4 is busy at each of 3 turns.
        """
        calls: dict[int, tuple[list[Array], list[Array]]] = defaultdict(lambda: ([], []))
        for side, messages in enumerate((sends, receives)):
            for peer, data in in_parts(messages, MAX_MESSAGE_BYTES):
                calls[self._ranks[peer]][side].append(data)
        for peer in sorted(calls, key=self._own.__xor__):
            if peer in _broken:
                raise PlanError(
                    f"an earlier plan with rank {peer} was stopped half way, and Paddle cannot "
                    "recall its messages; start the job again"
                )
            try:
                self._trade(peer, *calls[peer])
            except (RuntimeError, OSError, ValueError) as error:
                raise PlanError(
                    f"rank {self._own} lost rank {peer} ({str(error).strip()[:200]}); all the ranks "
                    "of a plan must run it, and run their plans in the same order"
                ) from None

    def _trade(self, peer: int, outgoing: list[Array], incoming: list[Array]) -> None:
        low, high = sorted((self._own, peer))
        if (group := _pairs.get(peer)) is None:
            store, number = self._core.create_or_get_global_tcp_store(), low * self._world + high
            group = _pairs[peer] = self._core.ProcessGroupGloo.create(
                store, int(self._own == high), 2, FIRST_GROUP_ID + number
            )
        turns = [(group.send, outgoing), (group.recv, incoming)]
        for call, arrays in turns if self._own == low else reversed(turns):
            for data in arrays:
                tensor = self._core.eager.Tensor(value=data, place=self._host, zero_copy=True)
                call(tensor, int(peer == high), True)

    def abandon(self, ranks: Sequence[int]) -> None:
        """Refuse all further messages with these ranks, which could take those of a failed run."""
        _broken.update(self._ranks[rank] for rank in ranks)
