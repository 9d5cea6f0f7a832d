"""What the writers of DeepSpeed's and verl's files share: each file is one rank's torch.save.

A new rank's file is an old rank's, with the tensors that were cut replaced by its own share. Rank
r starts from the file of old rank `r % old_ranks`, and so gets its random state and its buffers.
"""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from planner.checkpoint.chunks.source import PieceReader, Source
from planner.checkpoint.inputs.selection import names_text
from planner.checkpoint.output.interface import Receipts, Sink, Writer
from planner.checkpoint.output.streaming import Progress, Stream
from planner.checkpoint.output.torch_files.zips import Original, TorchZip
from planner.checkpoint.output.trainers import Job
from planner.checkpoint.storage.files import absolute
from planner.errors import PlanError
from planner.model.pieces import Piece, StoredArray, pieces_within, whole_piece

_MOST_OPEN = 32  # files that are written by turns, each with its pickle in memory


class RankSavesWriter(Writer):
    """Writes the files that a subclass declares with `add_files`."""

    def __init__(self, source: Source, progress: Progress | None) -> None:
        if why := source.contents.unknown_optimizer:
            raise PlanError(f"the optimizer's state cannot be cut for other ranks: {why}")
        self.files, self.source = {}, source
        self._stream = Stream(source, 1, progress)
        self._stream.total = 0
        self._kinds: list[tuple[list[str], Callable[[int], TorchZip]]] = []

    def add_files(
        self, names: list[str], originals: list[str], edit: Callable[[Original, int], None]
    ) -> None:
        """Declare a file for each rank. `edit` makes an original's value that of a new rank."""

        def saved(rank: int) -> TorchZip:
            edit(original := Original(originals[rank % len(originals)], self.source.contents), rank)
            folder = posixpath.splitext(posixpath.basename(names[rank]))[0]
            return TorchZip(original.value, folder, original)

        for path in originals:
            self.source.contents.add_file(path)
        self._kinds.append((names, saved))
        # Making the first file shows what would be refused, and the others are about as large.
        size = saved(0).size
        self.files |= dict.fromkeys(names, size)
        self._stream.total += size * len(names)

    def write(self, names: Collection[str], sink: Sink) -> Receipts:
        wanted = set(names)
        for files, saved in self._kinds:
            ranks = [rank for rank, name in enumerate(files) if name in wanted]
            for at in range(0, len(ranks), _MOST_OPEN):
                self._by_turns({files[r]: saved(r) for r in ranks[at : at + _MOST_OPEN]}, sink)
        return {}

    def _by_turns(self, zips: dict[str, TorchZip], sink: Sink) -> None:
        """Write one array of each file in turn. Those are the parts of one tensor, in its order."""
        read = PieceReader(self.source, None)

        def values(array: StoredArray) -> Iterator[Any]:
            return self._stream.values(array, read)

        for name, saved in zips.items():
            sink.create(name, saved.size)
        unfinished = {name: saved.parts(values) for name, saved in zips.items()}
        while unfinished:
            for name, parts in list(unfinished.items()):
                for part in parts:
                    if part is None:  # the end of an array, and of this file's turn
                        break
                    sink.append(name, part)
                else:
                    sink.end(name)
                    del unfinished[name]
            read.finish()
            read = PieceReader(self.source, None)


def note_left_behind(job: Job, paths: Iterable[str]) -> None:
    """Name those of the input's files that the output does not get, as a script may need them."""
    copied = [it for it in job.small.values() if isinstance(it, str)]
    taken = set(map(absolute, [*copied, *job.source.inputs.paths]))
    if left := [it for it in paths if absolute(it) not in taken]:
        job.notes.append(f"not copied, so copy any that your script loads: {names_text(left)}")


def flat_part(
    source: Source, starts: Sequence[tuple[str, int]], low: int, length: int
) -> StoredArray:
    """Return `length` elements of a flat buffer, from `low` on. Those in no tensor are zero.

    `starts` has each of the buffer's tensors, with the place of its first element.
    """
    pieces: list[Piece] = []
    for name, at in starts:
        shape = source.tensors[name].layout.shape
        if max(at, low) < min(at + math.prod(shape), low + length):
            whole = whole_piece(name, shape)._replace(start=(at,), dims=None)
            pieces += pieces_within(whole, ((low, low + length),))
    return StoredArray(
        starts[0][0], (length,), source.tensors[starts[0][0]].layout.dtype, tuple(pieces)
    )
