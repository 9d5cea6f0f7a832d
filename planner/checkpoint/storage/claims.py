"""Write a checkpoint to a store, which has no rename and no lock.

The files go straight to their own names, and the one that makes the folder loadable goes last.
Meanwhile a small object, the claim, says that the folder is taken and which names are this run's:

    out/.reshard-unfinished-5f0c2a9be417     {"last": "manifest.json", "files": [...]}

So two runs do not mix their files, and what a killed run left can be told from a checkpoint.
A checkpoint is never replaced, as it would be gone before the new one was whole.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from planner.checkpoint.storage.files import exists, is_file, listing, read_range
from planner.checkpoint.storage.staging import MARK, checkpoint_files, not_empty
from planner.checkpoint.storage.store import view
from planner.checkpoint.storage.uploads import remove, upload
from planner.checkpoint.storage.urls import StoreFailure
from planner.errors import PlanError

_MOST_BYTES = 2**24


class _Claimed(NamedTuple):
    last: str
    files: list[str]


class Claim:
    """A store's folder while it is written, with the methods of `Staging`.

    `large` names the files of tensors, and `last` the file that makes the folder loadable.
    """

    def __init__(self, out: str, large: Iterable[str], last: str, *, force: bool) -> None:
        self.path, self._large, self._last = out, {*large, last}, last
        self.mark = posixpath.join(out, MARK + secrets.token_hex(6))
        self._own: list[str] = []  # the names that go again if this run fails
        self._is_open = False
        view().refresh()
        if is_file(out):
            raise PlanError(f"{out} is a file, and the output is a folder")
        self._names = listing(out)
        self._others = {it: self._read(it) for it in self._names if it.startswith(MARK)}
        if any(self._has(it.last) for it in self._others.values()):
            raise self._taken()  # that run was killed after it had finished
        if self._others and not force:
            raise PlanError(
                f"another run is writing {out}, or was killed while it did; if none is running, "
                "use --force (force=True) to remove what it left"
            )
        self._left = [name for it in self._others.values() for name in it.files]
        gone = {name.partition("/")[0] for name in (*self._others, *self._left)}
        self._staying = [name for name in self._names if name not in gone]
        large = self._large.difference(self._left)
        if checkpoint_files(out, self._staying) or any(map(self._has, large)):
            raise self._taken()
        if self._staying and not force:
            raise not_empty(out)

    def _has(self, name: str) -> bool:
        return name.partition("/")[0] in self._names and exists(posixpath.join(self.path, name))

    def _taken(self) -> PlanError:
        return PlanError(
            f"{self.path} has a checkpoint, and a store cannot replace one in a single step, even "
            "with --force; write to another folder, or remove this one first"
        )

    def _read(self, name: str) -> _Claimed:
        """Return another run's claim. One that is damaged claims nothing."""
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            found = _Claimed(**json.loads(read_range(f"{self.path}/{name}", 0, _MOST_BYTES)))
            names = [found.last, *found.files]
            if all(isinstance(it, str) and not {"", ".."} & set(it.split("/")) for it in names):
                return found
        return _Claimed(self._last, [])

    def kept_beside(self, new: Iterable[str]) -> list[str]:
        """Return the names in the folder that will stay beside the checkpoint and `new`."""
        written = {name.partition("/")[0] for name in new}
        return [name for name in self._staying if name not in written]

    def begin(self, new: Iterable[str]) -> None:
        """Remove what killed runs left, and claim the folder for some names."""
        remove(posixpath.join(self.path, name) for name in self._left)
        remove(posixpath.join(self.path, name) for name in self._others)
        self._is_open = True
        self.add(new)
        # Of two runs that start together, at least one sees the other's claim here.
        view().refresh()
        if set(listing(self.path)) - {*self._names, posixpath.basename(self.mark)}:
            self._own = []
            raise PlanError(f"another run began to write {self.path} at the same time; try again")

    def add(self, new: Iterable[str]) -> None:
        """Claim more names, before they are written."""
        known, left = set(self._own), set(self._left)
        if more := [it for it in new if it not in known and (it in left or not self._has(it))]:
            guard = self.mark if self._own else None
            self._own += dict.fromkeys(more)
            text = json.dumps(_Claimed(self._last, self._own)._asdict())
            upload(self.path, {posixpath.basename(self.mark): [text.encode()]}, guard)

    def commit(self) -> None:
        """Note that the last file is there, and so that the checkpoint stays."""
        self._own = []

    def close(self) -> None:
        """Remove the claim, and unless they were committed, the files."""
        if not self._is_open:
            return
        self._is_open = False
        # If the store fails here too, the claim stays, and tells the next run what to remove.
        with contextlib.suppress(StoreFailure, PlanError, OSError):
            view().refresh()
            if self._own and exists(self.mark):  # or else the names are now another run's
                remove([posixpath.join(self.path, self._last)])
                remove(posixpath.join(self.path, name) for name in self._own)
            remove([self.mark])
