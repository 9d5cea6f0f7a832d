"""What every output format offers, so that none knows where its files go or who writes them.

Making a writer checks all that can be checked, and reads no tensor. One process then does this:

    receipts = writer.write(list(writer.files), sink)     # the large files
    small = writer.describe(receipts)                     # a manifest, an index
    ...write `small`, and let `writer.last` appear after all the others

Several processes each make the same writer and `write` some of its files. One of them merges all
their receipts, and describes the whole. The bytes do not depend on how the files were dealt.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

# By a file's name, what only writing it tells, such as its checksums. These can be pickled.
Receipts = dict[str, Any]


class Sink(Protocol):
    """Takes new files, from front to back. Names are within the output, and may have slashes."""

    def create(self, name: str, size: int) -> None:
        """Start a file of about `size` bytes."""

    def append(self, name: str, data: Any) -> None:
        """Add a contiguous buffer, which is reused as soon as this returns."""

    def end(self, name: str) -> None:
        """Note that a file has all its bytes."""


class Writer:
    """An output. `files` has the large files, each with its size or a close estimate of it.

    `last` names the file that makes the folder loadable: one of `files`, or one of `describe`.
    `small` names any others that `describe` always gives, so they are known to be replaced.
    """

    files: dict[str, int]
    last: str
    small: tuple[str, ...] = ()
    has_amendments = False

    def write(self, names: Collection[str], sink: Sink) -> Receipts:
        """Write some of `files`, reading only what they need. This may be called many times.

        Files that share their input are open together, so that it is read once. A sink that has
        room for only a few open files should be given that many at a time.
        """
        raise NotImplementedError

    def describe(self, receipts: Receipts) -> dict[str, Iterable[bytes]]:
        """Return the small files, given the receipts of all the large ones."""
        return {}

    def amendments(self, receipts: Receipts) -> Mapping[str, tuple[int, bytes]]:
        """If it `has_amendments`, return for some files a few bytes and their offset in the header.

        They depend on all the data, so a store may have `write` run once just for the receipts.
        """
        return {}
