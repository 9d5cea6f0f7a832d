"""Ask about a path, list a folder, and read or write a file.

A path is text with slashes, so the rest of the package takes paths apart with `posixpath`.
"""

from __future__ import annotations

import filecmp
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from placements.errors import brief
from planner.checkpoint.errors import file_errors
from planner.errors import PlanError
from planner.files import check_local

PathLike = str | os.PathLike[str]

exists, is_file, is_folder = os.path.exists, os.path.isfile, os.path.isdir
is_link, is_listed = os.path.islink, os.path.lexists  # a link that leads nowhere is listed too
absolute, resolved = os.path.abspath, os.path.realpath  # the second follows links


class Stamp(NamedTuple):
    """What changes when a file is rewritten or replaced."""

    identity: int
    size: int
    modified: int


def path_text(path: object) -> str:
    """Return a path argument as a string that the operating system accepts."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not can_name_a_file(text):
        raise PlanError(f"expected the path of a file or folder, not {brief(path)}")
    check_local(text)
    return text


def can_name_a_file(text: str) -> bool:
    """Tell whether the operating system would take some text for a path."""
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def listing(folder: str) -> list[str]:
    """Return the names in a folder, in order, without the `._` files that macOS adds."""
    with file_errors(f"read {folder}"):
        return sorted(name for name in os.listdir(folder or ".") if not name.startswith("._"))


def can_list(path: str) -> bool:
    """Tell whether a path is a folder that this user may look into."""
    return is_folder(path) and os.access(path, os.R_OK | os.X_OK)


def stamp_of(path: str) -> Stamp:
    """Return a file's stamp, or say why there is none."""
    with file_errors(f"read {path}"):
        status = os.stat(path)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def open_descriptor(path: str) -> int:
    """Open a file to read. A pipe or a device, which might never end, is refused."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise PlanError(f"{path} is not a regular file")
    return descriptor


def opened(path: str) -> BinaryIO:
    """Return a file to read from front to back."""
    return open(open_descriptor(path), "rb")


def read_range(path: str, offset: int, length: int) -> bytes:
    """Return some bytes of a file, or fewer if it ends first."""
    with file_errors(f"read {path}"), opened(path) as file:
        return os.pread(file.fileno(), length, offset)


def create(path: str, parts: Iterable[bytes]) -> int:
    """Write a new file, wait until it is on the disk, and return its size."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def is_same_folder(first: str, second: str) -> bool:
    """Tell whether two paths lead to one folder."""
    return is_folder(first) and is_folder(second) and os.path.samefile(first, second)


def have_same_bytes(first: str, second: str) -> bool:
    """Compare the contents of two files."""
    return filecmp.cmp(first, second, shallow=False)


def stays_inside(folder: str, path: str) -> bool:
    """Tell whether a path is in a folder, or in its Hugging Face cache, once links are followed."""
    home, target = Path(resolved(folder)), Path(resolved(path))
    # In a Hugging Face cache, REPO/snapshots/REVISION/NAME is a link to REPO/blobs/HASH.
    blobs = [above.parent / "blobs" for above in home.parents if above.name == "snapshots"]
    if target.is_relative_to(home) or target.parent in blobs:
        return True
    # That may link on to CACHE/blobs/XX/HASH, which all the repositories of the cache share.
    if not is_link(path):
        return False
    step = Path(resolved(Path(path).parent.joinpath(os.readlink(path)).parent))
    return step in blobs and target.is_relative_to(step.parent.parent / "blobs")
