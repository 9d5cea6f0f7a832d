"""Find the files of a checkpoint, and keep the names that it lists inside its folder."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from placements.errors import brief
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.pieces import missing_numbered
from planner.checkpoint.tensorfile import PICKLE_STARTS, open_regular
from planner.errors import PlanError
from planner.files import parse_json

PathLike = str | os.PathLike[str]

MANIFEST = "manifest.json"
MERGED = "model.safetensors"
CONFIG = "config.json"
SUFFIX = ".safetensors"
FORMAT = "reshard-checkpoint"
RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")
MAX_JSON_BYTES = 2**30

_INDEX = SUFFIX + ".index.json"
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
PADDLE_SUFFIXES = (".pdparams", ".pdopt")
_PICKLES = (*TORCH_SUFFIXES, *PADDLE_SUFFIXES, ".distcp", ".pkl", ".metadata")
_ONE_OF_SEVERAL = re.compile(
    r"rank[-_.]?[0-9]|^shard-[0-9]+-model-|[0-9]-of-(?!0*1\.)[0-9]", re.IGNORECASE
)


def rank_file(rank: int) -> str:
    """Return the name of a rank's file."""
    return f"rank-{rank:05d}{SUFFIX}"


def path_text(path: object) -> str:
    """Return a path argument as a string that the operating system accepts."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not _can_name_a_file(text):
        raise PlanError(f"expected the path of a file or folder, not {brief(path)}")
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


def first_safetensors(folder: str, names: list[str]) -> str | None:
    """Return the file or the index of a folder's whole tensors, if it has one."""
    if MERGED in names:  # transformers also prefers this to an index
        return os.path.join(folder, MERGED)
    indexes = [name for name in names if name.endswith(_INDEX)]
    files = [name for name in names if name.endswith(SUFFIX)]
    if len(indexes) > 1:
        raise PlanError(f"{folder} has several indexes, {brief(indexes)}; give the path of one")
    if indexes or (len(files) == 1 and not _ONE_OF_SEVERAL.search(files[0])):
        return os.path.join(folder, (indexes or files)[0])
    return None


def find(path: str) -> tuple[Literal["manifest", "index", "file"], str]:
    """Return the file at which to start reading safetensors, or else the path, and its kind."""
    folder, name = os.path.split(path)
    if os.path.isdir(path):
        if has_manifest(path):
            return "manifest", os.path.join(path, MANIFEST)
        path = first_safetensors(path, listing(path)) or path
    elif name == MANIFEST:
        return "manifest", path
    elif RANK_FILE.fullmatch(name) and has_manifest(folder):
        raise PlanError(
            f"{path} holds only one rank's shards; give its folder, {folder or os.curdir}"
        )
    return "index" if path.endswith(".json") else "file", path


def unrecognised(path: str) -> PlanError:
    """Return the error for a path that no format accepts."""
    if not os.path.isdir(path):
        return PlanError(f"{path} is not a checkpoint by itself; give the folder that it is in")
    names = listing(path)
    files = [name for name in names if name.endswith(SUFFIX)]
    if lacking := missing_numbered(os.path.join(path, name) for name in files):
        return CheckpointError(f"{lacking}, and so is the index")
    if files:
        return PlanError(
            f"{path} has {brief(files)} but no {MANIFEST} or index, so it is not a finished "
            "checkpoint; if these are another tool's per-rank files, describe them with --from, "
            f"and if they are the parts of one model, fetch its {MERGED}.index.json"
        )
    if pickles := [name for name in names if name.lower().endswith(_PICKLES)]:
        return PlanError(
            f"{path} has {brief(pickles)}, which are not a whole checkpoint of any known format; "
            "give the one file to read, or describe per-rank files with --from"
        )
    return PlanError(f"{path} holds no checkpoint: no {MANIFEST}, index or file of tensors")


def inside(listed_in: str, name: object) -> str:
    """Return the path of a file that a manifest or an index names, if it is in the same folder."""
    folder = os.path.dirname(listed_in)
    if not isinstance(name, str) or not _can_name_a_file(name):
        raise PlanError(f"{listed_in} lists {brief(name)}, which is not a file name")
    path = os.path.join(folder, name)
    if os.path.isabs(name) or ".." in re.split(r"[/\\]", name) or not _stays(folder, path):
        raise PlanError(
            f"{listed_in} lists {brief(name)}, which leads outside its folder; "
            "put the file itself in the folder"
        )
    return path


def _stays(folder: str, path: str) -> bool:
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


def read_json(path: str, budget: Budget) -> Any:
    """Return the contents of a manifest or an index, which can be far larger than a rules file."""
    with file_errors(f"read {path}"), open(open_regular(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_JSON_BYTES:
            raise PlanError(f"{path} has {size} bytes, past the limit of {MAX_JSON_BYTES}")
        budget.borrow(size, path)
        text = file.read()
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
    return {name: it for name, it in paths.items() if os.path.isfile(it) and _stays(folder, it)}


def model_folder(path: str) -> str:
    """Return the folder that has a checkpoint's config.json and tokenizer, or else its own.

    verl keeps them in `huggingface` below its files, and they are above DeepSpeed's step folder.
    """
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    choices = [folder, os.path.join(folder, "huggingface")]
    if os.path.basename(os.path.abspath(folder)).startswith("global_step"):
        choices.append(os.path.dirname(os.path.abspath(folder)))
    return next((it for it in choices if os.path.isfile(os.path.join(it, CONFIG))), folder)


def config_beside(path: str) -> str | None:
    """Return the model's config.json, from which rules take their heads and layers."""
    config = os.path.join(folder := model_folder(path), CONFIG)
    return config if os.path.isfile(config) and _stays(folder, config) else None
