"""Before any data moves, the ranks of a plan agree on it, or all raise one error.

Each sends its ticket and any complaint to the plan's lowest rank, which answers with the verdict.
Messages have one size, since NCCL cannot ask how long one is.
"""

from collections.abc import Sequence
from typing import Any

from placements.errors import brief
from planner.backends.torch.arrays import Tensor
from planner.backends.torch.wire import Wire
from planner.errors import PlanError
from planner.extras import load

_NOTE_BYTES = 512


def agree(
    wire: Wire, device: Any, ranks: Sequence[int], ticket: bytes, complaint: str | None
) -> None:
    """Return if all of `ranks` have this ticket and no complaint. Else all raise."""
    if device.type == "meta":
        device = wire.default_device()
    chair, others, size = ranks[0], ranks[1:], len(ticket)
    own = ticket + (complaint or "").encode()
    if wire.rank == chair:
        inbox = [(rank, _note(b"", device)) for rank in others]
        wire.move([], inbox)
        notes = {chair: own} | {rank: _read(note) for rank, note in inbox}
        if strangers := [rank for rank, note in notes.items() if note[:size] != ticket]:
            verdict = (
                f"the ranks brought different plans, and must all bring the same: that of rank "
                f"{chair} differs from that of {brief(strangers)}, or its check= does"
            ).encode()
        else:
            verdict = next((note[size:] for note in notes.values() if any(note[size:])), b"")
        answer = _note(verdict, device)
        wire.move([(rank, answer) for rank in others], [])
    else:
        answer = _note(b"", device)
        wire.move([(chair, _note(own, device))], [])
        wire.move([], [(chair, answer)])
    if text := _read(answer).rstrip(b"\0"):
        raise PlanError(text.decode(errors="replace"))


def _note(data: bytes, device: Any) -> Tensor:
    torch = load("torch")
    padded = bytearray(data[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0"))
    return torch.frombuffer(padded, dtype=torch.uint8).to(device)


def _read(note: Tensor) -> bytes:
    return bytes(note.tolist())
