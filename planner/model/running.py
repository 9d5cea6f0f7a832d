"""Run a model plan on the emulator or on MPI. Both run the same program for each rank."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from placements.errors import brief
from planner.backends import Emulator, MPIBackend
from planner.backends.compiled import in_parts
from planner.backends.emulator import memory_bytes
from planner.backends.local import Array
from planner.errors import PlanError
from planner.model.program import Parcels, RankProgram, Shards
from planner.units import bytes_text

if TYPE_CHECKING:
    from planner.model.plan import ModelPlan

_TAG = 1


def run_model(plan: ModelPlan, backend: object, shards: Any, out: Any) -> dict[Any, Any]:
    """Return the target shards: by rank and name on the emulator, and by name on MPI."""
    if isinstance(backend, Emulator):
        return _emulate(plan, backend, _by_rank(plan, shards, "shards"), out)
    if isinstance(backend, MPIBackend):
        return _on_mpi(plan, backend, shards, out)
    raise PlanError(
        f"a model plan runs on an Emulator() or an MPIBackend(), not on {brief(backend)}; "
        "for another transport, see messages and write_lists"
    )


def _program(plan: ModelPlan, rank: int) -> RankProgram:
    if rank not in plan._programs:
        plan._programs[rank] = RankProgram(plan, rank)
    return plan._programs[rank]


def _stack(arrays: Shards, names: tuple[str, ...]) -> Array | None:
    if names[0] not in arrays:
        return None
    return arrays[names[0]] if len(names) == 1 else np.stack([arrays[name] for name in names])


def _unstack(result: Array, arrays: Shards, names: tuple[str, ...]) -> None:
    for name, array in zip(names, [result] if len(names) == 1 else result):
        arrays[name][...] = array


def _by_rank(plan: ModelPlan, arrays: object, what: str) -> Mapping[int, Any]:
    if not isinstance(arrays, Mapping):
        raise PlanError(
            f"on the emulator, {what} is {{rank: {{name: array}}}}, not {brief(arrays)}"
        )
    for rank in arrays:
        if rank not in plan.sent_bytes:
            raise PlanError(
                f"on the emulator, {what} is {{rank: {{name: array}}}}, and {brief(rank)} is not "
                f"one of the plan's ranks, {brief(plan.ranks)}"
            )
    return arrays


def _emulate(
    plan: ModelPlan, emulator: Emulator, shards: Mapping[int, Any], out: object
) -> dict[int, Shards]:
    needed, available = sum(plan.target_bytes.values()), memory_bytes()
    if available is not None and needed > available:
        raise PlanError(
            f"the targets of all ranks take {bytes_text(needed)}, more than this process can have, "
            f"{bytes_text(available)}; run the plan on MPI"
        )
    outs = {} if out is None else _by_rank(plan, out, "out")
    sources, targets, programs = {}, {}, []
    for rank in plan.ranks:
        program = _program(plan, rank)
        own = None if out is None else outs.get(rank, {})
        sources[rank], targets[rank] = program.bind(shards.get(rank), own)
        programs.append(program.rounds(sources[rank], targets[rank], program.scratch()))
    sent: list[Counter[int]] = []
    received: list[Counter[int]] = []
    for batches in zip(*programs, strict=True):
        for counts, counted in zip((sent, received), _deliver(dict(zip(plan.ranks, batches)))):
            counts.append(counted)
    for stack in plan._stacks:
        for names in stack.batches:
            given = {rank: _stack(sources[rank], names) for rank in plan.ranks}
            for rank, result in emulator.run(stack.plan, given).items():
                _unstack(result, targets[rank], names)
            sent += emulator.sent_bytes
            received += emulator.received_bytes
    emulator.sent_bytes, emulator.received_bytes = sent, received
    return {rank: arrays for rank, arrays in targets.items() if arrays}


def _deliver(batches: dict[int, tuple[Parcels, Parcels]]) -> tuple[Counter[int], Counter[int]]:
    """Move one round's parcels. All are read first, so none can pass on what came this round."""
    posted: defaultdict[tuple[int, int], deque[bytes]] = defaultdict(deque)
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    for rank, (sends, _) in batches.items():
        for peer, data in sends:
            posted[rank, peer].append(data.tobytes())
            sent[rank] += data.size
    for rank, (_, receives) in batches.items():
        for peer, data in receives:
            data.data[:] = posted[peer, rank].popleft()
            received[rank] += data.size
    if any(posted.values()):
        raise AssertionError("the ranks of a model plan disagree on a message")
    return sent, received


def _on_mpi(plan: ModelPlan, backend: MPIBackend, shards: object, out: object) -> Shards:
    from planner.backends.agreement import Agreement, Subject

    wire, rank = backend._wire, backend.rank
    if wire.unusable:
        raise PlanError(wire.unusable)
    if plan.ranks[-1] >= wire.size:
        raise PlanError(
            f"the plan uses rank {plan.ranks[-1]}, and there are only {wire.size} ranks"
        )
    if rank not in plan.sent_bytes:
        return {}
    subject = Subject(plan._digest, f"a model of {len(plan.tensors)} tensors")
    agreement = Agreement(wire, subject, plan.ranks)
    try:
        program = _program(plan, rank)
        sources, targets = program.bind(shards, out)
        rounds = program.rounds(sources, targets, program.scratch())
    except Exception as error:
        agreement.reach(str(error) if isinstance(error, PlanError) else f"rank {rank}: {error!r}")
        raise
    agreement.reach(None)
    try:
        for sends, receives in rounds:
            wire.move(_TAG, in_parts(sends), in_parts(receives))
    except BaseException:
        wire.abandon(())
        raise
    for stack in plan._stacks:
        for names in stack.batches:
            if len(names) == 1:
                backend.run(stack.plan, sources.get(names[0]), out=targets.get(names[0]))
            elif (result := backend.run(stack.plan, _stack(sources, names))) is not None:
                _unstack(result, targets, names)
                del result  # before the next stack is made
    return targets
