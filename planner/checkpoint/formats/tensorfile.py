"""The safetensors format: 8 bytes of length, a JSON header, then the tensors' bytes end to end.

The safetensors library maps whole files and writes whole tensors, so it cannot keep to a memory
limit, and its numpy side lacks bfloat16 and float8. Only headers are interpreted here.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from placements.dtypes import as_dtype
from placements.errors import brief
from placements.limits import MAX_BYTES, MAX_DIMS
from placements.regions import Shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, lfs_pointer, tensor_named, truncated
from planner.checkpoint.folders.names import PICKLE_STARTS
from planner.checkpoint.storage.files import Stamp, read_range, stamp_of
from planner.errors import PlanError
from planner.files import parse_json

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
METADATA = "__metadata__"


# Each code's bits and numpy type. Types under 8 bits are handled as the bytes that hold them.
CODES = {
    "BOOL": (8, "bool"),
    **{f"U{n}": (n, f"uint{n}") for n in (8, 16, 32, 64)},
    **{f"I{n}": (n, f"int{n}") for n in (8, 16, 32, 64)},
    **{f"F{n}": (n, f"float{n}") for n in (16, 32, 64)},
    "BF16": (16, "bfloat16"),
    "C64": (64, "complex64"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F4": (4, "uint8"),
    "F6_E2M3": (6, "uint8"),
    "F6_E3M2": (6, "uint8"),
}
FLOATS = ("F16", "BF16", "F32", "F64")  # those that need no scales
_CODE_OF = {code: code for code in CODES}  # one string object for all the tensors of a type


class Entry(NamedTuple):
    """A tensor in a file. The last dim of a packed type counts bytes."""

    code: str
    shape: Shape
    start: int
    stop: int


class Header(NamedTuple):
    """A file's tensors in the order of their data, with offsets from the start of the file."""

    entries: dict[str, Entry]
    metadata: dict[str, str]
    stamp: Stamp


@cache
def dtype_of(code: str) -> np.dtype[Any]:
    """Return the numpy type that holds a safetensors type."""
    return as_dtype(CODES[code][1])


def code_of(dtype: np.dtype[Any], name: str) -> str:
    """Return the safetensors type for a numpy type."""
    for code in CODES:
        if dtype_of(code) == dtype:
            return code
    raise PlanError(f"{tensor_named(name)} is {dtype}, which safetensors cannot store; cast it")


def read_header(path: str, budget: Budget, *, need_data: bool = True, at: int = 0) -> Header:
    """Read and check a file's header. With `need_data`, the file must be as long as it says.

    `at` is where the header starts, in a file that has something else first.
    """
    stamp = stamp_of(path)
    length = _header_length(path, read_range(path, at, 9), stamp.size - at)
    budget.borrow(length, f"the header of {path}")
    text = read_range(path, at + 8, length)
    budget.borrow_to_parse(text, f"the header of {path}")
    try:
        table = parse_json(text.decode(), f"the header of {path}")
    except UnicodeDecodeError:
        raise CheckpointError(f"the header of {path} is not UTF-8 text") from None
    except PlanError as error:
        raise CheckpointError(str(error)) from None
    if not isinstance(table, dict):
        raise CheckpointError(f"the header of {path} is not a JSON object")
    metadata = checked_metadata(table.pop(METADATA, None), f"the metadata of {path}")
    for name, fields in table.items():
        table[name] = _entry(path, name, fields, at + 8 + length)
    entries = dict(sorted(table.items(), key=lambda item: item[1][2:]))
    _check_extent(path, entries, at + 8 + length, stamp.size if need_data else None)
    return Header(entries, metadata, stamp)


def _header_length(path: str, first: bytes, size: int) -> int:
    length = int.from_bytes(first[:8], "little")
    if length <= MAX_HEADER_BYTES and first[8:] in b"{ \t\r\n":
        if size < 8 + length:
            raise CheckpointError(f"{path} is truncated: it ends at byte {size}, in its header")
        if length == 0:
            raise CheckpointError(f"{path} was never finished: its header's length is still 0")
        return length
    if first.startswith(PICKLE_STARTS):
        raise PlanError(
            f"{path} is a pickle and not a safetensors file; if torch.save wrote it, give it a "
            "name that ends in .pt"
        )
    if first == b"version h":
        raise lfs_pointer(path)
    if first[8:] == b"{":
        raise CheckpointError(
            f"the header of {path} claims {length} bytes, past the limit of {MAX_HEADER_BYTES}"
        )
    raise PlanError(f"{path} is not a safetensors file: it starts with {brief(first)}")


def _is_text(value: object) -> bool:
    """Tell whether a value is a string that UTF-8 can hold, which half a surrogate pair is not."""
    return isinstance(value, str) and (
        value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value)
    )


def check_name(name: object, where: str) -> None:
    """Refuse what cannot be the name of a tensor in a safetensors file."""
    if not _is_text(name) or name == METADATA:
        raise PlanError(
            f"{where}: a tensor's name is text other than {METADATA}, not {brief(name)}"
        )


def checked_metadata(metadata: object, what: str) -> dict[str, str]:
    """Return a file's free-form notes."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping) or not all(map(_is_text, [*metadata, *metadata.values()])):
        raise PlanError(f"{what} must map text to text, not {brief(metadata)}")
    return dict(metadata)


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all([type(v) is int and 0 <= v < 2**63 for v in values])  # noqa: C419


def held_type(code: object, shape: Any, what: str) -> tuple[str, Shape]:
    """Check a type and a shape as a header gives them, and return them as an Entry has them."""
    if not isinstance(code, str) or code not in CODES:
        raise PlanError(f"{what} has the unknown dtype {brief(code)}; known are {', '.join(CODES)}")
    bits = CODES[code][0]
    if (
        not _are_counts(shape)
        or len(shape) > MAX_DIMS
        or math.prod([length or 1 for length in shape]) * bits > 8 * MAX_BYTES
    ):
        raise CheckpointError(
            f"{what} has the shape {brief(shape)}; a shape is up to {MAX_DIMS} whole numbers, "
            "of at most 2**60 bytes"
        )
    if bits < 8:
        if not shape or shape[-1] * bits % 8:
            raise PlanError(f"{what} is {code}{shape}, whose rows are not whole bytes; reshape it")
        shape = [*shape[:-1], shape[-1] * bits // 8]
    return _CODE_OF[code], tuple(shape)


def written_shape(code: str, shape: Shape) -> list[int]:
    """Return a shape as a header gives it."""
    bits = CODES[code][0]
    return list(shape) if bits >= 8 else [*shape[:-1], shape[-1] * 8 // bits]


def data_size(code: str, shape: Shape) -> int:
    """Return the size of a tensor's data."""
    return math.prod(shape) * max(CODES[code][0] // 8, 1)


def _entry(path: str, name: str, fields: object, base: int) -> Entry:
    check_name(name, path)
    what = f"{tensor_named(name)} in {path}"
    offsets: Any = fields.get("data_offsets") if isinstance(fields, dict) else None
    if not isinstance(fields, dict) or not _are_counts(offsets) or len(offsets) != 2:
        raise CheckpointError(f"{what} needs a dtype, a shape and two data_offsets")
    code, shape = held_type(fields.get("dtype"), fields.get("shape"), what)
    if offsets[1] - offsets[0] != data_size(code, shape):
        raise CheckpointError(
            f"{what} has {offsets[1] - offsets[0]} bytes, and {code}{fields['shape']} takes "
            f"{data_size(code, shape)}"
        )
    return Entry(code, shape, base + offsets[0], base + offsets[1])


def _check_extent(path: str, entries: dict[str, Entry], end: int, size: int | None) -> None:
    for name, entry in entries.items():
        if entry.start != end:
            fault = "leaves a gap after" if entry.start > end else "overlaps"
            raise CheckpointError(f"{tensor_named(name)} in {path} {fault} the data before it")
        end = entry.stop
        if size is not None and end > size:
            raise truncated(path, size, name, end)
    if size is not None and size > end:
        raise CheckpointError(f"{path} has {size - end} bytes after its last tensor")


def header_bytes(
    tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]
) -> tuple[bytearray, int]:
    """Return the header, without its length, and the size of the data, for (name, code, shape)s."""
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    text = bytearray(b"{")
    if metadata:
        text += f'"{METADATA}":{encode(metadata)},'.encode()
    end = 0
    for name, code, shape in tensors:
        start, end = end, end + data_size(code, shape)
        lengths = ",".join(map(str, written_shape(code, shape)))
        fields = f'"dtype":"{code}","shape":[{lengths}],"data_offsets":[{start},{end}]'
        text += f"{encode(name)}:{{{fields}}},".encode()
    text[max(len(text) - 1, 1) :] = b"}"
    text += b" " * (-len(text) % 8)  # so that the data is aligned for any type
    if len(text) > MAX_HEADER_BYTES:
        raise PlanError(
            f"a file's header would take {len(text)} bytes, and safetensors allows "
            f"{MAX_HEADER_BYTES}; spread the tensors over more ranks"
        )
    return text, end
