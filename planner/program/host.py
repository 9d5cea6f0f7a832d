"""Ranks that share a host read one another's buffers, where these lie in shared memory.

A piece in such a buffer is not packed, sent or unpacked. The rank that wants it names the owner's
buffer in a Copy or a Reduce of its own. Rank 0's program for S(0) to S(1) then becomes:

    Copy         target[0:2, :] <- source[:, 0:2]
    Copy         target[2:4, :] <- rank 1's source[:, 0:2]
    Communicate  a signal to rank 1, and one from it

A signal is a message of no bytes. An owner sends one when a buffer is ready, and a reader sends
one back when it is done. A source needs neither: it is ready when the run starts, and it is only
after the last signals that the caller gets it back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.program.instructions import Buffer, Sizes
from planner.program.views import Holder


class SharedBuffers(NamedTuple):
    """The buffers that one rank has in shared memory, and the strides of its caller's arrays."""

    buffers: frozenset[str] = frozenset()
    strides: tuple[tuple[str, Sizes], ...] = ()  # those that are not listed are C-contiguous


def remote_name(peer: int, name: str) -> str:
    """Return the name under which a program knows a buffer of another rank."""
    return f"rank {peer}'s {name}"


def is_source(buffer: Buffer) -> bool:
    """Tell whether a buffer is an array that the caller brought, which no program writes."""
    return buffer.name.partition(" ")[0] == "source"


@dataclass(unsafe_hash=True)
class Host:
    """The ranks of a job on one host, with what each shares. They all have an equal Host."""

    shared_by: tuple[tuple[int, SharedBuffers], ...]
    _by_rank: dict[int, SharedBuffers] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._by_rank = dict(self.shared_by)

    def __contains__(self, rank: int) -> bool:
        return rank in self._by_rank

    def has_all(self, ranks: Iterable[int]) -> bool:
        """Tell whether all these ranks are on the host."""
        return all(rank in self._by_rank for rank in ranks)

    def peers(self, rank: int) -> list[int]:
        """Return the host's other ranks."""
        return [other for other in self._by_rank if other != rank]

    def strides(self, rank: int) -> Mapping[str, Sizes | None]:
        """Return the strides of a rank's arrays, by buffer name."""
        return defaultdict(lambda: None, self._by_rank[rank].strides)

    def shares(self, rank: int, buffer: Buffer) -> bool:
        """Tell whether the host's ranks can read this buffer of `rank`."""
        return rank in self._by_rank and buffer.name in self._by_rank[rank].buffers

    def remote(self, peer: int, holder: Holder) -> Holder | None:
        """Return a peer's holder as other ranks name it, or None if they cannot read it."""
        name, dtype = holder.buffer
        if not self.shares(peer, holder.buffer):
            return None
        return holder._replace(buffer=Buffer(remote_name(peer, name), dtype))

    def remote_arrays(
        self, peer: int, holders: Mapping[str, Sequence[Holder]], names: Iterable[str]
    ) -> dict[str, list[Holder]]:
        """Do `remote` for some tensors of a model. One that is not all readable is left out."""
        found = {}
        for name in names:
            remotes = [it for own in holders[name] if (it := self.remote(peer, own))]
            if len(remotes) == len(holders[name]):
                found[name] = remotes
        return found
