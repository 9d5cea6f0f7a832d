"""Find the files of a checkpoint, and keep the names that it lists inside its folder."""

import os
import re
from pathlib import Path
from typing import Any

from placements.errors import brief
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.tensorfile import PICKLE_STARTS, open_regular
from planner.errors import PlanError
from planner.files import check_local, parse_json

PathLike = str | os.PathLike[str]

MANIFEST = "manifest.json"
MERGED = "model.safetensors"
CONFIG = "config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUFFIX = ".safetensors"
FORMAT = "reshard-checkpoint"
RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")
MAX_JSON_BYTES = 2**30
_MOST_IN_LINE = 2**24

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


def path_text(path: object) -> str:
    """Return a path argument as a string that the operating system accepts."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not _can_name_a_file(text):
        raise PlanError(f"expected the path of a file or folder, not {brief(path)}")
    check_local(text)
    return text


def _can_name_a_file(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def is_pickle(path: str) -> bool:
    """Tell whether a file is named as a pickle or, with no suffix of ours, starts as one."""
    if path.lower().endswith(_PICKLES):
        return True
    if path.endswith(SUFFIX) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    return start.startswith(PICKLE_STARTS) and start[4:] != b"\0\0\0\0{"


def listing(folder: str) -> list[str]:
    """Return the names in a folder, in order, without the `._` files that macOS adds."""
    with file_errors(f"read {folder}"):
        return sorted(name for name in os.listdir(folder) if not name.startswith("._"))


def has_manifest(folder: str) -> bool:
    """Tell whether a folder has our manifest, even a damaged one, rather than another tool's."""
    return starts_as(os.path.join(folder, MANIFEST), FORMAT)


def starts_as(path: str, format_name: str) -> bool:
    """Tell whether there is a file that names one of our formats near its start."""
    if not os.path.isfile(path):
        return False
    with file_errors(f"read {path}"), open(path, "rb") as file:
        return format_name.encode() in file.read(2**12)


def is_trainers_extra(name: str) -> bool:
    """Tell whether a file's name says that it has what trainers save beside a model's weights."""
    return bool(_NOT_WEIGHTS.search(name)) and "model" not in name


def in_folder(folder: str, name: str) -> str:
    """Return the path of a file of a checkpoint's folder, unless a link leads out of the folder."""
    return inside(os.path.join(folder, ""), name)


def inside(listed_in: str, name: object) -> str:
    """Return the path of a file that a manifest or an index names, if it is in the same folder."""
    folder = os.path.dirname(listed_in)
    if not isinstance(name, str) or not _can_name_a_file(name):
        raise PlanError(f"{listed_in} lists {brief(name)}, which is not a file name")
    path = os.path.join(folder, name)
    if os.path.isabs(name) or ".." in re.split(r"[/\\]", name) or not stays_inside(folder, path):
        raise PlanError(
            f"{listed_in} lists {brief(name)}, which leads outside its folder; "
            "put the file itself in the folder"
        )
    return path


def stays_inside(folder: str, path: str) -> bool:
    """Tell whether a path is in a folder, or in its Hugging Face cache, once links are followed."""
    home, target = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    # In a Hugging Face cache, REPO/snapshots/REVISION/NAME is a link to REPO/blobs/HASH.
    blobs = [above.parent / "blobs" for above in home.parents if above.name == "snapshots"]
    if target.is_relative_to(home) or target.parent in blobs:
        return True
    # That may link on to CACHE/blobs/XX/HASH, which all the repositories of the cache share.
    if not os.path.islink(path):
        return False
    step = Path(os.path.realpath(Path(path).parent.joinpath(os.readlink(path)).parent))
    return step in blobs and target.is_relative_to(step.parent.parent / "blobs")


def read_json(path: str, budget: Budget, bulky: re.Pattern[bytes] | None = None) -> Any:
    """Return the contents of a manifest or an index, which can be far larger than a rules file.

    Where a line matches `bulky`, the value in its first group is left in the file, and stands as
    its offset and length, such as [1200, 85], for `read_json_at`.
    """
    text = bytearray()
    with file_errors(f"read {path}"), open(open_regular(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_JSON_BYTES:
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
    with file_errors(f"read {path}"), open(open_regular(path), "rb") as file:
        file.seek(min(offset, MAX_JSON_BYTES))
        return _parsed(file.read(min(length, _MOST_IN_LINE)), path, budget)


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
            paths[name] = os.path.normpath(inside(path, name))
        found.setdefault(paths[name], []).append(tensor)
    return dict(sorted(found.items()))


def files_beside(folder: str) -> dict[str, str]:
    """Return the path of each file in a folder by name, without links that lead out of it."""
    paths = {name: os.path.join(folder, name) for name in listing(folder or os.curdir)}
    return {
        name: it for name, it in paths.items() if os.path.isfile(it) and stays_inside(folder, it)
    }
