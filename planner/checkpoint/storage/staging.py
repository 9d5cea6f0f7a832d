"""Build a checkpoint in a hidden folder, and put it in place in one step once it is whole."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from planner.checkpoint.folders.names import (
    ADAPTER_WEIGHTS,
    INDEX,
    MANIFEST,
    MERGED,
    RANK_FILE,
    has_manifest,
)
from planner.checkpoint.formats.values import VALUES, has_values
from planner.checkpoint.storage.files import have_same_bytes, is_url, listing, resolved
from planner.errors import PlanError
from planner.files import inputs_read

_INDEXED_FILE = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")
_FINISHED = (MANIFEST, MERGED, INDEX)  # a folder passes for a checkpoint once it has one of these
MARK, _PREVIOUS, _LOCK = ".reshard-unfinished-", ".reshard-previous", ".lock"
_MARK_ROOM, _PREVIOUS_ROOM = 40, 50  # how many characters of the output's name go before each
_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def check_apart(out: str, given: str, inputs: Iterable[str] = ()) -> None:
    """Refuse an output folder that overlaps the input, by whatever names they are reached."""

    def within(path: str, folder: str) -> bool:
        if is_url(path) or is_url(folder):
            return f"{resolved(path)}/".startswith(f"{resolved(folder)}/") and is_url(folder)
        real = Path(os.path.realpath(path))
        return os.path.isdir(folder) and any(
            above.exists() and above.samefile(folder) for above in (real, *real.parents)
        )

    # A listed file may be a link: both the link and what it leads to belong to the input.
    folders = {os.path.dirname(path) for file in inputs for path in (file, resolved(file))}
    if within(out, given) or any(within(path, out) for path in (given, *folders)):
        raise PlanError(
            f"the output {out} overlaps the input {given}, which is never changed; "
            "choose a folder apart from it"
        )


def not_empty(out: str) -> PlanError:
    """Return the refusal to write, without `force`, to a folder that has something in it."""
    aim = "write beside" if is_url(out) else "replace the checkpoint there, which keeps"
    return PlanError(
        f"{out} exists and is not empty; use --force (force=True) to {aim} other files"
    )


class Staging:
    """A hidden folder that becomes `out` on `commit`, and is gone after `close`.

    A file beside it is locked while it is in use, so a later run can tell that a killed one left
    it, and remove it. A lock on the folder would not do: NFS and Lustre keep those to one host.

    `large` names the files of tensors, and `last` the file that makes the folder loadable.
    """

    def __init__(
        self, out: str, large: Iterable[str] = (), last: str = MANIFEST, *, force: bool
    ) -> None:
        self._given, self._force = out, force
        self._finished = {*_FINISHED, last}
        self._out = out = os.path.realpath(out)
        parent, name = os.path.split(out)
        self._prefix = f".{_stem(name, _MARK_ROOM)}{MARK}"
        self._aside = os.path.join(parent, f".{_stem(name, _PREVIOUS_ROOM)}{_PREVIOUS}")
        if not os.path.lexists(out):
            self._recover(parent)
        existing = self._check_free()
        # With nothing to replace, files move into the folder, which may be a mount point or
        # someone's working directory. To replace several files at once, the folders swap.
        replaced = self._finished.union(name.partition("/")[0] for name in large)
        self._swaps = any(name in replaced or RANK_FILE.fullmatch(name) for name in existing)
        if self._swaps and os.path.ismount(out):
            if self._finished.intersection(existing):
                raise PlanError(
                    f"{self._given} is a mount point, so its checkpoint cannot be replaced in one "
                    "step; write to a folder inside it"
                )
            self._swaps = False
        self._inside = os.path.isdir(out) and not self._swaps
        os.makedirs(parent, exist_ok=True)
        _sweep(parent, self._prefix)
        _sweep(out, self._prefix)
        self.path, self._locks = _new_locked_folder(out if self._inside else parent, self._prefix)
        self.mark = self.path  # what another rank sees if it shares this file system

    def _recover(self, parent: str) -> None:
        """Put back the old output of a run that was killed between its two renames."""
        if os.path.isdir(self._aside):
            if _sweep(parent, self._prefix):
                raise PlanError(f"another run is replacing {self._given}; wait for it to end")
            os.rename(self._aside, self._out)

    def _check_free(self) -> list[str]:
        """Return the names in the output folder, if it may be written."""
        if not os.path.lexists(self._out):
            return []
        if not os.path.isdir(self._out):
            raise PlanError(f"{self._given} is a file, and the output is a folder")
        names = [name for name in listing(self._out) if not name.startswith(self._prefix)]
        if set(names) - {"lost+found"} and not self._force:
            raise not_empty(self._given)
        return names

    def kept_beside(self, new: Iterable[str]) -> list[str]:
        """Return the names in the output folder that will stay beside a checkpoint and `new`."""
        existing, written = self._check_free(), {name.partition("/")[0] for name in new}
        old = checkpoint_files(self._out, existing)
        self._check_inputs_stay(old | written)
        if foreign := written.intersection(existing, (MANIFEST, VALUES)) - old:
            raise PlanError(
                f"{self._given} has a {min(foreign)} of another tool's, which the output would "
                "replace; move it, or choose another folder"
            )
        return [name for name in existing if name not in old | written]

    def _check_inputs_stay(self, replaced: set[str]) -> None:
        """Refuse to replace a file of the output folder that was read, such as the rules."""
        for path in inputs_read():
            for folder, name in map(os.path.split, (path, os.path.realpath(path))):
                if name in replaced and os.path.realpath(folder) == self._out:
                    raise PlanError(
                        f"the output {self._given} would replace the input {path}; "
                        "choose another folder"
                    )

    def commit(self) -> None:
        """Put the finished files in place."""
        existing = self._check_free()
        new = set(os.listdir(self.path))
        old = checkpoint_files(self._out, existing)
        self._check_inputs_stay(old | new)
        for above, folders, _ in os.walk(self.path):  # a trainer's files lie in a folder of theirs
            for name in folders:
                _sync(os.path.join(above, name))
        if self._inside:
            if self._finished.intersection(existing, old | new):
                raise PlanError(f"another run wrote a checkpoint to {self._given} in the meantime")
            for name in old.intersection(existing) - new:
                os.unlink(os.path.join(self._out, name))
            for name in sorted(new, key=lambda name: name in self._finished):
                if name in self._finished:
                    _sync(self._out)
                os.rename(os.path.join(self.path, name), os.path.join(self._out, name))
            _sync(self._out)
            return
        if os.path.isdir(self._out):
            self._carry_over(set(os.listdir(self._out)) - old - new)
            _sync(self.path)
            self._swap()
        else:
            _sync(self.path)
            os.rename(self.path, self._out)
        _sync(os.path.dirname(self._out))
        _remove(self._aside)

    def _carry_over(self, kept: set[str]) -> None:
        """Link the user's other files into the new folder."""
        for name in kept:
            old, new = os.path.join(self._out, name), os.path.join(self.path, name)
            if os.path.isdir(old) and not os.path.islink(old):
                shutil.copytree(old, new, True, _refuse_mounts, link_or_copy)
            else:
                link_or_copy(old, new)
        shutil.copymode(self._out, self.path)

    def _swap(self) -> None:
        if _exchange(self.path, self._out):
            return
        # NFS and others cannot exchange. Between these renames the old output is whole, aside.
        _remove(self._aside)
        os.rename(self._out, self._aside)
        try:
            os.rename(self.path, self._out)
        except BaseException:
            os.rename(self._aside, self._out)
            raise
        os.rename(self._aside, self.path)

    def close(self) -> None:
        """Remove the hidden folder, which holds unfinished files or the replaced ones."""
        _remove(self.path)
        with contextlib.suppress(OSError):
            os.unlink(self.path + _LOCK)
        self._locks.close()


def _stem(name: str, room: int) -> str:
    """Return what stands for an output's name in hidden names, which must not grow too long.

    >>> _stem("tp4", 8), _stem("step-1000", 8) == _stem("step-1001", 8)
    ('tp4', False)
    """
    if len(name) < room:  # not <=: a folder with just `room` characters may be another output's
        return name
    return f"{name[:room]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


def _new_locked_folder(home: str, prefix: str) -> tuple[str, contextlib.ExitStack]:
    """Make a hidden folder. Return its path, and what to close in order to unlock it."""
    while True:
        path = os.path.join(home, prefix + os.urandom(6).hex())
        with contextlib.ExitStack() as locks:
            lock = _opened(locks, path + _LOCK, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            if _try_lock(lock) is False or not os.path.exists(path + _LOCK):
                continue  # another run took the file for a leftover before it was locked
            try:
                os.mkdir(path)
            except OSError:
                os.unlink(path + _LOCK)
                raise
            return path, locks.pop_all()


def _sweep(folder: str, prefix: str) -> bool:
    """Remove what killed runs left, which may be what fills the disk. Tell if a run is alive."""
    pattern = re.compile(f"{re.escape(prefix)}[0-9a-f]{{12}}{re.escape(_LOCK)}")
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    alive = False
    for name in filter(pattern.fullmatch, names):
        path = os.path.join(folder, name.removesuffix(_LOCK))
        with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
            # NFS locks only files that are open for writing.
            free = _try_lock(_opened(locks, path + _LOCK, os.O_RDWR))
            alive |= free is False
            if free:
                _remove(path)
                os.unlink(path + _LOCK)
    return alive


def _opened(stack: contextlib.ExitStack, path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor


def checkpoint_files(folder: str, names: list[str]) -> set[str]:
    """Return the names that go when a folder's checkpoint is replaced."""
    found = set(filter(RANK_FILE.fullmatch, names))
    if found or has_manifest(folder):  # beside anything else, manifest.json is another tool's
        found.add(MANIFEST)
    if INDEX in names:  # if these stayed, transformers would go on loading the old weights
        found.update([INDEX, *filter(_INDEXED_FILE.fullmatch, names)])
    adapter, merged = (os.path.join(folder, name) for name in (ADAPTER_WEIGHTS, MERGED))
    if {ADAPTER_WEIGHTS, MERGED} <= set(names) and have_same_bytes(adapter, merged):
        found.add(ADAPTER_WEIGHTS)  # a second name for the merged file
    if has_values(folder):
        found.add(VALUES)
    return found | {MERGED}.intersection(names)


def _refuse_mounts(folder: str, names: list[str]) -> list[str]:
    if os.path.ismount(folder):
        raise PlanError(f"{folder} is a mount point, so the folder above it cannot be replaced")
    return []


def link_or_copy(old: str, new: str) -> None:
    """Give a file a second name, or copy it where the file system has no links."""
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError:
        shutil.copy2(old, new, follow_symlinks=False)


def _try_lock(descriptor: int) -> bool | None:
    """Return whether the lock was free and is ours, or None on a file system without locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _remove(folder: str) -> None:
    for name in _FINISHED:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))
    shutil.rmtree(folder, ignore_errors=True)


def _sync(folder: str) -> None:
    """Wait until a folder's names are on the disk, where the file system offers that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(first: str, second: str) -> bool:
    """Swap two folders in one step, or return False if this system cannot."""
    libc = ctypes.CDLL(None, use_errno=True)
    a, b = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):  # macOS
        failed = libc.renamex_np(a, b, _RENAME_SWAP)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), second)
    return not failed
