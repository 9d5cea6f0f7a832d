"""Before any data moves, the ranks of a job agree on it, or all raise one error.

One all-reduce finds the largest and the smallest of their tickets, which are equal if they agree.
Only if something is wrong does an all-gather follow, with what each rank has to say. Those reports
have one size, since NCCL cannot ask how long a message is.
"""

import struct
from datetime import timedelta
from typing import Any

from planner.backends.torch.arrays import Tensor
from planner.backends.torch.collectives import all_gather
from planner.backends.torch.groups import real_cause
from planner.backends.torch.wire import Wire
from planner.backends.verdict import Report, short_ticket, verdict
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Sizes
from planner.program.jobs import Subject


def agree(
    wire: Wire, device: Any, subject: Subject, complaint: str | None, option: str, votes: list[int]
) -> list[int]:
    """Agree among the subject's ranks, on `device`. Return the largest of each vote."""
    torch, ranks = load("torch"), tuple(subject.ranks)
    ticket = short_ticket(subject.digest, option)
    first, second = struct.unpack("<2q", ticket)
    # The largest of the complements is the complement of the smallest.
    own = [first, second, ~first, ~second, int(complaint is not None), *votes]
    largest = _largest(wire, ranks, torch.tensor(own, dtype=torch.int64, device=device)).tolist()
    (first, second, not_first, not_second, complained), results = largest[:5], largest[5:]
    if (first, second) == (~not_first, ~not_second) and not complained:
        return list(results)

    packed = Report(ticket.hex(), subject.text + option, complaint).packed()
    reports = {rank: Report.unpacked(it) for rank, it in swap(wire, ranks, device, packed).items()}
    raise PlanError(verdict(reports))


def swap(wire: Wire, ranks: Sizes, device: Any, data: bytes) -> dict[int, bytes]:
    """Return the bytes that each of these ranks brings. All bring equally many."""
    torch = load("torch")
    own = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    rows = _gathered(wire, ranks, own).view(len(ranks), -1).tolist()
    return {rank: bytes(row) for rank, row in zip(ranks, rows)}


def swap_any(wire: Wire, data: bytes, timeout: float | None = None) -> list[bytes]:
    """Return the bytes that each rank of the whole group brings, however many those are."""
    torch, device = load("torch"), wire.agreeing_device(wire.default_device())

    def from_all(own: Tensor) -> list[Tensor]:
        rows = [own.new_empty(own.shape, device=device) for _ in range(wire.size)]
        work = wire.live_group().allgather([rows], [own.to(device)])
        work.wait() if timeout is None else work.wait(timedelta(seconds=timeout))
        return [row.cpu() for row in rows]

    lengths = [int(it) for it in from_all(torch.tensor([len(data)], device="cpu"))]
    padded = bytearray(data.ljust(max(lengths) or 1))
    rows = from_all(torch.frombuffer(padded, dtype=torch.uint8))
    return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths)]


def _largest(wire: Wire, ranks: Sizes, own: Tensor) -> Tensor:
    if len(ranks) == 1 or wire.collective_library(own.device) is None:
        return _gathered(wire, ranks, own).view(len(ranks), -1).amax(0)
    dist = load("torch.distributed")
    group = wire.among(ranks, own.device)
    with real_cause():
        dist.all_reduce(own, dist.ReduceOp.MAX, group=group)
    return own


def _gathered(wire: Wire, ranks: Sizes, own: Tensor) -> Tensor:
    """Return every rank's tensor, end to end. Where we can make no group, each sends to each."""
    rows = own.repeat(len(ranks), 1)
    if len(ranks) == 1 or wire.collective_library(own.device) is None:
        inbox = [(rank, row) for rank, row in zip(ranks, rows) if rank != wire.rank]
        wire.move([(rank, own) for rank, _ in inbox], inbox)
    else:
        group = wire.among(ranks, own.device)
        with real_cause():
            all_gather(rows.view(-1), own, group)
    return rows.view(-1)
