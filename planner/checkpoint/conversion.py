"""Convert or check a checkpoint in one process, within a memory limit."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from placements import Layout, ProcessMesh
from planner.checkpoint.budget import DEFAULT_MAX_MEMORY, PER_SHARD, Budget
from planner.checkpoint.descriptors import Outputs
from planner.checkpoint.errors import file_errors, tensor_named
from planner.checkpoint.input_files import (
    MANIFEST,
    MERGED,
    PathLike,
    config_beside,
    has_manifest,
    path_text,
    rank_file,
)
from planner.checkpoint.manifest import Tensor, write_manifest
from planner.checkpoint.rank_files import open_described
from planner.checkpoint.source import Source, open_source
from planner.checkpoint.staging import Staging, check_apart
from planner.checkpoint.streaming import Progress, Stream
from planner.checkpoint.targets import (
    Layouts,
    RulesLike,
    as_rules,
    check_packing,
    in_file_order,
    layouts_for,
    start_file,
)
from planner.checkpoint.wholeness import check_source
from planner.errors import PlanError
from planner.units import parse_bytes

if TYPE_CHECKING:
    from planner.model.rules import Rules

MAX_FILES = 2**17


@dataclass(frozen=True)
class Summary:
    """What was written or checked. `nbytes` counts each tensor once, whatever its replicas.

    `unchecked` says what could not be compared with the model's config, and is "" if all could.
    """

    tensors: int
    files: int
    nbytes: int
    checksums: bool
    unchecked: str = field(default="", compare=False)


def convert(
    path: PathLike,
    out: PathLike,
    *,
    to: Layouts | None = None,
    merge: bool = False,
    source: RulesLike | None = None,
    source_files: str | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    force: bool = False,
    progress: Progress | None = None,
    allow_partial: bool = False,
) -> Summary:
    """Write a checkpoint to the folder `out`: a file a rank as `to` says, or one with `merge`.

    `source` and `source_files` describe another tool's per-rank files. `progress` is called with
    the bytes done and the total. Files that hold only a part of their model need `allow_partial`.
    """
    path, out = path_text(path), path_text(out)
    if merge == (to is not None):
        raise PlanError("give either --to (to=) with the new layouts or --merge (merge=True)")
    wanted = to if to is None or isinstance(to, Mapping) else as_rules(to, path)
    stored, described_by = _open(path, source, source_files, max_memory)
    unchecked = check_source(
        path, stored, to=wanted, described_by=described_by, allow_partial=allow_partial
    )
    # transformers 4 opens only a file that says whose format it has.
    metadata = {"format": "pt"} | stored.metadata if merge else stored.metadata
    if wanted is None:
        layouts, ranks = _merged_layouts(stored), [0]
    else:
        layouts = layouts_for(wanted, stored.tensors, path)
        meshes = {layout.mesh for layout in layouts.values()}
        ranks = _ranks(meshes if isinstance(wanted, Mapping) else {wanted.mesh})
    tensors = {}
    for name in in_file_order(stored.tensors):
        if name not in layouts:
            raise PlanError(f"{tensor_named(name)} in {path} has no layout to go to")
        stored.budget.keep(PER_SHARD // 2 * layouts[name].mesh.size, "the table of checksums")
        tensors[name] = Tensor(layouts[name], stored.tensors[name].code)
    stream = Stream(stored, len(ranks), progress)
    for name, tensor in tensors.items():
        stream.reserve(name, tensor.layout)

    with file_errors(f"write {out}"):
        check_apart(out, path, stored.inputs.paths)
        with closing(Staging(out, force=force)) as staging:
            paths = {
                r: os.path.join(staging.path, MERGED if merge else rank_file(r)) for r in ranks
            }
            if config := config_beside(path):
                _copy_file(config, staging.path)
            with closing(Outputs()) as outputs, closing(stored.inputs):
                for rank, file in paths.items():
                    start_file(outputs, file, rank, tensors.items(), metadata)
                for name, (layout, code, _) in tensors.items():
                    tensors[name] = Tensor(layout, code, stream.copy(name, layout, outputs, paths))
                stored.inputs.check_unchanged()
                outputs.finish()
            if not merge:
                write_manifest(os.path.join(staging.path, MANIFEST), tensors, ranks, metadata)
            staging.commit()
    return Summary(len(tensors), len(ranks), stream.total, not merge, unchecked)


def verify(
    path: PathLike,
    *,
    source: RulesLike | None = None,
    source_files: str | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    allow_partial: bool = False,
) -> Summary:
    """Make every check that `convert` makes of its input. A failure raises CheckpointError."""
    stored, described_by = _open(path := path_text(path), source, source_files, max_memory)
    unchecked = check_source(path, stored, described_by=described_by, allow_partial=allow_partial)
    stream = Stream(stored, 1, progress)
    with closing(stored.inputs):
        for name in stored.tensors:
            for _ in stream.read(name, assemble=False):
                pass
        stored.inputs.check_unchanged()
    checksums = any(tensor.checksums for tensor in stored.tensors.values())
    return Summary(
        len(stored.tensors), len(stored.inputs.paths), stream.total, checksums, unchecked
    )


def _open(
    path: str, rules: RulesLike | None, files: str | None, max_memory: int | str
) -> tuple[Source, Rules | None]:
    """Return the checkpoint, and the rules that its whole shapes come from, if any."""
    budget = Budget(parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory)
    described_by = None
    if rules is None and files is not None:
        raise PlanError("--from-files needs --from, with the rules that the files follow")
    if rules is not None and not has_manifest(path):
        stored = open_described(path, described_by := as_rules(rules, path), files, budget)
    else:
        stored = open_source(path, budget)
        stored.attach_all()
        if rules is not None:
            _check_agreement(stored, rules, path)
    for name, (layout, code, _) in stored.tensors.items():
        check_packing(name, code, layout)
    return stored, described_by


def _check_agreement(stored: Source, rules: RulesLike, path: str) -> None:
    equivalent = cache(Layout.equivalent)
    for name, layout in layouts_for(as_rules(rules, path), stored.tensors, path).items():
        if not equivalent(layout, have := stored.tensors[name].layout):
            raise PlanError(
                f"the manifest in {path} has {tensor_named(name)} as {have} on mesh {have.mesh}, "
                f"and --from says {layout} on mesh {layout.mesh}; leave --from out"
            )


def _merged_layouts(stored: Source) -> dict[str, Layout]:
    mesh = ProcessMesh([0])
    whole = cache(lambda layout: Layout(mesh, shape=layout.shape, dtype=layout.dtype))
    return {name: whole(tensor.layout) for name, tensor in stored.tensors.items()}


def _ranks(meshes: set[ProcessMesh]) -> list[int]:
    ranks: set[int] = set()
    for mesh in meshes:
        ranks.update(mesh.rank_ids[: MAX_FILES + 1])
        if len(ranks) > MAX_FILES:
            raise PlanError(f"a checkpoint has at most {MAX_FILES} ranks, with a file for each")
    return sorted(ranks)


def _copy_file(path: str, folder: str) -> None:
    with open(path, "rb") as old, open(os.path.join(folder, os.path.basename(path)), "xb") as new:
        shutil.copyfileobj(old, new)
        new.flush()
        os.fsync(new.fileno())
