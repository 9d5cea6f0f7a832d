"""Work out which rank each of another tool's files belongs to, from the files' names."""

from __future__ import annotations

import posixpath
import re
from typing import TYPE_CHECKING

from placements import ProcessMesh
from placements.errors import brief
from planner.checkpoint.folders.finding import unrecognised
from planner.checkpoint.folders.names import SUFFIX, is_trainers_extra
from planner.checkpoint.formats import FORMATS
from planner.checkpoint.storage.files import can_list, exists, is_folder, listing
from planner.checkpoint.storage.urls import is_url
from planner.errors import PlanError

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules

_NUMBER = "0*([0-9]{1,10})(?![0-9])"


def files_by_rank(path: str, rules: Rules, pattern: str | None) -> dict[int, list[str]]:
    """Return the files of each rank that has any.

    `pattern` is a path within the folder, with {rank} or {AXIS} for numbers and * for any text.
    """
    mesh = rules.mesh
    if not is_folder(path):
        if mesh.size == 1 and exists(path):
            return {mesh.rank_ids[0]: [path]}
        raise PlanError(f"--from describes a folder of per-rank files, and {path} is not a folder")
    if pattern is None:
        names = _tensor_files_in(path)
        ranks = _guessed(path, names, mesh)
    else:
        names, ranks = _matched(path, pattern, rules)
    found: dict[int, list[str]] = {}
    for name, rank in zip(names, ranks):
        file = posixpath.join(path, name)
        if rank not in mesh:
            raise PlanError(f"{file} is rank {rank}'s, and the mesh of --from is {mesh}")
        found.setdefault(rank, []).append(file)
    return dict(sorted(found.items()))


def _tensor_files_in(folder: str) -> list[str]:
    """Return the files in a folder, or failing that, those one level down. Safetensors go first."""
    names = listing(folder)
    below = [name for name in names if name[0] != "." and is_folder(posixpath.join(folder, name))]
    others = tuple(suffix for entry in FORMATS for suffix in entry.suffixes if suffix != SUFFIX)
    for suffixes in ((SUFFIX,), others):
        for folders in ([""], below):
            found = [
                posixpath.join(inner, name)
                for inner in folders
                for name in listing(posixpath.join(folder, inner))
                if name.endswith(suffixes) and (SUFFIX in suffixes or not is_trainers_extra(name))
            ]
            if found:
                return found
    raise unrecognised(folder)


def _rank_at(file: str, mesh: ProcessMesh, coords: dict[str, int]) -> int:
    position = 0
    for axis, size in zip(mesh.dim_names, mesh.shape):
        if coords.get(axis, 0) >= size:
            raise PlanError(f"{file} is at {axis}={coords[axis]}, and the mesh of --from is {mesh}")
        position = position * size + coords.get(axis, 0)
    return mesh.rank_ids[position]


def _rank_named(file: str, rules: Rules, numbers: dict[str, int]) -> int:
    """Return the rank at some coordinates. That on the experts' axis is the number of a group."""
    mesh, experts = rules.mesh, rules.experts
    if experts is None or not experts.axis_sizes.keys() & numbers.keys():
        return _rank_at(file, mesh, numbers)
    ((axis, size),) = experts.axis_sizes.items()
    for coordinate in range(size):
        rank = _rank_at(file, mesh, numbers | {axis: coordinate})
        if experts.group_of_rank(mesh, rank) == numbers[axis]:
            return rank
    raise PlanError(f"{file} is at {numbers}, and with the sizes of --from no rank is")


def _wide_axes(mesh: ProcessMesh) -> list[str]:
    return [axis for axis, size in zip(mesh.dim_names, mesh.shape) if size > 1]


def _labelled(names: list[str], label: str) -> list[int]:
    """Return the number after a word in each name, or nothing if some name has none."""
    pattern = re.compile(rf"(?<![a-z]){re.escape(label)}(?:[-_.]?rank)?[-_.=]?{_NUMBER}", re.I)
    matches = [pattern.findall(name) for name in names]
    return [int(found[0]) for found in matches] if all(len(m) == 1 for m in matches) else []


def _guessed(folder: str, names: list[str], mesh: ProcessMesh) -> list[int]:
    """Return each file's rank, by the first of these that all the names have:

    a number after each axis' name      model-tp1-pp0.safetensors
    a number after "rank"               model-rank-3-part-0.safetensors
    just one number that varies         consolidated.03.pth
    """
    if mesh.size == 1 == len(names):
        return [mesh.rank_ids[0]]
    # A number that never varies, as in model-tp4-rank0, is a size and no coordinate.
    by_axis = {axis: _labelled(names, axis) for axis in _wide_axes(mesh)}
    if by_axis and all(len(set(numbers)) > 1 for numbers in by_axis.values()):
        return [
            _rank_at(posixpath.join(folder, name), mesh, dict(zip(by_axis, coords)))
            for name, *coords in zip(names, *by_axis.values())
        ]
    rows = [[int(number) for number in re.findall(_NUMBER, name)] for name in names]
    varying = [column for column in zip(*rows) if len(set(column)) > 1]
    alike = len({re.sub("[0-9]+", "", name) for name in names}) == 1
    ranks = _labelled(names, "rank")
    if ranks and (len(varying) < 2 or all("part" in name for name in names)):
        return ranks
    if alike and len(varying) == 1:
        found = list(varying[0])
        one_to_size = set(range(1, mesh.size + 1))
        is_one_to_size = mesh.rank_ids == range(mesh.size) and set(found) == one_to_size
        is_one_of_n = all("-of-" in name for name in names) and 0 not in found
        if is_one_to_size or is_one_of_n:  # the files count from 1, and ranks from 0
            return [number - 1 for number in found]
        return found
    raise PlanError(
        f"cannot tell the rank of each of {brief(names)} in {folder}; give the names with "
        "--from-files, as in 'model-{rank}.safetensors' or 'mp_{tp}_{pp}/*.safetensors'"
    )


def _matched(folder: str, pattern: str, rules: Rules) -> tuple[list[str], list[int]]:
    mesh = rules.mesh
    if is_url(pattern):  # which is not shown, as it may have a password
        raise PlanError(f"--from-files names files inside {folder}, and is not a URL of its own")
    parts = re.split(r"\{([^{}:]*)(?::[^{}]*)?\}", pattern)
    fields = parts[1::2]
    by_axis = set(_wide_axes(mesh)) <= set(fields) <= set(mesh.dim_names)
    if not (fields == ["rank"] or by_axis) or len(set(fields)) < len(fields):
        raise PlanError(
            f"--from-files {brief(pattern)} needs {{rank}}, or each axis of the mesh {mesh} "
            "in braces, once"
        )
    if posixpath.isabs(pattern) or ".." in pattern.split("/") or pattern.count("*") > 3:
        raise PlanError(f"--from-files {brief(pattern)} must be inside {folder}, with at most 3 *")
    texts = [re.escape(text).replace(r"\*", "[^/]*?") for text in parts[::2]]
    regex = re.compile(f"(?<![0-9]){_NUMBER}".join(texts))
    names, ranks = [], []
    for name in _paths_below(folder, depth=pattern.count("/")):
        file = posixpath.join(folder, name)
        if match := regex.fullmatch(name):
            numbers = dict(zip(fields, map(int, match.groups())))
            names.append(name)
            ranks.append(_rank_named(file, rules, numbers) if by_axis else numbers["rank"])
    if not names:
        raise PlanError(f"no file in {folder} matches --from-files {brief(pattern)}")
    return names, ranks


def _paths_below(folder: str, depth: int) -> list[str]:
    """Return the paths within a folder that are so many folders down."""
    found = listing(folder)
    for _ in range(depth):
        inner = [it for it in found if can_list(posixpath.join(folder, it))]
        found = [f"{it}/{name}" for it in inner for name in listing(posixpath.join(folder, it))]
    return found
