"""Open another tool's per-rank files, whose layouts come from rules.

Such files give only the shapes of shards, so the shape of each whole tensor is worked out here.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from array import array
from collections.abc import Collection, Iterator
from functools import cache
from typing import TYPE_CHECKING

from placements import Layout, PlacementError
from planner.checkpoint.budget import PER_SHARD, PER_TENSOR, Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_complete
from planner.checkpoint.chunks.laid_out import LaidOut, absent_shard, type_text, wrong_shard
from planner.checkpoint.chunks.reading import located
from planner.checkpoint.chunks.source import note_steps
from planner.checkpoint.chunks.table import Chunk
from planner.checkpoint.errors import CheckpointError, file_errors, tensor_named
from planner.checkpoint.folders.file_notes import check_offset, recorded_offsets
from planner.checkpoint.folders.names import SUFFIX, is_pickle
from planner.checkpoint.folders.rank_names import files_by_rank
from planner.checkpoint.formats import FORMATS
from planner.checkpoint.formats.tensorfile import Shape, dtype_of, read_header
from planner.checkpoint.storage.checksums import PER_STRETCH
from planner.errors import PlanError
from planner.model.rules.quantised import check_not_packed, follows_weight
from planner.model.rules.scales import configured_block, following, weight_of

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules

_MOST_GUESSES = 20_000
_FIELDS = 4  # rank, file, offset, kind
Kind = tuple[str, Shape, Shape | None]


class RankArrays:
    """The arrays in each rank's files, whatever their format.

    `shards` has the fields of each name's arrays end to end, and `kinds` the type, shape and
    strides of each kind. `with_offsets` has the rank and the number of each file that records
    where its shards belong.
    """

    def __init__(self, path: str, rules: Rules, pattern: str | None, budget: Budget) -> None:
        self.contents = Contents(budget)
        self.contents.parallelism = f"mesh {rules.mesh}, by --from"
        self.files = files_by_rank(path, rules.mesh, pattern)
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
        contents.saved_vocabulary = contents.saved_vocabulary or held.saved_vocabulary
        contents.unkept = list(dict.fromkeys(contents.unkept + held.unkept))
        with contextlib.closing(held.inputs):
            note_steps(held, copies=1)
            for name, (step, _) in held.steps.items():
                contents.add_step(name, step, path)
            for name, stored in (dict(zip(held.tensors, held.tensors)) | held.aliases).items():
                found, chunks = self.shards.setdefault(name, array("q")), held.tensors[stored]
                if found and found[-_FIELDS] == rank:
                    raise PlanError(
                        f"{tensor_named(name)} is in both {contents.inputs.paths[found[-3]]} and "
                        f"{path}, which are taken for rank {rank}'s; choose with --from-files"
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


def _read_file(path: str, budget: Budget) -> Contents:
    """Describe one file. Its table is soon freed, so it is charged to a copy of the budget."""
    readable = [entry for entry in FORMATS if entry.suffixes]
    held = Contents(copy.copy(budget))
    with file_errors(f"read {path}"):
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
    if absent := [
        rank for rank in itertools.islice(rules.mesh.rank_ids, 2**20) if rank not in files
    ]:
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
    specs = {}
    known: dict[tuple[int, bytes], Shape] = {}
    scales = {}
    for name, found in shards.items():
        held = [kinds[kind] for kind in found[3::_FIELDS]]
        for (code, shape), file in zip(held, found[1::_FIELDS]):
            if code != held[0][0] or len(shape) != len(held[0][1]):
                raise CheckpointError(
                    f"{tensor_named(name)} is {type_text(*held[0])} in "
                    f"{source.inputs.paths[found[1]]} but {type_text(code, shape)} in "
                    f"{source.inputs.paths[file]}"
                )
        weight = weight_of(name, shards)
        if weight is not None and (follows_weight(rules, name, weight) or not held[0][1]):
            scales[name] = weight, held
            continue
        key = rules.rule_index(name), found[3::_FIELDS].tobytes()
        if key not in known:
            known[key] = _whole_shape(rules, key[0], held[0][0], [shape for _, shape in held])
        specs[name] = known[key], dtype_of(held[0][0])
    for name, (weight, held) in scales.items():
        cut = rules.layout_by_rule(rules.rule_index(weight), specs[weight], None)
        specs[name] = _scale_shape(rules, name, cut, held), dtype_of(held[0][0])
    local_shape = cache(Layout.local_shape)
    in_order = {name: specs[name] for name in shards}
    layouts = rules.stated_layouts(in_order, allow_partial=True)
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


def _scale_shape(rules: Rules, name: str, weight: Layout, held: list[tuple[str, Shape]]) -> Shape:
    """Return the whole shape of scales that follow a weight. Each dim is cut with it, or whole."""
    choices = []
    for dim, lengths in zip(weight.dim_splits, zip(*[shape for _, shape in held])):
        joined = dim.blocks * sum(lengths) // len(lengths)
        one_for_all = max(lengths) == 1 and not name.endswith("_inv")
        choices.append([1] if one_for_all else dict.fromkeys([joined, max(lengths)]))
    block = configured_block(rules.named_sizes.config)
    guesses = list(itertools.product(*choices))
    for guess in guesses:
        with contextlib.suppress(PlacementError, PlanError):
            following(name, (guess, dtype_of(held[0][0])), weight, block)
            return guess
    return guesses[0]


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


def _guesses(shapes: list[Shape], ranks: int) -> Iterator[Shape]:
    """Yield shapes that the whole tensor might have, or multiples of it, largest first."""
    choices = []
    for lengths in zip(*shapes):
        total, count = sum(lengths), len(lengths)
        exact = [total // n for n in range(1, count + 1) if count % n == 0 and total % n == 0]
        choices.append(dict.fromkeys([*exact, max(lengths) * ranks]))
    return itertools.islice(itertools.product(*choices), _MOST_GUESSES)


def _whole_shape(rules: Rules, rule: int, code: str, shapes: list[Shape]) -> Shape:
    """Return the shape that has these shards, or the nearest, for the caller to find the fault.

    Any shape that the rule accepts shows how many blocks it cuts each dim into. Every block is
    held equally often, so a dim is that many times as long as its mean shard.
    """
    for guess in _guesses(shapes, rules.mesh.size):
        try:
            dims = rules.layout_by_rule(rule, (guess, dtype_of(code)), None).dim_splits
        except (PlacementError, PlanError):
            continue
        blocks = [(dim.blocks, lengths) for dim, lengths in zip(dims, zip(*shapes))]
        # Where a shard is absent or misshapen, the usual length is the best sign of which one.
        usual = tuple(n * max(lengths, key=lengths.count) for n, lengths in blocks)
        exact = tuple(
            n * sum(lengths) // len(shapes) if n > 1 else length
            for (n, lengths), length in zip(blocks, usual)
        )
        for shape in (exact, usual):
            with contextlib.suppress(PlacementError, PlanError):
                rules.layout_by_rule(rule, (shape, dtype_of(code)), None)
                return shape
        return guess
    return shapes[0]
