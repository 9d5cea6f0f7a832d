"""Write what torch.save would, from front to back: a zip of one pickle and its tensors' storages.

Nothing is compressed, and each CRC follows its data, so every offset is known before any tensor is
read. `zipfile` cannot tell those in advance, and its CRC would take longer than all the rest.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from placements.regions import Shape, c_strides
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.formats.pickled import open_torch_file
from planner.checkpoint.formats.tensorfile import data_size, dtype_of
from planner.checkpoint.formats.unpickling.torch_file import CODE_OF_DTYPE, STORAGES, plain_shape
from planner.checkpoint.formats.unpickling.values import Record, Span
from planner.checkpoint.output.torch_files.pickling import call, named, ordered, pickled
from planner.checkpoint.storage.checksums import Crc
from planner.errors import PlanError
from planner.model.pieces import StoredArray, whole_piece

_ALIGNMENT = 64  # of each member's data, so that torch can map it
_LARGE = 0xFFFFFFFF  # from here on, a number goes into a zip64 field
_FLAGS = 0x0808  # the names are UTF-8, and the CRC and the sizes follow the data
_CLASS_OF = {code: name for name, code in STORAGES.items() if name != "Untyped"}
_DTYPE_OF = {code: name for name, code in CODE_OF_DTYPE.items()}

Arrays = Callable[[], Iterable[StoredArray]]  # gives arrays that lie end to end


class Storage:
    """The `count` elements of a new tensor: `content`, or what that gives when they are due."""

    def __init__(self, code: str, count: int, content: bytes | Arrays) -> None:
        self.code, self.count, self.content = code, count, content


def torch_dtype(code: str) -> Record:
    """Return torch's name for a safetensors type."""
    if code not in _DTYPE_OF:
        raise PlanError(f"torch has no type for {code}")
    return named(f"torch.{_DTYPE_OF[code]}")


def tensor_in(storage: Storage, shape: Shape) -> Record:
    """Return a tensor that is all of a storage."""
    view = (
        storage,
        0,
        tuple(shape),
        c_strides([length or 1 for length in shape]),
        False,
        ordered({}),
    )
    if storage.code in _CLASS_OF:
        return call("torch._utils._rebuild_tensor_v2", *view)
    return call("torch._utils._rebuild_tensor_v3", *view, torch_dtype(storage.code))


def tensor_of(array: StoredArray, code: str) -> Record:
    """Return a tensor with an array's values."""
    return tensor_in(Storage(code, math.prod(array.shape), lambda: [array]), array.shape)


def bytes_in_file(contents: Contents, file: int, start: int, stop: int) -> StoredArray:
    """Return a stretch of an input file as an array, to be read and checked as any other is."""
    name, shape = f"bytes/{file}/{start}/{stop}", (stop - start,)
    if name not in contents.tensors:
        contents.add_whole(name, "U8", shape, file, start)
    return StoredArray(name, shape, dtype_of("U8"), (whole_piece(name, shape),))


class Original:
    """A trainer's file, read so that its `value` can be edited and saved again."""

    def __init__(self, path: str, contents: Contents) -> None:
        self.path, self._contents = path, contents
        self._file, self.saved = open_torch_file(path, contents, exactly=True)
        self.value = self.saved.value
        self._copies: dict[int | str, Storage] = {}

    def long_text(self, span: Span) -> bytes:
        """Return a long text that was left in the file."""
        self._contents.budget.borrow(3 * span.length, f"an object in {self.path}")
        return self._contents.inputs.read_bytes(self._file, span.start, span.length)

    def unshared(self, value: Any) -> Any:
        """Return a value again, with memory of its own if it is a tensor of one element."""
        if (shape := plain_shape(value)) is None or math.prod(shape) != 1:
            return value
        code, _, _, offset = self.saved.view(value, "a scalar")
        stop = offset + data_size(code, ())
        arrays = [bytes_in_file(self._contents, self._file, offset, stop)]
        return tensor_in(Storage(code, 1, lambda: arrays), shape)

    def copy_of(self, reference: Record) -> Storage:
        """Return the bytes of one of the file's storages. Tensors that share it still will."""
        code, key, count, region = self.saved.storage(reference)
        if key not in self._copies:
            arrays = [bytes_in_file(self._contents, self._file, region.start, region.stop)]
            self._copies[key] = Storage(code, count, lambda: arrays)
        return self._copies[key]


class _Member(NamedTuple):
    name: bytes
    offset: int  # of its header
    size: int
    content: bytes | Arrays


class TorchZip:
    """One output of torch.save, of `size` bytes. torch puts all its members in a `folder`.

    A value with parts of an `original` needs that too. All tensors are marked as on the CPU, since
    the device that one was saved from may not be that of the rank that loads it.
    """

    def __init__(
        self, value: Any, folder: str = "archive", original: Original | None = None
    ) -> None:
        keys: dict[Storage, str] = {}

        def outside(it: Any) -> Any:
            if original is not None and isinstance(it, Span):
                return original.long_text(it)
            if original is not None and isinstance(it, Record):
                copy, (_, kind, *_) = original.copy_of(it), (it.args or ())[0]
                return "storage", kind, keys.setdefault(copy, str(len(keys))), "cpu", copy.count
            key = keys.setdefault(it, str(len(keys)))
            if it.code not in _CLASS_OF:
                untyped = named("torch.storage.UntypedStorage")
                return "storage", untyped, key, "cpu", data_size(it.code, (it.count,))
            kind = named(f"torch.{_CLASS_OF[it.code]}Storage")
            return "storage", kind, key, "cpu", it.count

        contents: dict[str, bytes | Storage] = {"data.pkl": pickled(value, outside)}
        contents["byteorder"] = b"little"
        contents |= {f"data/{key}": storage for storage, key in keys.items()}
        contents["version"] = b"3\n"
        self._members, end = [], 0
        for name, it in contents.items():
            size = len(it) if isinstance(it, bytes) else data_size(it.code, (it.count,))
            content = it if isinstance(it, bytes) else it.content
            self._members.append(member := _Member(f"{folder}/{name}".encode(), end, size, content))
            end += len(_header(member)) + size + len(_descriptor(member, 0))
        self._end = end
        self.size = end + len(self._directory([0] * len(self._members)))

    def parts(self, values: Callable[[StoredArray], Iterable[Any]]) -> Iterator[Any]:
        """Yield the zip's bytes, and None after each array. `values` yields an array's slabs."""
        crcs, waiting = [], b""  # small parts go out together
        for member in self._members:
            crc = Crc()
            waiting += _header(member)
            if isinstance(member.content, bytes):
                crc.update(member.content)
                waiting += member.content
            else:
                yield waiting
                waiting = b""
                for array in member.content():
                    for slab in values(array):
                        crc.update(slab.data)
                        yield slab
                    yield None
            crcs.append(crc.intdigest())
            waiting += _descriptor(member, crcs[-1])
        yield waiting + self._directory(crcs)

    def _directory(self, crcs: Sequence[int]) -> bytes:
        """Return the records that end a zip, as PKWARE's APPNOTE has them in section 4.3."""
        entries = b"".join(map(_entry, self._members, crcs))
        count, size, start = len(crcs), len(entries), self._end
        capped = min(count, 0xFFFF), min(count, 0xFFFF), min(size, _LARGE), min(start, _LARGE)
        return b"".join(
            [
                entries,
                struct.pack("<4sQHH8xQQQQ", b"PK\x06\x06", 44, 45, 45, count, count, size, start),
                struct.pack("<4s4xQI", b"PK\x06\x07", start + size, 1),
                struct.pack("<4s4xHHII2x", b"PK\x05\x06", *capped),
            ]
        )


def _header(member: _Member) -> bytes:
    extra = struct.pack("<HH16x", 1, 16) if member.size >= _LARGE else b""
    padding = -(member.offset + 30 + len(member.name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    fixed = struct.pack("<4sHH18xHH", b"PK\x03\x04", 45, _FLAGS, len(member.name), len(extra))
    return fixed + member.name + extra


def _descriptor(member: _Member, crc: int) -> bytes:
    form = "<4sIQQ" if member.size >= _LARGE else "<4sIII"
    return struct.pack(form, b"PK\x07\x08", crc, member.size, member.size)


def _entry(member: _Member, crc: int) -> bytes:
    numbers = member.size, member.size, member.offset
    wide = [number for number in numbers if number >= _LARGE]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size, _, offset = (min(number, _LARGE) for number in numbers)
    fields = 45, 45, _FLAGS, crc, size, size, len(member.name), len(extra), offset
    return struct.pack("<4sHHH6xIIIHH10xI", b"PK\x01\x02", *fields) + member.name + extra
