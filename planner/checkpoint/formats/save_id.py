"""Tie each of our rank files to its manifest, so that a file from another save shows in its header.

A rank that loads a part of a shard cannot check that shard's checksum. So each file's metadata
has an id, which is worked out from the file's rank and all the checksums in the manifest. It has
nothing random in it, and the same input always gives the same bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.folders.file_notes import SAVE_ID, shared_metadata
from planner.checkpoint.formats.tensorfile import METADATA
from planner.checkpoint.storage.checksums import Checksum

_PLACEHOLDER = "0" * 16
_OFFSET = 8 + len(f'{{"{METADATA}":{{"{SAVE_ID}":"')  # the id is the header's first value


def save_digest(checksums: Iterable[str]) -> str:
    """Return one checksum of a manifest's checksums, in whatever order it lists them."""
    digest = Checksum()
    for text in sorted(checksums):
        digest.update(text.encode())
    return digest.hexdigest()


def _file_id(digest: str, rank: int) -> str:
    return Checksum(f"{digest} {rank}".encode()).hexdigest()


def with_room_for_id(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the metadata for a new rank file, whose id is known only once all data is written."""
    return {SAVE_ID: _PLACEHOLDER} | shared_metadata(metadata)


def id_of_rank(digest: str, rank: int) -> tuple[int, bytes]:
    """Return where a rank's id goes in its file, and the id."""
    return _OFFSET, _file_id(digest, rank).encode()


def check_id(path: str, metadata: Mapping[str, str], digest: str, rank: int) -> bool:
    """Refuse a file with the wrong id. Tell whether it has one: if not, only its data can show."""
    if SAVE_ID not in metadata:
        return False
    if metadata[SAVE_ID] != _file_id(digest, rank):
        raise CheckpointError(
            f"{path} does not go with the checksums in its manifest: it is from another save or "
            f"another rank than {rank}, or the manifest was changed"
        )
    return True
