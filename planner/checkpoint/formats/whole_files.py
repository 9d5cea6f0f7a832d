"""What files of whole tensors share, whether they are safetensors, torch's or Paddle's."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.errors import CheckpointError, missing_file, tensor_named
from planner.checkpoint.folders.names import read_index
from planner.checkpoint.storage.files import absolute, exists
from planner.errors import PlanError

_ONE_RANK = re.compile(r"rank[-_.]?[0-9]|(^|[._])(tp|pp)[0-9]+[._]|-model_states\.", re.IGNORECASE)
_RANK_FOLDER = re.compile(r"(\w+_)?rank[-_.]?[0-9_]+")
_ONLY_RANK = "world_size_1_rank_0."


def read_indexed(index: str, contents: Contents, add_file: Callable[[str], Iterable[str]]) -> None:
    """Describe the files that an index lists. `add_file` returns the names of a file's tensors."""
    for path, promised in read_index(index, contents.budget).items():
        if not exists(path):
            contents.missing.append(missing_file(path, promised))
        elif absent := set(promised).difference(add_file(path)):
            raise CheckpointError(
                f"{tensor_named(min(absent))} is not in {path}, as the index says"
            )


def refuse_one_rank(path: str) -> None:
    """Refuse to take a file's tensors as whole if its name says that it is one rank's."""
    folder, name = posixpath.split(absolute(path))
    if re.fullmatch(r"consolidated\.[0-9]+\.pth", name):  # Meta's small models have only number 00
        is_part = name != "consolidated.00.pth" or exists(f"{folder}/consolidated.01.pth")
    else:
        is_part = bool(_RANK_FOLDER.fullmatch(posixpath.basename(folder)) or _ONE_RANK.search(name))
    if is_part and _ONLY_RANK not in name:
        raise PlanError(
            f"the name of {path} says that it holds one rank's part, and it records no layout; "
            "give its folder, with --from if no file there records one, or rename it if it is whole"
        )
