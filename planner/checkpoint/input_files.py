"""Tell what kind of checkpoint a path is, and keep the names that it lists inside its folder."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from placements.errors import brief
from planner.checkpoint.budget import Budget
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.pickles import pickle_error
from planner.checkpoint.pieces import is_torch_rank_file, missing_numbered, torch_folder_advice
from planner.checkpoint.tensorfile import open_regular
from planner.errors import PlanError
from planner.files import parse_json

PathLike = str | os.PathLike[str]

MANIFEST = "manifest.json"
MERGED = "model.safetensors"
SUFFIX = ".safetensors"
FORMAT = "reshard-checkpoint"
RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")
MAX_JSON_BYTES = 2**30

_INDEX = SUFFIX + ".index.json"
_PICKLES = (".distcp", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pdparams", ".pdopt", ".metadata")
_ONE_OF_SEVERAL = re.compile(r"rank[-_.]?[0-9]|[0-9]-of-(?!0*1\.)[0-9]", re.IGNORECASE)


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


def refuse_pickle(path: str) -> None:
    """Refuse a file whose name says that it is a pickle, without opening it."""
    if path.lower().endswith(_PICKLES):
        raise pickle_error(path)


def listing(folder: str) -> list[str]:
    """Return the names in a folder, in order, without the `._` files that macOS adds."""
    with file_errors(f"read {folder}"):
        return sorted(name for name in os.listdir(folder) if not name.startswith("._"))


def has_manifest(folder: str) -> bool:
    """Tell whether a folder has our manifest, even a damaged one, rather than another tool's."""
    path = os.path.join(folder, MANIFEST)
    if not os.path.isfile(path):
        return False
    with file_errors(f"read {path}"), open(path, "rb") as file:
        return FORMAT.encode() in file.read(2**12)


def find(path: str) -> tuple[Literal["manifest", "index", "file"], str]:
    """Return the kind of a checkpoint, and the file at which to start reading it."""
    if not os.path.isdir(path):
        with file_errors(f"read {path}"):
            os.stat(path)
        refuse_pickle(path)
        if os.path.basename(path) == MANIFEST:
            return "manifest", path
        folder, name = os.path.split(path)
        if RANK_FILE.fullmatch(name) and has_manifest(folder):
            raise PlanError(
                f"{path} holds only one rank's shards; give its folder, {folder or os.curdir}"
            )
        return "index" if path.endswith(".json") else "file", path
    names = listing(path)
    if has_manifest(path) or (MANIFEST in names and any(map(RANK_FILE.fullmatch, names))):
        return "manifest", os.path.join(path, MANIFEST)
    if MERGED in names:  # transformers also prefers this to an index
        return "file", os.path.join(path, MERGED)
    indexes = [name for name in names if name.endswith(_INDEX)]
    files = [name for name in names if name.endswith(SUFFIX)]
    if len(indexes) > 1:
        raise PlanError(f"{path} has several indexes, {brief(indexes)}; give the path of one")
    if indexes:
        return "index", os.path.join(path, indexes[0])
    if len(files) == 1 and not _ONE_OF_SEVERAL.search(files[0]):
        return "file", os.path.join(path, files[0])
    if lacking := missing_numbered(os.path.join(path, name) for name in files):
        raise CheckpointError(f"{lacking}, and so is the index")
    if any(map(is_torch_rank_file, files)):
        raise PlanError(
            f"{path} holds a file for each of torch's ranks; {torch_folder_advice(path)}"
        )
    if files:
        raise PlanError(
            f"{path} has {brief(files)} but no {MANIFEST} or index, so it is not a finished "
            "checkpoint; if these are another tool's per-rank files, describe them with --from, "
            f"and if they are the parts of one model, fetch its {MERGED}.index.json"
        )
    raise nothing_to_read(path)


def nothing_to_read(folder: str) -> PlanError:
    """Return the error for a folder without safetensors files."""
    # A trainer's folder also has optimizer.pt and training_args.bin, which are not the weights.
    for name in sorted(listing(folder), key=lambda name: "model" not in name):
        if name.lower().endswith(_PICKLES):
            return pickle_error(os.path.join(folder, name))
    if "latest" in listing(folder):
        return PlanError(
            f"{folder} looks like DeepSpeed's checkpoint, whose files are pickles and are never "
            "read; first join its ranks with the zero_to_fp32.py that DeepSpeed wrote there"
        )
    return PlanError(f"{folder} holds no checkpoint: no {MANIFEST}, index or {SUFFIX} file")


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
    refuse_pickle(path)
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


def config_beside(path: str) -> str | None:
    """Return the model's config.json, from which rules take their heads and layers."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    config = os.path.join(folder, "config.json")
    return config if os.path.isfile(config) and _stays(folder, config) else None
