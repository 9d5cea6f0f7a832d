"""Write new files to a store in parts, from memory, while the next parts are being made.

fsspec's own files send one part at a time, in order. That is all that most stores allow. S3 takes
parts in any order, so there several go at once, and a file's first part can wait until the end,
when the id in its header is known. It waits in memory, or with too many files for that, it is
*parked*: stored as an object of its own, and fetched again at the end.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from planner.checkpoint.budget import batches_within
from planner.checkpoint.storage.urls import StoreFailure, driver, store_errors
from planner.errors import PlanError

_MIB = 2**20
_SMALLEST_PART, _BEST_PART, _MOST_PARTS = 5 * _MIB, 16 * _MIB, 9000  # S3 allows 10,000
_AT_ONCE = 8


class _InOrder:
    """An upload through one of fsspec's files."""

    def __init__(self, url: str, part_bytes: int) -> None:
        self._url, self._part_bytes = url, part_bytes
        self._file: Any = None

    def begin(self) -> None:
        system, path = _with_its_folder(self._url)
        self._file = system.open(path, "wb", block_size=self._part_bytes)

    def put(self, number: int, data: bytearray) -> None:
        self._file.write(data)

    def complete(self) -> None:
        self._file.close()
        self._file = None

    def abort(self) -> None:
        if (file := self._file) is None:
            return
        if not hasattr(file, "blocksize"):  # a plain file, which the claim's owner will remove
            file.close()
            return
        try:
            file.discard()
        finally:
            file.closed = True  # or it would upload what it has when it is collected


class _Multipart:
    """An upload to S3, by s3fs's own client, with its options and retries."""

    def __init__(self, url: str) -> None:
        self._system, path = driver(url)
        bucket, key, _ = self._system.split_path(path)
        self._where = {"Bucket": bucket, "Key": key}
        self._parts: dict[int, dict[str, Any]] = {}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._system.call_s3(method, self._system.req_kw, **self._where, **arguments)

    def begin(self) -> None:
        self._where["UploadId"] = self._call("create_multipart_upload")["UploadId"]

    def put(self, number: int, data: bytearray) -> None:
        reply = self._call("upload_part", PartNumber=number + 1, Body=data)
        kept = {key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply}
        self._parts[number] = {"PartNumber": number + 1, **kept}

    def complete(self) -> None:
        parts = [self._parts[number] for number in sorted(self._parts)]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        del self._where["UploadId"]

    def abort(self) -> None:
        if "UploadId" in self._where:
            self._call("abort_multipart_upload")


class _File:
    def __init__(self, url: str, part_bytes: int) -> None:
        self.url, self.part_bytes = url, part_bytes
        self.parts = 1  # how many were begun
        self.unsent = {0: bytearray()}  # by number: the newest part, and perhaps the first
        self.upload: _InOrder | _Multipart | None = None
        self.requests: list[Future[None]] = []
        self.begun: list[Future[None]] = []  # the request that begins the upload
        self.is_parked = False


class Uploads:
    """New files in a store's folder, with the methods of `FolderSink`.

    `sizes` has about how large each will be, and the buffers keep to about `room` bytes. The file
    named `last` waits for `finish` by name. With `amending`, all wait for `amend`, if they can:
    `holds_starts` or `parks_starts` says so. If not, call `amend` before the files are written. No
    file appears once the object `claim` is gone, which means that another run has the folder.
    """

    def __init__(
        self,
        folder: str,
        sizes: Mapping[str, int],
        room: int,
        claim: str | None,
        last: str,
        amending: bool,
    ) -> None:
        self._folder, self._sizes, self._last = folder, sizes, last
        self._claim = claim
        self._is_s3 = _is_s3(folder)
        self._room = room * 3 // 4  # for open files; the rest is for parts on their way
        self._most_on_the_way = min(room // 4, _AT_ONCE * _BEST_PART)
        share = self._room // max(2 * len(sizes), _AT_ONCE) // _MIB * _MIB
        self._part_bytes = min(max(share, _SMALLEST_PART), _BEST_PART)
        held = (min(it, 2 * self._part_of(it)) if self._is_s3 else it for it in sizes.values())
        self.holds_starts = amending and sum(held) <= self._room
        self.parks_starts = amending and self._is_s3 and not self.holds_starts
        self._files: dict[str, _File] = {}
        self._amendments: dict[str, tuple[int, bytes]] = {}
        self._on_the_way: deque[tuple[Future[None], int]] = deque()
        self._pool = ThreadPoolExecutor(_AT_ONCE)

    def _part_of(self, size: int) -> int:
        return max(self._part_bytes, (size // _MOST_PARTS // _MIB + 1) * _MIB)

    def batches(self) -> list[list[str]]:
        """Return the files in groups that there is room to have open together."""
        buffers = 1 if self._is_s3 else 2  # fsspec's files have one of their own
        costs = {name: min(it, buffers * self._part_of(it)) for name, it in self._sizes.items()}
        return batches_within(costs, self._room)

    def create(self, name: str, size: int) -> None:
        """Start a file of about `size` bytes."""
        is_one_part = self.holds_starts and not self._is_s3
        url = posixpath.join(self._folder, name)
        self._files[name] = _File(url, 2**62 if is_one_part else self._part_of(size))

    def append(self, name: str, data: Any) -> None:
        """Add a contiguous buffer to a file."""
        file, rest = self._files[name], memoryview(data)
        rest = rest.cast("B") if rest.nbytes else memoryview(b"")
        while rest:
            # A full part goes only once more follows, so a file is never whole before its end.
            if len(file.unsent[number := file.parts - 1]) == file.part_bytes:
                if number or not self.holds_starts:
                    self._send(name, number)
                file.unsent[file.parts] = bytearray()
                file.parts += 1
            part = file.unsent[file.parts - 1]
            count = file.part_bytes - len(part)
            part += rest[:count]
            rest = rest[count:]

    def end(self, name: str) -> None:
        """Note that a file has all its bytes."""
        if self.parks_starts:
            self._send(name, self._files[name].parts - 1)
        elif name != self._last and not self.holds_starts:
            self._complete(name)

    def amend(self, name: str, offset: int, data: bytes) -> None:
        """Replace a few bytes near the start of a file."""
        self._amendments[name] = offset, data

    def finish(self, names: Iterable[str]) -> None:
        """Make some files appear, and wait until all that was sent has arrived."""
        for name in names:
            if (file := self._files[name]).is_parked:
                self._request(file, partial(self._unpark, name), file.requests, file.part_bytes)
            elif file.unsent:
                self._complete(name)
        while self._on_the_way:
            self._on_the_way.popleft()[0].result()

    def close(self) -> None:
        """Give up the files that are not whole, so that the store does not keep their parts."""
        self._pool.shutdown(cancel_futures=True)
        with contextlib.suppress(StoreFailure):
            remove([self._parked(name) for name, file in self._files.items() if file.is_parked])
        while self._files:
            if upload := self._files.popitem()[1].upload:
                with contextlib.suppress(StoreFailure), store_errors("give up"):
                    upload.abort()

    def _taken(self, name: str, number: int) -> bytearray:
        part = self._files[name].unsent.pop(number)
        return part if number else self._amended(name, part)

    def _amended(self, name: str, start: bytearray) -> bytearray:
        offset, data = self._amendments.get(name, (0, b""))
        start[offset : offset + len(data)] = data
        return start

    def _send(self, name: str, number: int) -> None:
        file, part = self._files[name], self._taken(name, number)
        if number == 0 and self.parks_starts:
            file.is_parked = True
            self._request(file, partial(_put_whole, self._parked(name), part), [], len(part))
            return
        if file.upload is None:
            url = file.url
            file.upload = _Multipart(url) if self._is_s3 else _InOrder(url, file.part_bytes)
            self._request(file, file.upload.begin, [])
            file.begun = file.requests[-1:]
        after = file.begun if self._is_s3 else file.requests[-1:]
        self._request(file, partial(file.upload.put, number, part), after, len(part))

    def _complete(self, name: str) -> None:
        file = self._files[name]
        if file.parts == 1:
            part = self._taken(name, 0)
            self._request(file, partial(self._appear, _put_whole, file.url, part), [], len(part))
            return
        for number in sorted(file.unsent):
            self._send(name, number)
        assert file.upload is not None
        self._request(file, partial(self._appear, file.upload.complete), file.requests)
        file.requests = []

    def _parked(self, name: str) -> str:
        return posixpath.join(self._folder, parked_name(self._claim or "", name))

    def _unpark(self, name: str) -> None:
        file, (system, path) = self._files[name], driver(self._parked(name))
        start = self._amended(name, bytearray(system.cat_file(path, start=0, end=file.part_bytes)))
        if file.upload is None:
            self._appear(_put_whole, file.url, start)
        else:
            file.upload.put(0, start)
            self._appear(file.upload.complete)
        system.rm_file(path)
        file.is_parked = False

    def _appear(self, call: Callable[..., None], *arguments: Any) -> None:
        if self._claim is not None:
            system, path = driver(self._claim)
            system.invalidate_cache(path)
            try:
                system.info(path)
            except FileNotFoundError:
                raise PlanError(f"another run took {self._folder} over, with --force") from None
        call(*arguments)

    def _request(
        self, file: _File, call: Callable[[], None], after: list[Future[None]], size: int = 0
    ) -> None:
        """Make a request once some earlier ones have succeeded, and wait if too many are out."""
        earlier = list(after)

        def run() -> None:
            for request in earlier:  # threads take requests in order, so these have all started
                request.result()
            with store_errors(f"write {file.url}"):
                call()

        file.requests.append(request := self._pool.submit(run))
        self._on_the_way.append((request, size))
        while self._on_the_way:
            is_full = sum(count for _, count in self._on_the_way) > self._most_on_the_way
            if not is_full and not self._on_the_way[0][0].done():
                break
            self._on_the_way.popleft()[0].result()


def parked_name(claim: str, name: str) -> str:
    """Return where a file's first part may wait, which no other run will write to.

    >>> parked_name("s3://runs/out/.reshard-unfinished-5f0c", "rank-00000.safetensors")
    '.reshard-parked-5f0c/rank-00000.safetensors'
    """
    return f".reshard-parked-{claim.rpartition('-')[2]}/{name}"


def _is_s3(url: str) -> bool:
    return hasattr(driver(url)[0], "call_s3")


def _with_its_folder(url: str) -> tuple[Any, str]:
    system, path = driver(url)
    # The drivers of object stores are async. They need no folders, and would create the bucket.
    if not system.async_impl:
        system.makedirs(posixpath.dirname(path), exist_ok=True)
    return system, path


def _put_whole(url: str, data: bytes | bytearray) -> None:
    system, path = _with_its_folder(url)
    system.pipe_file(path, bytes(data))


def upload(folder: str, files: Mapping[str, Iterable[bytes]], claim: str | None) -> None:
    """Write some small files, several at a time. `claim` is as for `Uploads`."""
    with contextlib.closing(Uploads(folder, {}, 8 * _BEST_PART, claim, "", False)) as uploads:
        for name, parts in files.items():
            uploads.create(name, 0)
            for part in parts:
                uploads.append(name, part)
            uploads.end(name)
        uploads.finish(())


def remove(urls: Iterable[str]) -> None:
    """Remove the files that are there, several at a time."""

    def remove_one(url: str) -> None:
        system, path = driver(url)
        with store_errors(f"remove {url}"), contextlib.suppress(FileNotFoundError):
            system.rm_file(path)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(remove_one, urls))
