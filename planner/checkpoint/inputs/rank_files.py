"""Open another tool's per-rank files, whose layouts come from rules."""

from __future__ import annotations

import contextlib
import copy
import itertools
from array import array
from collections.abc import Collection, Iterator
from functools import cache
from typing import TYPE_CHECKING

from placements import Layout
from placements.regions import Shape
from planner.checkpoint.budget import PER_SHARD, PER_TENSOR, Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_complete
from planner.checkpoint.chunks.laid_out import LaidOut, type_text, wrong_shard
from planner.checkpoint.chunks.reading import located
from planner.checkpoint.chunks.source import note_steps
from planner.checkpoint.chunks.table import Chunk
from planner.checkpoint.errors import CheckpointError, absent_shard, file_errors, tensor_named
from planner.checkpoint.folders.file_notes import check_offset, recorded_offsets
from planner.checkpoint.folders.names import SUFFIX, is_pickle
from planner.checkpoint.folders.rank_names import files_by_rank
from planner.checkpoint.formats import FORMATS
from planner.checkpoint.formats.tensorfile import dtype_of, read_header
from planner.checkpoint.storage.checksums import PER_STRETCH
from planner.errors import PlanError
from planner.model.rules.quantised import check_not_packed
from planner.model.stored.whole_shapes import HeldArray, WholeShapes

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules

_FIELDS = 4  # rank, file, offset, kind
Kind = tuple[str, Shape, Shape | None]


class RankArrays:
    """The arrays in each rank's files, whatever their format.

    There can be millions, so `shards` has just four integers for each array of a name: its rank,
    its file's number, its offset, and an index into `kinds`, which has each distinct type, shape
    and strides. A matrix at byte 128 of the files of two ranks gives:

        shards = {"w": [0, 0, 128, 0,  1, 1, 128, 0]}      kinds = [("F32", (2, 6), None)]

    `with_offsets` has the rank and the number of each file that records where its shards belong.
    """

    def __init__(self, path: str, rules: Rules, pattern: str | None, budget: Budget) -> None:
        self.contents = Contents(budget)
        self.contents.parallelism = f"mesh {rules.mesh}, by --from"
        self.files = files_by_rank(path, rules, pattern)
        self.shards: dict[str, array[int]] = {}
        self.with_offsets: list[tuple[int, int]] = []
        self._kinds: dict[Kind, int] = {}
        for rank, paths in self.files.items():
            for file in paths:
                self._add(rank, file, _read_file(file, budget))
        self.kinds = list(self._kinds)
        _check_ranks(path, rules, self)

    def _add(self, rank: int, path: str, held: Contents) -> None:
        contents = self.contents
        each = 2 * PER_SHARD + (PER_STRETCH if held.inputs.checksums else 0)
        contents.budget.keep(each * len(held.tensors), "the checkpoint's table of shards")
        file = contents.add_file(path, held.inputs.stamp(0) if held.inputs.paths else None)
        if checksums := held.inputs.checksums.get(0):
            contents.inputs.checksums[file] = checksums
        contents.format, contents.transposed = f"{held.format}, a file a rank", held.transposed
        contents.add_metadata(path, held.metadata)
        if recorded_offsets(path, held.metadata):
            self.with_offsets.append((rank, file))
        for name, value in held.values.items():
            contents.add_value(name, value)
        contents.args = contents.args or held.args
        contents.unkept = list(dict.fromkeys(contents.unkept + held.unkept))
        with contextlib.closing(held.inputs):
            note_steps(held, copies=1)
            for name, (step, _) in held.steps.items():
                contents.add_step(name, step, path)
            for name, stored in (dict(zip(held.tensors, held.tensors)) | held.aliases).items():
                found, chunks = self.shards.setdefault(name, array("q")), held.tensors[stored]
                if found and found[-_FIELDS] == rank:
                    other = contents.inputs.paths[found[-_FIELDS + 1]]
                    raise PlanError(
                        f"{tensor_named(name)} is in both {other} and {path}, which are taken for "
                        f"rank {rank}'s; choose with --from-files"
                    )
                chunk = located(held, stored, next(iter(chunks), Chunk(0, 0, (), ())))
                kind = chunks.code, chunks.shape, chunk.strides
                found.extend(
                    [rank, file, chunk.offset, self._kinds.setdefault(kind, len(self._kinds))]
                )

    def by_rank(self) -> dict[int, dict[str, tuple[str, list[Chunk]]]]:
        """Return the type of each rank's arrays, and the one chunk of each."""
        count = sum(map(len, self.shards.values())) // _FIELDS
        self.contents.budget.borrow(PER_TENSOR * count, "the table of the ranks' arrays")
        found: dict[int, dict[str, tuple[str, list[Chunk]]]] = {rank: {} for rank in self.files}
        for name, fields in self.shards.items():
            for rank, file, offset, kind in zip(*[iter(fields)] * _FIELDS):
                code, shape, strides = self.kinds[kind]
                found[rank][name] = code, [Chunk(file, offset, (0,) * len(shape), shape, strides)]
        return found

    def as_shards(self) -> Iterator[HeldArray]:
        """Yield the arrays of each name, as the shards of the tensor of that name."""
        paths = self.contents.inputs.paths
        for name, found in self.shards.items():
            held = [self.kinds[kind] for kind in found[3::_FIELDS]]
            first_code, first_shape, _ = held[0]
            for (code, shape, _), file in zip(held, found[1::_FIELDS]):
                if code != first_code or len(shape) != len(first_shape):
                    raise CheckpointError(
                        f"{tensor_named(name)} is {type_text(first_code, first_shape)} in "
                        f"{paths[found[1]]} but {type_text(code, shape)} in {paths[file]}"
                    )
            yield HeldArray("", None, [(name,)], dtype_of(first_code), [it[1] for it in held])


def _read_file(path: str, budget: Budget) -> Contents:
    """Describe one file. Its table is soon freed, so it is charged to a copy of the budget."""
    readable = [entry for entry in FORMATS if entry.suffixes]
    held = Contents(copy.copy(budget))
    with contextlib.closing(held.inputs), file_errors(f"read {path}"):
        # --from-files may name files with any suffix, or none.
        usual = (it for it in readable if (".pt" if is_pickle(path) else SUFFIX) in it.suffixes)
        named = (it for it in readable if path.endswith(it.suffixes))
        entry = next(itertools.chain(named, usual, readable))
        held.format = entry.name
        entry.file_reader().read_file(path, held)
    if entry.name != "safetensors":  # whose headers are checked as they are read
        check_complete(held)
    return held


def _check_ranks(path: str, rules: Rules, arrays: RankArrays) -> None:
    files, shards, source = arrays.files, arrays.shards, arrays.contents
    ranks = itertools.islice(rules.mesh.rank_ids, 2**20)
    if absent := [rank for rank in ranks if rank not in files]:
        lost = _needed_by(rules, absent[0], shards) if not rules.has_forms else ""
        raise CheckpointError(
            f"rank {absent[0]}'s file is missing from {path}{lost}: the mesh of --from is "
            f"{rules.mesh}, and there are {len(source.inputs.paths)} files like "
            f"{source.inputs.paths[0]}"
        )


def laid_out(arrays: RankArrays, rules: Rules) -> Contents:
    """Take each array for a shard of the tensor of its name, and check that it fits the rules."""
    source, files, shards = arrays.contents, arrays.files, arrays.shards
    check_not_packed(rules, shards)
    kinds = [kind[:2] for kind in arrays.kinds]
    specs = WholeShapes(arrays.as_shards(), shards, rules, {}).specs
    layouts = rules.stated_layouts(specs, allow_partial=True)
    local_shape = cache(Layout.local_shape)
    for name, layout in layouts.items():
        found = shards.pop(name)
        tensor = LaidOut(layout, kinds[found[3]][0])
        tensor.add_to(source, name)
        _check_holders(source, name, layout, found, files)
        for rank, file, offset, kind in zip(*[iter(found)] * _FIELDS):
            if kinds[kind][1] != local_shape(layout, rank):
                where = source.inputs.paths[file]
                raise wrong_shard(name, tensor, rank, where, type_text(*kinds[kind]))
            tensor.put(rank, file, offset, arrays.kinds[kind][2])
    for rank, file in arrays.with_offsets:  # read again, as all offsets would not fit the budget
        header = read_header(file_path := source.inputs.paths[file], source.budget)
        for name, start in recorded_offsets(file_path, header.metadata).items():
            if name in header.entries:
                check_offset(name, layouts[name], rank, file_path, start)
    return source


def _needed_by(rules: Rules, rank: int, names: Collection[str]) -> str:
    """Name a tensor that a rank should hold. Those of a lost stage may be in no other file."""
    if (stages := rules.pipeline_stages) is None or stages.count == 1:
        return f", and {tensor_named(next(iter(names)))} needs it" if names else ""
    stage = next(
        s for s in range(stages.count) if rank in rules.mesh.get_mesh_with_dim(stages.axis, s)
    )
    layers = cache(lambda stages: stages.stage_of_layer(names))
    with contextlib.suppress(PlanError):
        for name in names:
            if stage in (
                rules.stages_of(name, rules.patterns[rules.rule_index(name)][1], layers) or ()
            ):
                return f", and {tensor_named(name)} needs it"
    return f", and the tensors of stage {stage} need it"


def _check_holders(
    source: Contents, name: str, layout: Layout, found: array[int], files: dict[int, list[str]]
) -> None:
    mesh = layout.mesh
    holders = dict(zip(found[::_FIELDS], found[1::_FIELDS]))
    for rank in mesh.rank_ids:
        if rank not in holders:
            raise absent_shard(name, rank, " or ".join(files[rank]))
    for rank, file in holders.items():
        if rank not in mesh:
            raise CheckpointError(
                f"{tensor_named(name)} is in {source.inputs.paths[file]}, which is rank {rank}'s, "
                f"and the rules put it only on mesh {mesh}"
            )
