"""Check the checksums that a conversion in parts could not finish as it went.

One of ZeRO's storages has a single CRC, and holds some of every output file. If each of 64 ranks
read all of it for that CRC, they would be no faster than one. So a rank only notes what it has
read a part of. At the end the ranks pool these debts and deal them out, and each is read once.
"""

from __future__ import annotations

from typing import NamedTuple

from planner.checkpoint.chunks.source import Source
from planner.checkpoint.delivery.dealing import deal
from planner.checkpoint.delivery.ranks import Ranks
from planner.checkpoint.storage.checksums import RangeChecksum

_PAGE = 2**12


class _Stretch(NamedTuple):
    path: str
    expected: RangeChecksum


def postpone_checks(source: Source) -> None:
    """From now on, read no byte only for a checksum, nor a whole page that is not needed."""
    source.inputs.postpone()
    source.contents.owed = {}
    source.buffers.gap = min(source.buffers.gap, _PAGE)


def settle(source: Source, ranks: Ranks) -> None:
    """Read this rank's share of what all ranks owe. A failed check raises CheckpointError."""
    inputs, owed = source.inputs, source.contents.owed or {}
    source.contents.owed = None
    stretches = {_Stretch(inputs.paths[file], it): it.stop - it.start for file, it in inputs.owed()}
    all_shards: dict[str, int] = {}
    all_stretches: dict[_Stretch, int] = {}
    for shards, more in ranks.exchange((owed, stretches)):
        all_stretches |= more
        for name, bits in shards.items():
            all_shards[name] = all_shards.get(name, 0) | bits

    own = deal(all_stretches, ranks.size)[ranks.rank]
    inputs.check([(source.contents.add_file(path), expected) for path, expected in own])

    sizes = {
        (name, number): size
        for name, bits in all_shards.items()
        for number, size in enumerate(source.stored_reader(name).shard_bytes())
        if bits >> number & 1
    }
    wanted: dict[str, list[int]] = {}
    for name, number in deal(sizes, ranks.size)[ranks.rank]:
        wanted.setdefault(name, []).append(number)
    if inputs.is_remote:
        readers = (source.stored_reader(name).only(numbers) for name, numbers in wanted.items())
        inputs.foresee(found for reader in readers for found in reader.all_byte_ranges())
    for name, numbers in wanted.items():
        source.stored_reader(name).only(numbers).finish(untouched=True)
