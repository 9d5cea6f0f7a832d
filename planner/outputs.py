"""Write a command's outputs whole and all together, and never over a file that it reads."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from planner.errors import PlanError
from planner.files import check_local, inputs_read

PathLike = str | os.PathLike[str]


def _identity(path: PathLike | int) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def same_file(first: PathLike | int, second: PathLike | int) -> bool:
    """Tell whether two paths or descriptors lead to one regular file, by any kind of link."""
    return (identity := _identity(first)) is not None and identity == _identity(second)


def check_not_input(path: PathLike, what: str, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse to replace one of `inputs`, or a file that the running command has read."""
    for read in (*inputs, *inputs_read()):
        if same_file(path, read):
            raise PlanError(
                f"{what} {os.fspath(path)} would replace the input {os.fspath(read)}; "
                "give the output another name"
            )


def check_writable(path: str, what: str, inputs: Iterable[PathLike] = ()) -> None:
    """Raise what `Outputs.file` would raise for this path, before any long work is done."""
    with contextlib.closing(Outputs(inputs)) as trial:
        trial.file(path, what, "")


class _Draft(NamedTuple):
    label: str  # how errors name the output, as in "--html plan.html"
    hidden: str
    final: str


class Outputs:
    """Files and folders that are written under hidden names, and get their own names together.

        with Outputs() as outputs:
            outputs.folder("lists", "--lists", [("rank-00000.json", ["{}"])])
            outputs.file("page.html", "--html", page)

    If anything in the block fails, as on a full disk, nothing has changed. Add folders first, so
    that a file may go inside one. An output that is a link is written where the link leads.
    """

    def __init__(self, inputs: Iterable[PathLike] = ()) -> None:
        """`inputs` adds to the files that the running command is known to have read."""
        self._inputs = list(inputs)
        self._drafts: list[_Draft] = []
        self._claimed: dict[tuple[int, int] | str, _Draft] = {}
        self._streams: list[tuple[str, str, bytes]] = []
        self._new_parents: list[str] = []

    def __enter__(self) -> Outputs:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self):
            if error is None:
                self._commit()

    def file(self, path: str, what: str, text: str) -> None:
        """Add a UTF-8 file. `what` is the flag that named it."""
        label, data = f"{what} {path}", text.encode("utf-8")
        check_local(path)
        check_not_input(path, what, self._inputs)
        with _writing(label):
            if not os.path.basename(path) or os.path.isdir(path):
                raise PlanError(f"{label} is not a file's name; give one, as in folder/name")
            if os.path.exists(path) and not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            if os.path.exists(path) and not os.path.isfile(path):
                self._streams.append((label, path, data))  # a pipe or a device has no draft
                return
            if _is_stdout(path):
                raise PlanError(f"{label} is also where the report is printed; use two files")
            final = os.path.realpath(path)
            if os.path.islink(final):
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            hidden = self._inside_a_folder(label, final) or self._draft(label, final)
            _write(hidden, [data])
            if os.path.exists(final):
                shutil.copymode(final, hidden)

    def folder(self, path: PathLike, what: str, files: Iterable[tuple[str, Iterable[str]]]) -> None:
        """Add a folder that is new or empty. `files` gives each name, and its text in pieces."""
        check_local(path)
        label, final = f"{what} {os.fspath(path)}", os.path.realpath(path)
        with _writing(label):
            if os.path.exists(final) and (
                not os.path.isdir(final) or os.listdir(final) or os.path.samefile(final, ".")
            ):
                raise PlanError(f"{label} is in use; give a new folder")
            self._make_parents(final)
            os.mkdir(hidden := self._draft(label, final))
            for name, pieces in files:
                _write(os.path.join(hidden, name), (piece.encode("utf-8") for piece in pieces))

    def _make_parents(self, path: str) -> None:
        if not os.path.lexists(parent := os.path.dirname(path)):
            self._make_parents(parent)
            os.makedirs(parent, exist_ok=True)
            self._new_parents.append(parent)

    def _draft(self, label: str, final: str) -> str:
        # Hard links, and names that differ in case on some systems, share a device and an inode.
        identity = _identity(final) or final
        if other := self._claimed.get(identity):
            raise _clash(label, other)
        hidden = os.path.join(os.path.dirname(final), f".reshard-draft-{os.urandom(6).hex()}")
        self._drafts.append(_Draft(label, hidden, final))
        self._claimed[identity] = self._drafts[-1]
        return hidden

    def _inside_a_folder(self, label: str, final: str) -> str | None:
        """Return where to write a file that belongs in one of the new folders."""
        parent, name = os.path.split(final)
        for other in self._drafts:
            if parent == other.final:
                if os.path.lexists(hidden := os.path.join(other.hidden, name)):
                    raise _clash(label, other)
                return hidden
        return None

    def _commit(self) -> None:
        for label, path, data in self._streams:
            with _writing(label), open(path, "wb") as stream:
                stream.write(data)
        with contextlib.ExitStack() as undo:
            for draft in self._drafts:
                with _writing(draft.label):
                    # No failure can follow the last rename, so that one replaces in one step.
                    if draft is not self._drafts[-1] and os.path.exists(draft.final):
                        if os.path.isdir(draft.final) and os.listdir(draft.final):
                            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
                        os.rename(draft.final, draft.hidden + ".old")
                        undo.callback(os.rename, draft.hidden + ".old", draft.final)
                    os.replace(draft.hidden, draft.final)
                    undo.callback(os.rename, draft.final, draft.hidden)
            undo.pop_all()
        self._new_parents.clear()
        for draft in self._drafts:
            _discard(draft.hidden + ".old")

    def close(self) -> None:
        """Remove whatever has not been put in place."""
        for draft in self._drafts:
            _discard(draft.hidden)
        for parent in reversed(self._new_parents):
            with contextlib.suppress(OSError):
                os.rmdir(parent)


def _clash(label: str, other: _Draft) -> PlanError:
    return PlanError(f"{label} would replace the output of {other.label}; give it another name")


def _is_stdout(path: str) -> bool:
    try:
        return same_file(path, sys.stdout.fileno())
    except (AttributeError, OSError, ValueError):  # stdout is closed, or is not a file
        return False


@contextlib.contextmanager
def _writing(label: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PlanError(f"cannot write {label}: {error.strerror}") from None


def _write(path: str, pieces: Iterable[bytes]) -> None:
    with open(path, "xb") as file:
        file.writelines(pieces)
        file.flush()
        if file.tell():
            os.fsync(file.fileno())  # a network file system may report a full disk only here


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    shutil.rmtree(path, ignore_errors=True)
