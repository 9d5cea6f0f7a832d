"""What one command has learnt of the stores: their folders, and the bytes fetched so far.

Finding a checkpoint asks about dozens of names, and each request may take 30 ms. So a folder is
listed once, and that listing answers for every name in it. Nothing is remembered from one command
to the next, since a trainer may load from the same URL all day.
"""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import xxhash

from planner.checkpoint.storage.fetching import Fetcher
from planner.checkpoint.storage.urls import StoreFailure, driver, is_hidden_failure, store_errors
from planner.errors import PlanError

# What drivers call the thing that changes with a file's contents, from the most telling down.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "modify", "created")
_NUMBERS = re.compile("[0-9]+")


class Entry(NamedTuple):
    """A file or a folder in a store."""

    is_folder: bool
    size: int = 0
    version: int = 0


class StoreView:
    """The stores, as they were when each folder was first looked at."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, Mapping[str, Any]]] = {}
        self._entries: dict[str, Entry | OSError] = {}
        self.fetcher = Fetcher(self._size, self._files_like)

    def refresh(self) -> None:
        """Forget everything, except which URLs are folders: one listing still checks many files."""
        self._listings.clear()
        known = self._entries.items()
        self._entries = {url: it for url, it in known if isinstance(it, Entry) and it.is_folder}
        self.fetcher.close()

    def find(self, url: str) -> Entry | None:
        """Return what is at a URL, or None if there is nothing that this user may see."""
        found = self._entry(url)
        return found if isinstance(found, Entry) else None

    def entry(self, url: str) -> Entry:
        """Return what is at a URL, or raise the OSError that says why there is nothing."""
        if isinstance(found := self._entry(url), OSError):
            raise found
        return found

    def names(self, folder: str) -> list[str]:
        """Return the names in a folder. A store does not tell an empty folder from none."""
        return list(self._listing(folder.rstrip("/")))

    def _size(self, url: str) -> int:
        return self.entry(url).size

    def _files_like(self, url: str) -> list[str]:
        """Return the files of a listed folder whose names differ from this one's in numbers."""
        folder, name = posixpath.split(url)
        form, listed = _NUMBERS.sub("0", name), self._listings.get(folder, {})
        alike = [it for it in listed if _NUMBERS.sub("0", it) == form and listed[it].get("size")]
        return [f"{folder}/{it}" for it in sorted(alike, key=lambda it: (len(it), it))]

    def _entry(self, url: str) -> Entry | OSError:
        if (url := url.rstrip("/")) not in self._entries:
            self._entries[url] = self._look_up(url)
        return self._entries[url]

    def _look_up(self, url: str) -> Entry | OSError:
        if "://" not in url:  # what posixpath makes of the folder above a bucket
            return _absent(url)
        folder, name = posixpath.split(url)
        above = self._entries.get(folder)
        if posixpath.dirname(folder) in self._listings:  # which tells, with no request
            above = self._entry(folder)
            if isinstance(above, FileNotFoundError):
                return _absent(url)
        if folder in self._listings or (isinstance(above, Entry) and above.is_folder):
            with contextlib.suppress(PermissionError):  # to read a file takes no right to list
                if (info := self._listing(folder).get(name)) is None:
                    return _absent(url)
                if info["type"] == "directory" or (info["type"] == "file" and info.get("size")):
                    return _described(info)
        system, path = driver(url)
        with store_errors(f"read {url}"):
            try:
                system.invalidate_cache(path)
                return _described(system.info(path))
            except PermissionError as error:
                return _denied(error)
            except (FileNotFoundError, NotADirectoryError) as error:
                if is_hidden_failure(error):
                    raise
                return _absent(url)

    def _listing(self, folder: str) -> dict[str, Mapping[str, Any]]:
        if folder not in self._listings:
            if isinstance(found := _listed(folder), OSError):
                raise found
            self._listings[folder] = found
        return self._listings[folder]


def _listed(folder: str) -> dict[str, Mapping[str, Any]] | OSError:
    system, path = driver(folder)
    with store_errors(f"list {folder}"):
        try:
            system.invalidate_cache(path)
            infos = system.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except PermissionError as error:
            return _denied(error)
    # A folder's own marker is left out, and a folder wins over an object of the same name.
    inner = [it for it in infos if it["name"].strip("/") != path.strip("/")]
    inner.sort(key=lambda it: it["type"] == "directory")
    return {posixpath.basename(it["name"].rstrip("/")): it for it in inner}


def _absent(url: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def _denied(error: PermissionError) -> OSError:
    return PermissionError(errno.EACCES, f"the store denies access ({error})")


def _described(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(True)
    version = next((info[key] for key in _VERSIONS if info.get(key)), "")
    if isinstance(version, datetime.datetime):  # a listing may give the same time as a number
        version = version.timestamp()
    digest = xxhash.xxh3_64_intdigest(str(version).strip('"').encode())
    return Entry(False, int(info.get("size") or 0), digest)


_current: ContextVar[StoreView | None] = ContextVar("view", default=None)


def view() -> StoreView:
    """Return the running command's view, or outside of any a new one."""
    return _current.get() or StoreView()


@contextlib.contextmanager
def one_view() -> Iterator[None]:
    """Run a command, or a function of the library, with one view. This also decorates."""
    if _current.get() is not None:
        yield
        return
    token = _current.set(own := StoreView())
    try:
        yield
    except StoreFailure as error:
        raise PlanError(str(error)) from error.__cause__
    finally:
        _current.reset(token)
        own.fetcher.close()
