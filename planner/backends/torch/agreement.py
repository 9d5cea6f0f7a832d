"""Before any data moves, the ranks of a job agree on it, or all raise one error.

One all-reduce finds the largest and the smallest of their tickets, which are equal if they agree.
Only if something is wrong does an all-gather follow, with what each rank has to say. Those reports
have one size, since NCCL cannot ask how long a message is.
"""

import hashlib
import struct
from typing import Any

from planner.backends.torch.arrays import Tensor
from planner.backends.torch.collectives import all_gather
from planner.backends.torch.groups import LIBRARIES
from planner.backends.torch.wire import Wire
from planner.backends.verdict import Report, verdict
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Sizes
from planner.program.jobs import Subject

_TEXT_BYTES = 768
_REPORT = struct.Struct(f"32s{_TEXT_BYTES}s{_TEXT_BYTES}s")


def agree(
    wire: Wire, device: Any, subject: Subject, complaint: str | None, option: str, wish: bool
) -> bool:
    """Do `Channel.agree` among the subject's ranks, with tensors on `device`."""
    torch, ranks = load("torch"), tuple(subject.ranks)
    ticket = hashlib.blake2b(subject.digest + option.encode(), digest_size=16).digest()
    first, second = struct.unpack("<2q", ticket)
    own = [first, second, ~first, ~second, int(complaint is not None), int(not wish)]
    votes = torch.tensor(own, dtype=torch.int64, device=device)
    *largest, complained, declined = _largest(wire, ranks, votes).tolist()
    if largest[:2] == [~number for number in largest[2:]] and not complained:
        return not declined

    texts = ticket.hex(), subject.text + option, complaint or ""
    packed = bytearray(_REPORT.pack(*[text.encode(errors="replace") for text in texts]))
    report = torch.frombuffer(packed, dtype=torch.uint8).to(device)
    reports = [
        Report(*[field.rstrip(b"\0").decode(errors="replace") for field in fields])
        for fields in _REPORT.iter_unpack(bytes(_gathered(wire, ranks, report).tolist()))
    ]
    raise PlanError(verdict(dict(zip(ranks, reports))))


def _largest(wire: Wire, ranks: Sizes, own: Tensor) -> Tensor:
    if len(ranks) == 1 or wire.libraries[own.device.type] not in LIBRARIES:
        return _gathered(wire, ranks, own).view(len(ranks), -1).amax(0)
    dist = load("torch.distributed")
    dist.all_reduce(own, dist.ReduceOp.MAX, group=wire.among(ranks, own.device))
    return own


def _gathered(wire: Wire, ranks: Sizes, own: Tensor) -> Tensor:
    """Return every rank's tensor, end to end. Where we can make no group, each sends to each."""
    rows = own.repeat(len(ranks), 1)
    if len(ranks) == 1 or wire.libraries[own.device.type] not in LIBRARIES:
        inbox = [(rank, row) for rank, row in zip(ranks, rows) if rank != wire.rank]
        wire.move([(rank, own) for rank, _ in inbox], inbox)
    else:
        all_gather(rows.view(-1), own, wire.among(ranks, own.device))
    return rows.view(-1)
