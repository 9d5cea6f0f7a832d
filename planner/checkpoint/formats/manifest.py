"""manifest.json: each rank's file, and each tensor's layout and checksums."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from placements import Layout, parse_layout, parse_mesh
from placements.errors import brief
from placements.limits import MAX_RANK_ID
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.names import FORMAT, MAX_JSON_BYTES, inside, rank_file, read_json
from planner.checkpoint.formats.tensorfile import (
    check_name,
    checked_metadata,
    dtype_of,
    held_type,
    written_shape,
)
from planner.errors import PlanError, within
from planner.files import check_keys, check_version

FORMAT_VERSION = 1
FORMS_VERSION = 2  # only for stored forms, which a reader of version 1 could not follow
CHECKSUM = "xxh3-64"
_DIGITS = 16
_CHECKSUMS = re.compile("[0-9a-f]{16}(?: [0-9a-f]{16})*+")
# Version 2 lists an array on each line. Parsed all at once, those of a large model take gigabytes.
_ARRAY_LINE = re.compile(rb'  (\{"name": .*\]\}),?\r?\n')


class Tensor(NamedTuple):
    """A tensor of a checkpoint. `checksums` has one for each distinct shard, between spaces."""

    layout: Layout
    code: str
    checksums: str = ""


class Manifest(NamedTuple):
    """A manifest's contents. `files` has the path of each rank's file."""

    tensors: dict[str, Tensor]
    files: dict[int, str]
    metadata: dict[str, str]


def manifest_lines(
    tensors: Mapping[str, Tensor], ranks: Iterable[int], metadata: Mapping[str, str]
) -> Iterator[bytes]:
    """Yield a manifest a line at a time."""
    numbers: dict[tuple[Layout, str], int] = {}
    for layout, code, _ in tensors.values():
        numbers.setdefault((layout, code), len(numbers))
    layouts = (
        {
            "mesh": str(layout.mesh),
            "layout": str(layout),
            "dtype": code,
            "shape": written_shape(code, layout.shape),
        }
        for layout, code in numbers
    )
    entries = (
        f'{json.dumps(name)}: {{"layout": {numbers[layout, code]}, "checksums": "{checksums}"}}'
        for name, (layout, code, checksums) in tensors.items()
    )
    return section_lines(FORMAT_VERSION, metadata, ranks, ("layouts", layouts), entries)


def section_lines(
    version: int,
    metadata: Mapping[str, str],
    ranks: Iterable[int],
    listed: tuple[str, Iterable[object]],
    entries: Iterable[str],
) -> Iterator[bytes]:
    """Yield what both versions have: the files, one list, and the lines of the table of tensors."""
    head = {"format": FORMAT, "version": version, "checksum": CHECKSUM, "metadata": metadata}

    def text() -> Iterator[str]:
        yield json.dumps(head)[:-1]
        for key, brackets, lines in (
            ("files", "{}", (f'"{rank}": "{rank_file(rank)}"' for rank in ranks)),
            (listed[0], "[]", map(json.dumps, listed[1])),
            ("tensors", "{}", entries),
        ):
            yield f',\n"{key}": {brackets[0]}'
            yield from (f"{',' if n else ''}\n  {line}" for n, line in enumerate(lines))
            yield f"\n{brackets[1]}"
        yield "}\n"

    size = 0
    for line in map(str.encode, text()):
        if (size := size + len(line)) > MAX_JSON_BYTES:
            raise PlanError(f"the manifest would be past the limit of {MAX_JSON_BYTES} bytes")
        yield line


def manifest_document(path: str, budget: Budget) -> dict[str, Any]:
    """Read a manifest, and check what both versions have. Arrays may be left in the file."""
    document = read_json(path, budget, _ARRAY_LINE)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PlanError(
            f'{path} does not have "format": "{FORMAT}"; if another tool wrote these files, '
            "describe them with --from"
        )
    check_version(document.get("version"), f"{path}: checkpoint", FORMS_VERSION)
    listed = "layouts" if document["version"] == FORMAT_VERSION else "arrays"
    keys = ["format", "version", "checksum", "metadata", "files", listed, "tensors"]
    fields = check_keys(document, path, keys)
    if fields["checksum"] != CHECKSUM:
        raise PlanError(f"{path} has {brief(fields['checksum'])} checksums, not {CHECKSUM}")
    for key, kind in (("files", dict), (listed, list), ("tensors", dict)):
        if not isinstance(fields[key], kind):
            raise PlanError(f"{key} in {path} must be a {kind.__name__}, not {brief(fields[key])}")
    return {
        **fields,
        "files": {_rank(path, rank): inside(path, name) for rank, name in fields["files"].items()},
        "metadata": checked_metadata(fields["metadata"], f"metadata in {path}"),
    }


def read_manifest(path: str, fields: dict[str, Any]) -> Manifest:
    """Check a `manifest_document` of version 1, without opening the files that it lists."""
    files = fields["files"]
    layouts = [
        _layout(entry, f"layout {number} in {path}", files)
        for number, entry in enumerate(fields["layouts"])
    ]
    tensors = fields["tensors"]
    for name, entry in tensors.items():
        tensors[name] = _tensor(path, name, entry, layouts)
    return Manifest(tensors, files, fields["metadata"])


def _rank(path: str, text: str) -> int:
    if not re.fullmatch("0|[1-9][0-9]{0,9}", text) or int(text) > MAX_RANK_ID:
        raise PlanError(f"files in {path} has the key {brief(text)}, which is not a rank id")
    return int(text)


def _layout(entry: object, what: str, files: dict[int, str]) -> tuple[Layout, str, int]:
    """Return a layout, its type, and its number of distinct shards."""
    fields = check_keys(entry, what, ["mesh", "layout", "dtype", "shape"])
    code, shape = held_type(fields["dtype"], fields["shape"], what)
    with within(what):
        mesh = parse_mesh(fields["mesh"])
        layout = parse_layout(fields["layout"], mesh=mesh, shape=shape, dtype=dtype_of(code))
    if (absent := next((rank for rank in mesh.rank_ids if rank not in files), None)) is not None:
        raise CheckpointError(f"{what} is on rank {absent}, for which no file is listed")
    shards = 1
    for placement, size in zip(layout.placements, layout.mesh.shape):
        shards *= 1 if placement.is_replicated() else size
    return layout, code, shards


def _tensor(path: str, name: str, entry: Any, layouts: list[tuple[Layout, str, int]]) -> Tensor:
    check_name(name, path)
    what = f"{tensor_named(name)} in {path}"
    fields = check_keys(entry, what, ["layout", "checksums"])
    number, checksums = fields["layout"], fields["checksums"]
    if type(number) is not int or not 0 <= number < len(layouts):
        raise CheckpointError(f"{what} has layout {brief(number)}, and {len(layouts)} are listed")
    layout, code, shards = layouts[number]
    if not are_checksums(checksums, shards):
        raise CheckpointError(
            f"{what} needs {shards} checksums of {_DIGITS} digits, not {brief(checksums)}"
        )
    return Tensor(layout, code, checksums)


def are_checksums(text: object, count: int) -> bool:
    """Tell whether a value is that many checksums, with spaces between them."""
    if not isinstance(text, str) or len(text) != count * (_DIGITS + 1) - 1:
        return False
    return bool(_CHECKSUMS.fullmatch(text))
