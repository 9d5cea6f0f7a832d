"""Ask about a path, list a folder, and read or write a file, on a disk or in a store.

A path is text with slashes, so the rest of the package takes paths apart with `posixpath`.
"""

from __future__ import annotations

import io
import itertools
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from placements.errors import brief
from planner import files as small_files
from planner.checkpoint.errors import file_errors
from planner.checkpoint.storage.store import one_view as one_view
from planner.checkpoint.storage.store import view
from planner.checkpoint.storage.urls import checked_url, driver
from planner.checkpoint.storage.urls import is_url as is_url
from planner.errors import PlanError

PathLike = str | os.PathLike[str]


class Stamp(NamedTuple):
    """What changes when a file is rewritten or replaced."""

    identity: int
    size: int
    modified: int


def path_text(path: object) -> str:
    """Return a path argument as a URL, or as a string that the operating system accepts."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not can_name_a_file(text):
        raise PlanError(f"expected the path of a file or folder, not {brief(path)}")
    return checked_url(text) if is_url(text) else text


def exists(path: str) -> bool:
    """Tell whether a path leads to anything."""
    return view().find(path) is not None if is_url(path) else os.path.exists(path)


def is_file(path: str) -> bool:
    """Tell whether a path leads to a regular file."""
    if is_url(path):
        return exists(path) and not is_folder(path)
    return os.path.isfile(path)


def is_folder(path: str) -> bool:
    """Tell whether a path leads to a folder."""
    if is_url(path):
        return (entry := view().find(path)) is not None and entry.is_folder
    return os.path.isdir(path)


def is_link(path: str) -> bool:
    """Tell whether a path is a symbolic link."""
    return not is_url(path) and os.path.islink(path)


def is_listed(path: str) -> bool:
    """Tell whether a path exists, or is a link that leads nowhere."""
    return exists(path) or is_link(path)


def look_again() -> None:
    """Forget what is known of the stores, since someone may have written to them."""
    view().refresh()


def normal(path: str) -> str:
    """Return a path without the steps that lead nowhere.

    >>> normal("in/./a"), normal("s3://runs/./a")
    ('in/a', 's3://runs/a')
    """
    if is_url(path):
        return "/".join(part for part in path.split("/") if part != ".").rstrip("/")
    return posixpath.normpath(path)


def absolute(path: str) -> str:
    """Return a path that does not depend on the working directory."""
    return normal(path) if is_url(path) else os.path.abspath(path)


def resolved(path: str) -> str:
    """Return the one name of a place: with links followed, and with s3a:// as s3://."""
    if not is_url(path):
        return os.path.realpath(path)
    scheme, _, rest = normal(path).partition("://")
    names = driver(f"{scheme}://{rest}")[0].protocol if rest else scheme
    return f"{names if isinstance(names, str) else names[0]}://{rest.lstrip('/')}"


def can_name_a_file(text: str) -> bool:
    """Tell whether the operating system would take some text for a path."""
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def listing(folder: str) -> list[str]:
    """Return the names in a folder, in order, without the `._` files that macOS adds."""
    with file_errors(f"read {folder}"):
        names = view().names(folder) if is_url(folder) else os.listdir(folder or ".")
    return sorted(name for name in names if not name.startswith("._"))


def names_below(folder: str) -> Iterator[str]:
    """Yield the names of the files in a folder, and then of those in the folders below it."""
    paths = [posixpath.join(folder, name) for name in listing(folder)]
    yield from (posixpath.basename(path) for path in paths if not is_folder(path))
    for path in paths:
        if can_list(path) and not is_link(path):
            yield from names_below(path)


def can_list(path: str) -> bool:
    """Tell whether a path is a folder that this user may look into."""
    if not is_folder(path):
        return False
    if not is_url(path):
        return os.access(path, os.R_OK | os.X_OK)
    try:
        view().names(path)
    except PermissionError:
        return False
    return True


def stamp_of(path: str) -> Stamp:
    """Return a file's stamp, or say why there is none."""
    with file_errors(f"read {path}"):
        if is_url(path):
            entry = view().entry(path)
            return Stamp(0, entry.size, entry.version)
        status = os.stat(path)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def open_descriptor(path: str) -> int:
    """Open a file to read. A pipe or a device, which might never end, is refused."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise PlanError(f"{path} is not a regular file")
    return descriptor


class _InStore(io.RawIOBase):
    """A store's file, to read from front to back."""

    def __init__(self, url: str) -> None:
        self._url, self._view, self._at = url, view(), 0
        if (entry := self._view.entry(url)).is_folder:
            raise PlanError(f"{url} is not a regular file")
        self._size = entry.size

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._at += (count := self.read_at(self._at, memoryview(buffer)))
        return count

    def read_at(self, offset: int, out: memoryview) -> int:
        """Fill a buffer, or as much of it as the file has. Return how much that is."""
        if out := out[: max(self._size - offset, 0)]:
            self._view.fetcher.read(self._url, offset, out)
        return len(out)


def opened(path: str) -> BinaryIO:
    """Return a file to read from front to back."""
    return io.BufferedReader(_InStore(path)) if is_url(path) else open(open_descriptor(path), "rb")


def in_parts(path: str) -> Iterator[bytes]:
    """Yield all of a file's bytes, a part at a time."""
    with file_errors(f"read {path}"), opened(path) as file:
        yield from iter(lambda: file.read(2**20), b"")


def read_range(path: str, offset: int, length: int) -> bytes:
    """Return some bytes of a file, or fewer if it ends first."""
    with file_errors(f"read {path}"):
        if is_url(path):
            buffer = memoryview(bytearray(min(length, stamp_of(path).size)))
            return bytes(buffer[: _InStore(path).read_at(offset, buffer)])
        with opened(path) as file:
            return os.pread(file.fileno(), length, offset)


def read_text(path: str, what: str) -> str:
    """Return a small file's text, as people save it. `what` is the kind of file, for errors."""
    if not is_url(path):
        return small_files.read_text(path, what)
    if (size := stamp_of(path).size) > small_files.MAX_FILE_BYTES:
        raise PlanError(f"{what} {path} is past the limit, {small_files.MAX_FILE_BYTES} bytes")
    return small_files.decoded(read_range(path, 0, size), f"{what} {path}")


def create(path: str, parts: Iterable[bytes]) -> int:
    """Write a new local file, wait until it is on the disk, and return its size."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def is_same_folder(first: str, second: str) -> bool:
    """Tell whether two paths lead to one folder."""
    if is_url(first) or is_url(second):
        return resolved(first) == resolved(second)
    return is_folder(first) and is_folder(second) and os.path.samefile(first, second)


def have_same_bytes(first: str, second: str) -> bool:
    """Compare the contents of two files."""
    pairs = itertools.zip_longest(in_parts(first), in_parts(second))
    is_one_size = stamp_of(first).size == stamp_of(second).size
    return is_one_size and all(one == other for one, other in pairs)


def stays_inside(folder: str, path: str) -> bool:
    """Tell whether a path is in a folder, or in its Hugging Face cache, once links are followed."""
    if is_url(folder):
        return (
            f"{normal(path)}/".startswith(f"{normal(folder)}/")
            and "/../" not in path[len(folder) - 1 :] + "/"
        )
    home, target = Path(resolved(folder)), Path(resolved(path))
    # In a Hugging Face cache, REPO/snapshots/REVISION/NAME is a link to REPO/blobs/HASH.
    blobs = [above.parent / "blobs" for above in home.parents if above.name == "snapshots"]
    if target.is_relative_to(home) or target.parent in blobs:
        return True
    # That may link on to CACHE/blobs/XX/HASH, which all the repositories of the cache share.
    if not is_link(path):
        return False
    step = Path(os.path.realpath(Path(path).parent.joinpath(os.readlink(path)).parent))
    return step in blobs and target.is_relative_to(step.parent.parent / "blobs")
