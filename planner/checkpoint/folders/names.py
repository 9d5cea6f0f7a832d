"""Find the files of a checkpoint, and keep the names that it lists inside its folder."""

import posixpath
import re
from typing import Any

from placements.errors import brief
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.storage.files import (
    can_name_a_file,
    is_file,
    is_url,
    listing,
    normal,
    opened,
    read_range,
    stamp_of,
    stays_inside,
)
from planner.errors import PlanError
from planner.files import parse_json

MANIFEST = "manifest.json"
MERGED = "model.safetensors"
INDEX_SUFFIX = ".index.json"
INDEX = MERGED + INDEX_SUFFIX
DCP_METADATA = ".metadata"  # of torch.distributed.checkpoint
MEGATRON_VALUES, MEGATRON_BACKENDS = "common.pt", "metadata.json"  # beside that, in torch_dist
CONFIG = "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUFFIX = ".safetensors"
FORMAT = "reshard-checkpoint"
RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")
MAX_JSON_BYTES = 2**30
_MOST_IN_LINE = 2**24

PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # or zip
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
PADDLE_SUFFIXES = (".pdparams", ".pdopt")
_PICKLES = (*TORCH_SUFFIXES, *PADDLE_SUFFIXES, ".distcp", ".pkl", ".metadata")
_NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(optim|optimizers?|extra_state|rng|random_states|scheduler|scaler|training_args"
    r"|train_state|common)(?![a-z])"
)


def rank_file(rank: int) -> str:
    """Return the name of a rank's file."""
    return f"rank-{rank:05d}{SUFFIX}"


def is_pickle(path: str) -> bool:
    """Tell whether a file is named as a pickle or, with no suffix of ours, starts as one."""
    if path.lower().endswith(_PICKLES):
        return True
    if path.endswith(SUFFIX) or not is_file(path):
        return False
    start = read_range(path, 0, 9)
    return start.startswith(PICKLE_STARTS) and start[4:] != b"\0\0\0\0{"


def has_manifest(folder: str) -> bool:
    """Tell whether a folder has our manifest, even a damaged one, rather than another tool's."""
    return starts_as(posixpath.join(folder, MANIFEST), FORMAT)


def starts_as(path: str, format_name: str) -> bool:
    """Tell whether there is a file that names one of our formats near its start."""
    return is_file(path) and format_name.encode() in read_range(path, 0, 2**12)


def is_trainers_extra(name: str) -> bool:
    """Tell whether a file's name says that it has what trainers save beside a model's weights."""
    return bool(_NOT_WEIGHTS.search(name)) and "model" not in name


def in_folder(folder: str, name: str) -> str:
    """Return the path of a file of a checkpoint's folder, unless a link leads out of the folder."""
    return inside(posixpath.join(folder, ""), name)


def inside(listed_in: str, name: object) -> str:
    """Return the path of a file that a manifest or an index names, if it is in the same folder."""
    folder = posixpath.dirname(listed_in)
    if not isinstance(name, str) or not can_name_a_file(name):
        raise PlanError(f"{listed_in} lists {brief(name)}, which is not a file name")
    path = posixpath.join(folder, name)
    if posixpath.isabs(name) or ".." in re.split(r"[/\\]", name) or not stays_inside(folder, path):
        raise PlanError(
            f"{listed_in} lists {brief(name)}, which leads outside its folder; "
            "put the file itself in the folder"
        )
    return normal(path) if is_url(path) else path


def read_json(path: str, budget: Budget, bulky: re.Pattern[bytes] | None = None) -> Any:
    """Return the contents of a manifest or an index, which can be far larger than a rules file.

    Where a line matches `bulky`, the value in its first group is left in the file, and stands as
    its offset and length, such as [1200, 85], for `read_json_at`.
    """
    text = bytearray()
    with file_errors(f"read {path}"), opened(path) as file:
        if (size := stamp_of(path).size) > MAX_JSON_BYTES:
            raise PlanError(f"{path} has {size} bytes, past the limit of {MAX_JSON_BYTES}")
        while line := file.readline(_MOST_IN_LINE):
            if bulky and (match := bulky.fullmatch(line)):
                place = file.tell() - len(line) + match.start(1), len(match[1])
                line = b"[%d, %d]" % place + line[match.end(1) :]
            budget.borrow(len(text) + len(line), path)
            text += line
    return _parsed(text, path, budget)


def read_json_at(path: str, offset: int, length: int, budget: Budget) -> Any:
    """Return a value that `read_json` left in its file."""
    text = read_range(path, min(offset, MAX_JSON_BYTES), min(length, _MOST_IN_LINE))
    return _parsed(text, path, budget)


def _parsed(text: bytes | bytearray, path: str, budget: Budget) -> Any:
    budget.borrow_to_parse(text, path)
    try:
        return parse_json(text, path)
    except PlanError as error:
        raise CheckpointError(str(error)) from None


def read_index(path: str, budget: Budget) -> dict[str, list[str]]:
    """Return the tensors that a Hugging Face index expects in each file."""
    document = read_json(path, budget)
    weights = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weights, dict):
        raise PlanError(f"{path} is not a safetensors index: it has no weight_map table")
    paths: dict[str, str] = {}
    found: dict[str, list[str]] = {}
    for tensor, name in weights.items():
        if not isinstance(name, str) or name not in paths:
            paths[name] = normal(inside(path, name))
        found.setdefault(paths[name], []).append(tensor)
    return dict(sorted(found.items()))


def files_beside(folder: str) -> dict[str, str]:
    """Return the path of each file in a folder by name, without links that lead out of it."""
    paths = {name: posixpath.join(folder, name) for name in listing(folder)}
    return {name: it for name, it in paths.items() if is_file(it) and stays_inside(folder, it)}
