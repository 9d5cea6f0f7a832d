"""Read files as `--from RULES` describes them: find the logical tensors in their arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from placements import Layout
from placements.regions import Shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents, Padded
from planner.checkpoint.chunks.coverage import check_complete
from planner.checkpoint.chunks.laid_out import LaidOut
from planner.checkpoint.chunks.pieces import add_pieces
from planner.checkpoint.chunks.reading import located
from planner.checkpoint.chunks.source import Source, read_contents
from planner.checkpoint.chunks.table import Chunk, Chunks
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.finding import Found, find
from planner.checkpoint.formats.megatron import for_rank_folders
from planner.checkpoint.formats.tensorfile import code_of, dtype_of, written_shape
from planner.checkpoint.storage.files import is_folder
from planner.errors import PlanError
from planner.model.names import is_training_state, unwrapped
from planner.model.rules.patterns import numbers_apart

if TYPE_CHECKING:
    from planner.model.pieces import StoredArray
    from planner.model.rules.rules import Rules

ArraysByRank = Mapping[int, Mapping[str, tuple[str, list[Chunk]]]]
_Value = TypeVar("_Value")


def contents_by_rules(path: str, rules: Rules, files: str | None, budget: Budget) -> Contents:
    """Describe the logical tensors. `files` is the pattern of --from-files."""
    # With --from-files, the user has said which files are meant.
    found = find(path) if files is None else Found(path, None, path)
    if not _records_layout(found, rules):
        from planner.checkpoint.inputs.rank_files import RankArrays, laid_out

        rules, usual_files = for_rank_folders(found.path, rules, budget)
        arrays = RankArrays(found.path, rules, files or usual_files, budget)
        if not rules.has_forms:
            return laid_out(arrays, rules)
        held = {rank: _unwrapped(own, rules) for rank, own in arrays.by_rank().items()}
        shapes = {r: {n: it[1][0].shape for n, it in own.items()} for r, own in held.items()}
        return _logical(arrays.contents, held, shapes, rules)
    contents = read_contents(found, budget)
    if rules.mesh.size > 1:
        rules = rules.with_axes({})  # the degrees that it was saved with do not matter
    if rules.mesh.size > 1 or not rules.has_forms:
        raise PlanError(
            f"{path} ({contents.format}) records its own layout; leave --from out, or to "
            "undo its stored forms give rules for one rank, as in --from megatron"
        )
    own_names = _unwrapped({name: name for name in contents.tensors}, rules)
    own_names = {own: name for own, name in own_names.items() if not rules.forms.drops(own)}
    kept = set(own_names.values())
    for name in [name for name in contents.tensors if name not in kept]:
        contents.ignored[name] = None  # an optimizer's chunks, which are many, are never opened
        del contents.tensors[name]
    contents.aliases = {k: v for k, v in contents.aliases.items() if v not in contents.ignored}
    check_complete(contents)
    with closing(contents.inputs):
        whole = {}
        for own, name in own_names.items():
            tensor = contents.tensors[name]
            whole[own] = tensor.code, [located(contents, name, chunk) for chunk in tensor]
    rank = rules.mesh.rank_ids[0]
    shapes = {rank: {own: contents.tensors[name].shape for own, name in own_names.items()}}
    return _logical(contents, {rank: whole}, shapes, rules)


def _unwrapped(arrays: Mapping[str, _Value], rules: Rules) -> Mapping[str, _Value]:
    """Take torch's wrappers and a trainer's prefix off names that rules would not know with them.

    For torchtitan's rules, "app.model._orig_mod.norm.weight" becomes "norm.weight". Training state
    outside that prefix is left out.
    """
    forms, stages = rules.forms, rules.pipeline_stages
    if not forms.is_closed or (stages and stages.has_prefix):
        return arrays
    votes: Counter[str] = Counter()
    for name in {numbers_apart(unwrapped(it))[0] for it in arrays if not is_training_state(it)}:
        starts = [0, *(at + 1 for at, mark in enumerate(name) if mark == ".")]
        # A name votes for the shortest prefix without which the rules know it.
        if known := [name[:at] for at in starts if forms.slot_of_stored(name[at:])]:
            votes[known[0]] += 1
    prefix = min(votes, key=lambda it: (-votes[it], it), default="")
    plain = {unwrapped(name): value for name, value in arrays.items()}
    kept = [it for it in plain if it.startswith(prefix) or not is_training_state(it)]
    found = {name.removeprefix(prefix): plain[name] for name in kept}
    return found if len(plain) == len(arrays) and len(found) == len(kept) else arrays


def _records_layout(found: Found, rules: Rules) -> bool:
    """Tell whether the files say where their parts belong, and are not one for each rank."""
    if found.format is None or (found.format.suffixes and not is_folder(found.path)):
        return False
    if rules.mesh.size == 1 and rules.has_forms:
        return True
    return not found.format.suffixes and not found.format.per_rank


def _logical(
    contents: Contents, held: ArraysByRank, shapes: Mapping[int, Mapping[str, Shape]], rules: Rules
) -> Contents:
    """Replace the stored arrays in `contents` by the logical tensors that they are made from."""
    from planner.model.plans.holders import padding
    from planner.model.stored.both_ways import read_stored

    specs = {
        rank: {name: (shapes[rank][name], dtype_of(code)) for name, (code, _) in own.items()}
        for rank, own in held.items()
    }
    try:
        rules = rules.for_args(contents.args)
        model = read_stored(specs, rules, allow_partial=True)
    except PlanError as error:
        raise CheckpointError(str(error)) from None
    contents.tensors, contents.aliases, contents.locate = {}, {}, None
    contents.transposed = False  # the rules say which way round each array is
    vocabularies: dict[str, str] = {}  # by an array's name, the padded tensor that is in it
    padded: list[tuple[StoredArray, str, list[Chunk]]] = []
    for rank, own in held.items():
        arrays = model.arrays(rank)
        for name, array in arrays.items():
            code, chunks = own[name]
            for tensor in dict.fromkeys(piece.tensor for piece in array.pieces):
                contents.add_tensor(tensor, code, written_shape(code, model.specs[tensor][0]))
            add_pieces(contents, array.pieces, chunks)
            if array.is_padded:
                padded.append((array, code, chunks))
            if array.pieces and rules.padding_of(array.pieces[0].tensor):
                vocabularies[name] = array.pieces[0].tensor
        for name in (name for name in own if name not in arrays):
            # A tied head is one more copy of the embedding's array, so the two are compared.
            twins = (
                it
                for it in arrays.values()
                if (it.shape, it.dtype) == specs[rank][name]
                and {piece.tensor for piece in it.pieces} & {*model.aliases.values()}
            )
            if not model.ignores(name) and (twin := next(twins, None)):
                add_pieces(contents, twin.pieces, own[name][1])
            else:
                contents.ignored[name] = None
    for array, code, chunks in padded:
        if array.name in vocabularies:
            stored = Chunks(code, array.shape)
            for chunk in chunks:
                stored.append(*chunk)
            contents.padded.append(Padded(vocabularies[array.name], stored, padding(array)))
    for name, (shape, dtype) in model.specs.items():
        if name not in contents.tensors:  # it is empty, or the check of coverage will name it
            contents.add_tensor(name, code_of(dtype, name), shape)
    return contents


def check_agreement(source: Source, rules: Rules, path: str) -> None:
    """Refuse rules that are not those of a manifest."""
    equivalent = cache(Layout.equivalent)
    is_plain = all(isinstance(it, LaidOut) for it in source.contents.tensors.values())
    if rules.has_forms or not is_plain:
        if is_plain or not _holds_arrays_of(source, rules):
            raise PlanError(
                f"the manifest in {path} has other arrays than --from gives; leave --from out"
            )
        return
    for name, layout in rules.layouts_of_specs(source.specs(), allow_partial=True).items():
        if not equivalent(layout, have := source.tensors[name].layout):
            raise PlanError(
                f"the manifest in {path} has {tensor_named(name)} as {have} on mesh {have.mesh}, "
                f"and --from says {layout} on mesh {layout.mesh}; leave --from out"
            )


def _holds_arrays_of(source: Source, rules: Rules) -> bool:
    from planner.model.stored.both_ways import stored_model

    held = source.contents.array_counts
    model = stored_model(source.specs(), rules, names=held, allow_partial=True)
    return held == Counter(name for rank in model.ranks for name in model.arrays(rank))
