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

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.formats.values import VALUES
from planner.checkpoint.storage.files import (
    exists,
    is_file,
    is_folder,
    listing,
    look_again,
    read_range,
)
from planner.checkpoint.storage.staging import MARK, checkpoint_files, not_empty
from planner.checkpoint.storage.uploads import remove, upload
from planner.checkpoint.storage.urls import StoreFailure
from planner.errors import PlanError

_MOST_BYTES = 2**24


class _Claimed(NamedTuple):
    last: str
    files: list[str]


def _claims(folder: str, names: Iterable[str]) -> dict[str, _Claimed]:
    """Return the claims among a folder's names. One that is damaged claims nothing."""
    found = {name: _Claimed("", []) for name in names if name.startswith(MARK)}
    for name in found:
        text = read_range(posixpath.join(folder, name), 0, _MOST_BYTES)
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            last, files = _Claimed(**json.loads(text))
            if isinstance(files, list) and all(map(_is_plain_path, [last, *files])):
                found[name] = _Claimed(last, files)
    return found


def _is_plain_path(name: object) -> bool:
    """Tell whether a name has no empty, "." or ".." part, and so stays below its folder."""
    return isinstance(name, str) and not {"", ".", ".."} & set(name.split("/"))


def _is_finished(folder: str, claims: Iterable[_Claimed]) -> bool:
    """Tell whether a run got as far as its last file, though it left its claim behind."""
    return any(it.last and exists(posixpath.join(folder, it.last)) for it in claims)


def _top_names(names: Iterable[str]) -> set[str]:
    """Return the names as a listing of their folder shows them: "step/rank0.pt" is "step"."""
    return {name.partition("/")[0] for name in names}


def check_finished(folder: str, names: Iterable[str]) -> None:
    """Refuse to read a folder that a run has claimed and not finished."""
    if (claims := _claims(folder, names)) and not _is_finished(folder, claims.values()):
        raise CheckpointError(
            f"{folder} is unfinished: a run is still writing it, or was killed while it did"
        )


class Claim:
    """A store's folder while it is written, with the methods of `Staging`.

    `large` names the files of tensors, and `last` the file that makes the folder loadable.
    """

    def __init__(self, out: str, large: Iterable[str], last: str, *, force: bool) -> None:
        self.path, self._last = out, last
        self.mark = posixpath.join(out, MARK + secrets.token_hex(6))
        self._own: list[str] = []  # the names that go again if this run fails
        self._is_open = False
        if not _is_plain_path(out.partition("://")[2].lstrip("/")):
            raise PlanError(
                f"{out} has //, /./ or /../ in it, which a store takes as a part of the name and "
                "other tools do not; give the folder's plain path"
            )
        look_again()
        if is_file(out):
            raise PlanError(f"{out} is a file, and the output is a folder")
        self._names = listing(out) if is_folder(out) else []
        self._others = _claims(out, self._names)
        if _is_finished(out, self._others.values()):
            raise self._taken()
        if self._others and not force:
            raise PlanError(
                f"another run is writing {out}, or was killed while it did; if none is running, "
                "use --force (force=True) to remove what it left"
            )
        self._left = [name for it in self._others.values() for name in it.files]
        gone = _top_names([*self._others, *self._left])
        self._staying = [name for name in self._names if name not in gone]
        if checkpoint_files(out, self._staying) or _top_names([*large, last]) & set(self._staying):
            raise self._taken()
        if self._staying and not force:
            raise not_empty(out)

    def _taken(self) -> PlanError:
        return PlanError(
            f"{self.path} has a checkpoint, and a store cannot replace one in a single step, even "
            "with --force; write to another folder, or remove this one first"
        )

    def _urls(self, names: Iterable[str]) -> list[str]:
        return [posixpath.join(self.path, name) for name in names]

    def kept_beside(self, new: Iterable[str]) -> list[str]:
        """Return the names in the folder that will stay beside the checkpoint and `new`."""
        if VALUES in (written := _top_names(new)) and VALUES in self._staying:
            raise PlanError(f"{self.path} has another tool's {VALUES}, which is never replaced")
        return [name for name in self._staying if name not in written]

    def begin(self, new: Iterable[str]) -> None:
        """Claim the folder for some names, and remove what killed runs left."""
        self._is_open = True
        self._publish(names := list(dict.fromkeys([*self._left, *self._not_there(new)])))
        remove(self._urls(self._others))  # a run that is still alive adds no file after this
        # Of two runs that start together, at least one sees the other's claim here.
        look_again()
        expected = {*self._names, *_top_names(self._left), posixpath.basename(self.mark)}
        if set(listing(self.path)) - expected or _is_finished(self.path, self._others.values()):
            raise PlanError(f"another run wrote to {self.path} at the same time; try again")
        self._own = names
        remove(self._urls(self._left))

    def add(self, new: Iterable[str]) -> None:
        """Claim more names, before they are written."""
        known = set(self._own)
        if more := self._not_there(name for name in new if name not in known):
            self._own += more
            self._publish(self._own, guard=self.mark)

    def _not_there(self, names: Iterable[str]) -> list[str]:
        """Leave out the user's own files, which may be overwritten and are never removed."""
        staying = set(self._staying)
        return [
            name
            for name in names
            if not (name.partition("/")[0] in staying and exists(posixpath.join(self.path, name)))
        ]

    def _publish(self, names: list[str], guard: str | None = None) -> None:
        text = json.dumps(_Claimed(self._last, names)._asdict())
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
            look_again()
            if self._own and exists(self.mark):  # or else the names are now another run's
                remove(self._urls([self._last]))
                remove(self._urls(self._own))
            remove([self.mark])
