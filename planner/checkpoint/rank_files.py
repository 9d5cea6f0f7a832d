"""Open another tool's per-rank files, whose layouts come from rules.

Such files give only the shapes of shards, so the shape of each whole tensor is worked out here.
"""

from __future__ import annotations

import contextlib
import itertools
from array import array
from collections.abc import Collection, Iterator
from functools import cache
from typing import TYPE_CHECKING

from placements import Layout, PlacementError
from planner.checkpoint.budget import PER_SHARD, Budget
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.manifest import Tensor
from planner.checkpoint.pieces import check_offset, recorded_offsets, shared_metadata
from planner.checkpoint.rank_names import files_by_rank
from planner.checkpoint.source import Source, absent_shard, type_text, wrong_shard
from planner.checkpoint.tensorfile import Shape, dtype_of, read_header
from planner.errors import PlanError
from planner.model.scales import configured_block, following, weight_of

if TYPE_CHECKING:
    from planner.model.rules import Rules

_MOST_GUESSES = 20_000
_FIELDS = 4  # rank, file, offset, kind


def open_described(path: str, rules: Rules, pattern: str | None, budget: Budget) -> Source:
    """Open a folder of per-rank files and check that they fit the rules."""
    source = Source(budget)
    files = files_by_rank(path, rules.mesh, pattern)
    shards, kinds, with_offsets = _read_headers(source, files)
    if absent := [
        rank for rank in itertools.islice(rules.mesh.rank_ids, 2**20) if rank not in files
    ]:
        lost = _needed_by(rules, absent[0], shards)
        raise CheckpointError(
            f"rank {absent[0]}'s file is missing from {path}{lost}: the mesh of --from is "
            f"{rules.mesh}, and there are {len(source.inputs.paths)} files like "
            f"{source.inputs.paths[0]}"
        )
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
        if weight is not None and (rules.follows_weight(name, weight) or not held[0][1]):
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
    for name, layout in rules.stated_layouts(in_order, allow_partial=True).items():
        found = shards.pop(name)
        tensor = Tensor(layout, kinds[found[3]][0])
        source.add(name, tensor)
        _check_holders(source, name, found, files)
        for rank, file, offset, kind in zip(*[iter(found)] * _FIELDS):
            if kinds[kind][1] != local_shape(layout, rank):
                where = source.inputs.paths[file]
                raise wrong_shard(name, tensor, rank, where, type_text(*kinds[kind]))
            source.put(name, rank, file, offset)
    for rank, file in with_offsets:  # read again, as all ranks' offsets would not fit the budget
        header = read_header(file_path := source.inputs.paths[file], budget)
        for name, start in recorded_offsets(file_path, header.metadata).items():
            if name in header.entries:
                check_offset(name, source.tensors[name].layout, rank, file_path, start)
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


def _read_headers(
    source: Source, files: dict[int, list[str]]
) -> tuple[dict[str, array[int]], list[tuple[str, Shape]], list[tuple[int, int]]]:
    """Return the fields of each tensor's shards end to end, and the type and shape of each kind.

    Also return the rank and the number of each file that records its shards' offsets.
    """
    with_offsets = []
    shards: dict[str, array[int]] = {}
    kinds: dict[tuple[str, Shape], int] = {}
    for rank, paths in files.items():
        for path in paths:
            header = read_header(path, source.budget)
            source.budget.keep(
                2 * PER_SHARD * len(header.entries), "the checkpoint's table of shards"
            )
            file = source.inputs.add(path, header.stamp)
            source.metadata = source.metadata or shared_metadata(header.metadata)
            if recorded_offsets(path, header.metadata):
                with_offsets.append((rank, file))
            for name, (code, shape, start, _) in header.entries.items():
                found = shards.setdefault(name, array("q"))
                if found and found[-_FIELDS] == rank:
                    raise PlanError(
                        f"{tensor_named(name)} is in both {source.inputs.paths[found[-3]]} and "
                        f"{path}, which are taken for rank {rank}'s; choose with --from-files"
                    )
                found.extend([rank, file, start, kinds.setdefault((code, shape), len(kinds))])
    return shards, list(kinds), with_offsets


def _check_holders(
    source: Source, name: str, found: array[int], files: dict[int, list[str]]
) -> None:
    mesh = source.tensors[name].layout.mesh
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
