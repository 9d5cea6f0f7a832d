"""Call the function of a custom collective, on any backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from placements.errors import brief
from planner.backends.interpreter import Calling
from planner.backends.transport import Messages
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.program.instructions import BYTE, Call

MoveMessages = Callable[[Messages, Messages], None]  # given the sends, and then the receives


def functions_for(
    needed: Iterable[tuple[str, str]], collectives: Sequence[CustomCollective]
) -> dict[str, Any]:
    """Return the function of each (name, kind) that a job needs, or refuse the job."""
    known = {(custom.name, custom.kind): custom.function for custom in collectives}
    for name, kind in sorted(needed):
        if (name, kind) not in known:
            raise PlanError(
                f"the plan needs the custom {kind} {brief(name)}, and this backend has "
                f"{brief([own for own, other in known if other == kind])}; pass its "
                "CustomCollective in collectives= when you make the backend"
            )
    return {name: function for (name, _), function in known.items()}


def nonempty_bytes(messages: Messages) -> Messages:
    """Return a custom function's numpy arrays as bytes, without the empty ones."""
    return [(peer, data.view(BYTE)) for peer, data in messages if data.size]


def wrong_size(rank: int, peer: int, sent: str, expected: int) -> PlanError:
    """Return the error for a message of a custom function that is not as long as its place."""
    return PlanError(
        f"in a custom collective, rank {rank} expects {expected} bytes from rank {peer}, "
        f"which sends {sent}"
    )


class Group:
    """What a custom function is told: `ranks` in coordinate order, its own `index`, and `op`."""

    def __init__(self, call: Call, rank: int, move: MoveMessages) -> None:
        self.ranks, self.index, self.op = call.ranks, call.ranks.index(rank), call.op
        self._move = move

    def exchange(self, sends: Mapping[int, Any], receives: Mapping[int, Any]) -> None:
        """Send and receive contiguous arrays, keyed by other members' indices, and wait."""
        self._move(self._messages(sends), self._messages(receives))

    def _messages(self, arrays: Mapping[int, Any]) -> Messages:
        for index, array in arrays.items():
            if index not in range(len(self.ranks)) or index == self.index:
                raise PlanError(
                    f"{brief(index)} is not the index of another member: this is member "
                    f"{self.index} of {len(self.ranks)}"
                )
            is_numpy = isinstance(array, np.ndarray)
            if not (array.flags.c_contiguous if is_numpy else array.is_contiguous()):
                raise PlanError(f"the array for member {index} must be contiguous")
        return [(self.ranks[index], array.reshape(-1)) for index, array in arrays.items()]


def run_custom(calling: Calling, rank: int, function: Any, move: MoveMessages) -> None:
    """Call a custom function with a row for each member, where its kind has one."""
    call, send, out = calling
    send = send.reshape(len(call.ranks), -1) if call.sent else send
    out = out.reshape(len(call.ranks), -1) if call.received else out
    if _is_another_array(function(send, out, Group(call, rank, move)), out):
        raise PlanError(
            f"the function of the custom {call.kind} {brief(call.custom)} returned a new array; "
            "it must write its result into out, as in out[...] = result"
        )


def _is_another_array(returned: Any, out: Any) -> bool:
    """Tell whether a function returned an array or tensor that is no view of `out`."""
    if not isinstance(returned, type(out)) or 0 in out.shape:
        return False
    if isinstance(out, np.ndarray):
        return not np.may_share_memory(returned, out)
    return not 0 <= returned.data_ptr() - out.data_ptr() < out.nbytes
