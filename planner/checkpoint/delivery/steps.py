"""Write a writer's files and commit them. Every rank takes these steps, and waits after each:

1. Rank 0 checks the output, and makes a hidden folder beside it or, in a store, claims it.
2. Each rank writes its own large files.
3. The ranks finish the input's checksums, and each gives its files their ids.
4. Rank 0 writes the small files.
5. The file that makes the folder loadable appears, and rank 0 commits.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from planner.checkpoint.budget import DEFAULT_MAX_MEMORY, Budget
from planner.checkpoint.chunks.foresight import foresee
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.delivery.dealing import Nowhere, deal, rehearse
from planner.checkpoint.delivery.debts import postpone_checks, settle
from planner.checkpoint.delivery.ranks import Ranks
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.output.interface import Receipts, Sink, Writer
from planner.checkpoint.storage.claims import Claim
from planner.checkpoint.storage.descriptors import FolderSink
from planner.checkpoint.storage.files import create, exists, in_parts, is_url, look_again
from planner.checkpoint.storage.staging import Staging, link_or_copy
from planner.checkpoint.storage.uploads import Uploads, parked_name, upload
from planner.errors import PlanError


@dataclass
class Delivery:
    """A writer's files on their way to the folder `out`.

    `source` is what the writer reads, if it reads a checkpoint. `check_kept` is given the names in
    `out` that would stay, and may refuse them. `small` has other files to write, and `other_names`
    more names for the writer's last file.
    """

    writer: Writer
    out: str
    ranks: Ranks
    force: bool
    check_kept: Callable[[list[str]], None]
    source: Source | None = None
    small: Mapping[str, Iterable[bytes]] = field(default_factory=dict)
    other_names: Sequence[str] = ()

    def run(self, own: Sequence[str] | None = None) -> None:
        """Write and commit. `own` are this rank's files, which by default are dealt by bytes."""
        if own is None:
            own = deal(self.writer.files, self.ranks.size)[self.ranks.rank]
        # If a rank fails, all have stopped writing before rank 0 removes what was written.
        with ExitStack() as cleanup, self.ranks.together(), file_errors(f"write {self.out}"):
            staging = self._start(cleanup) if self.ranks.rank == 0 else None
            folder, mark = self.ranks.exchange(
                (staging.path, staging.mark) if staging else ("", "")
            )[0]
            if own and not staging:
                look_again()
                if not exists(mark):
                    raise PlanError(f"{self.out} must be on a file system that all the ranks share")
            with closing(self._sink(folder, mark, own)) as sink:
                receipts = self._write(sink, own)
                self.ranks.exchange(None)
                last = self._write_small(staging, receipts) if staging else None
                self.ranks.exchange(None)
                if self.writer.last in own:
                    sink.finish([self.writer.last])
            self.ranks.exchange(None)
            if staging:
                self._commit(staging, last)

    def _start(self, cleanup: ExitStack) -> Staging | Claim:
        files, last = self.writer.files, self.writer.last
        names = [*files, last, *self.writer.small, *self.small, *self.other_names]
        staging: Staging | Claim
        if is_url(self.out):
            staging = Claim(self.out, [*files, *self.other_names], last, force=self.force)
        else:
            staging = Staging(self.out, files, last, force=self.force)
        cleanup.callback(staging.close)
        self.check_kept(staging.kept_beside(names))
        if isinstance(staging, Claim):
            may_be_parked = files if self.writer.has_amendments else {}
            staging.begin([*names, *(parked_name(staging.mark, it) for it in may_be_parked)])
        return staging

    def _sink(self, folder: str, mark: str, own: Sequence[str]) -> FolderSink | Uploads:
        if not is_url(folder):
            return FolderSink(folder)
        budget = self.source.budget if self.source else Budget(DEFAULT_MAX_MEMORY)
        sizes = {name: self.writer.files[name] for name in own}
        last, amending = self.writer.last, self.writer.has_amendments
        return Uploads(folder, sizes, budget.spare() // 2, mark, last, amending)

    def _write(self, sink: FolderSink | Uploads, own: Sequence[str]) -> Receipts:
        """Write this rank's files, check the input, and return the receipts of all ranks' files."""
        batches, needs_two_passes = [list(own)], False
        if isinstance(sink, Uploads) and not sink.holds_starts:
            # A file's id depends on all the data, and is near its start. If the start cannot wait,
            # a first pass works the ids out.
            batches = sink.batches()
            needs_two_passes = self.writer.has_amendments and not sink.parks_starts
        is_in_parts = self.ranks.size > 1 or len(batches) > 1
        if self.source and is_in_parts:
            postpone_checks(self.source)
        if needs_two_passes:
            first = self._pass([list(own)], Nowhere())
        else:
            first = self._pass(batches, sink)
        receipts: Receipts = {}
        for each in self.ranks.exchange(first):
            receipts |= each
        if self.source and is_in_parts:
            settle(self.source, self.ranks)
        amendments = self.writer.amendments(receipts)
        for name in own:
            if name in amendments:
                sink.amend(name, *amendments[name])
        if self.source:
            self.source.inputs.finish()
        if needs_two_passes:
            if self.source:  # the first pass made the checks, and its receipts vouch for this one
                postpone_checks(self.source)
            if self._pass(batches, sink) != first:
                raise CheckpointError(f"the tensors changed while {self.out} was being written")
        sink.finish(name for name in own if name != self.writer.last)
        return receipts

    def _pass(self, batches: list[list[str]], sink: Sink) -> Receipts:
        receipts: Receipts = {}
        for names in filter(None, batches):
            if self.source and self.source.inputs.is_remote:
                foresee(self.source, rehearse(self.source, self.writer, names))
            receipts |= self.writer.write(names, sink)
        return receipts

    def _write_small(self, staging: Staging | Claim, receipts: Receipts) -> Iterable[bytes] | None:
        """Write the small files. If the last is one of them, return its bytes instead."""
        small = {**self.small, **self.writer.describe(receipts)}
        last = small.pop(self.writer.last, None)
        _create_all(staging, small)
        return last

    def _commit(self, staging: Staging | Claim, last: Iterable[bytes] | None) -> None:
        if last is not None:
            _create_all(staging, {self.writer.last: last})
        path = posixpath.join(staging.path, self.writer.last)
        for name in self.other_names:
            if isinstance(staging, Claim):
                look_again()
                _create_all(staging, {name: in_parts(path)})
            else:
                link_or_copy(path, posixpath.join(staging.path, name))
        staging.commit()


def _create_all(staging: Staging | Claim, files: Mapping[str, Iterable[bytes]]) -> None:
    if isinstance(staging, Claim):
        staging.add(files)
        upload(staging.path, files, staging.mark)
        return
    for name, parts in files.items():
        create(posixpath.join(staging.path, name), parts)
