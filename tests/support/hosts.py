"""Run a job in one process as MPIBackend would on hosts whose ranks share some of their arrays.

Ranks take turns in a random order, and one that has finished wrecks its memory at once. So a
program that lacks a signal gives a wrong result.
"""

from collections import deque

import numpy as np

from planner.backends.emulator.network import Network
from planner.backends.interpreter import SCRATCH
from planner.backends.numpy_arrays import ARRAYS
from planner.backends.part import Part
from planner.program.host import Host, SharedBuffers, remote_name
from planner.program.writer import PASSING_BUFFERS


class Shuffled(deque):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def popleft(self):
        self.rotate(self.rng.randrange(len(self)))
        return super().popleft()


class Counting(Network):
    """`between` has the bytes of the messages from each rank to each other."""

    def __init__(self, steps, rng):
        super().__init__(max(steps, 1), {})
        self._ready, self.between = Shuffled(rng), {}

    def _carry(self, step, sender, receiver, data, place):
        super()._carry(step, sender, receiver, data, place)
        if data.size and sender != receiver:
            self.between[sender, receiver] = self.between.get((sender, receiver), 0) + data.nbytes


def junk(nbytes):
    return np.full(nbytes, 0x55, np.uint8)


def run_on_hosts(job, given, style, host_of, is_shared, rng, order="C", out=None):
    """Return each rank's result, the bytes sent between ranks, and the most scratch of any rank.

    `is_shared(rank, buffer name)` says which arrays lie in shared memory. The inputs are wrecked.
    """
    parts = {rank: Part(job, rank, ARRAYS) for rank in job.subject.ranks}
    bounds = {r: part.bind(given.get(r), out and out.get(r), order) for r, part in parts.items()}
    wishes = [part.suits_column_major(bounds[rank].strides) for rank, part in parts.items()]
    column_major = job.order_bytes > 0 and all(wishes)
    shared_by, scratch = {}, dict.fromkeys(parts, 0)
    for rank, part in parts.items():
        memory, strides = bounds[rank].memory, bounds[rank].strides
        if shared := [name for name in part.names if is_shared(rank, name)]:
            for name, nbytes in part.program(strides, style, column_major).buffer_bytes.items():
                if name not in PASSING_BUFFERS:
                    memory[name] = junk(nbytes)
                    scratch[rank] += nbytes
                    shared.append(name)
        listed = tuple(item for item in zip(part.names, strides) if item[1] is not None)
        shared_by[rank] = SharedBuffers(frozenset(shared), listed)

    results = {}

    def run(rank):
        part, bound = parts[rank], bounds[rank]
        near = {other: it for other, it in shared_by.items() if host_of(other) == host_of(rank)}
        program = part.program(bound.strides, style, column_major, Host(tuple(near.items())))
        memory = bound.memory | {SCRATCH: junk(program.scratch_bytes or 0)}
        scratch[rank] += len(memory[SCRATCH])
        for peer, offer in near.items():
            memory |= {remote_name(peer, it): bounds[peer].memory[it] for it in offer.buffers}
        yield from program.run(memory)
        if bound.targets:
            results[rank] = job.result(part.ports[1], [it.copy("K") for it in bound.targets])
        for own in bound.memory.values():
            own[...] = 0x55

    network = Counting(job.steps, rng)
    network.run({rank: run(rank) for rank in parts})
    return results, network.between, max(scratch.values())
