"""What files say of themselves: that they are one of several, or where their shards belong."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping

from placements import Layout
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.storage.files import exists, listing
from planner.errors import PlanError
from planner.files import parse_json

# torch's HuggingFaceStorageWriter records here where each shard of a file starts.
_OFFSETS = "DCP_SHARDING_INFO"
SAVE_ID = "reshard_save_id"  # see save_id.py
_OF_ONE_FILE = (_OFFSETS, "DCP_VERSION", SAVE_ID)
_NUMBERED = re.compile(r"(?<![0-9])([0-9]{1,9})-of-([0-9]{1,9})(?![0-9])")
_TORCH_RANK = re.compile(r"shard-([0-9]+)-(?=model-[0-9]+-of-)")


def missing_numbered(paths: Iterable[str]) -> str:
    """Say which file is lacking among names such as model-00001-of-00004, or return "".

    >>> missing_numbered(["m-01-of-03.st", "m-03-of-03.st"])
    'm-01-of-03.st is one of 3 files, and only 2 of them are given: m-02-of-03.st is missing'
    """
    sets: dict[tuple[str, int], dict[int, str]] = {}
    for path in paths:
        name = _TORCH_RANK.sub("", posixpath.basename(path))
        if match := _NUMBERED.search(name):
            # Other numbers in a name may be its rank, so they do not start another set.
            sets.setdefault((re.sub("[0-9]+", "", name), int(match[2])), {})[int(match[1])] = path
    for (_, count), found in sets.items():
        if len(found) < count:
            path = found[min(found)]
            folder, name = posixpath.split(path)
            lost = next(n for n in range(1, count + 1) if n not in found)
            digits = _NUMBERED.findall(name)[0][0]
            other = name.replace(f"{digits}-of-", f"{lost:0{len(digits)}d}-of-", 1)
            if exists(posixpath.join(folder, other)):
                return f"{path} is one of {count} files, and the others are left out"
            return (
                f"{path} is one of {count} files, and only {len(found)} of them "
                f"{'is' if len(found) == 1 else 'are'} given: {other} is missing"
            )
    return ""


def shared_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a file's notes, without those that would be false of any other file."""
    return {key: value for key, value in metadata.items() if key not in _OF_ONE_FILE}


def recorded_offsets(path: str, metadata: Mapping[str, str]) -> dict[str, list[int]]:
    """Return where each shard of a file starts in its whole tensor, if the file says."""
    if _OFFSETS not in metadata:
        return {}
    try:
        table = parse_json(metadata[_OFFSETS], _OFFSETS)
        return {name: [int(n) for n in entry["saved_offsets"]] for name, entry in table.items()}
    except (PlanError, AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise CheckpointError(f"{_OFFSETS} in {path} is not a table of saved_offsets") from None


def check_whole_tensors(path: str, metadata: Mapping[str, str]) -> None:
    """Refuse a file that is about to be read as whole tensors, and says that it holds shards."""
    folder, name = posixpath.split(path)
    offsets = recorded_offsets(path, metadata)
    shard = next((tensor for tensor, start in offsets.items() if any(start)), None)
    if shard is not None:
        reason = f"{_OFFSETS} puts its {tensor_named(shard)} at {offsets[shard]}"
    elif offsets and (own := _TORCH_RANK.match(name)):
        ranks = {int(it[1]) for it in map(_TORCH_RANK.match, listing(folder)) if it}
        if ranks == {1}:
            return
        reason = f"it is shard {int(own[1])} of at least {max(ranks)}"
    else:
        return
    raise CheckpointError(
        f"{path} holds only one rank's shards: {reason}; give its folder, {folder or '.'}"
    )


def check_offset(name: str, layout: Layout, rank: int, path: str, start: list[int]) -> None:
    """Refuse a layout that puts a rank's shard elsewhere than its file records."""
    owned = layout.owned(rank)
    if 0 in layout.local_shape(rank):
        return
    by_rules = [runs[0][0] for runs in owned]
    in_pieces = any(len(runs) > 1 for runs in owned)
    if by_rules != start or in_pieces:
        more = " and on, in pieces" if in_pieces else ""
        raise CheckpointError(
            f"{tensor_named(name)} in {path} is one block that starts at {start}, by the file's "
            f"{_OFFSETS}, and --from ({layout} on mesh {layout.mesh}) puts it at {by_rules}"
            f"{more}; these are not the rules that it was saved by"
        )
