"""Open a checkpoint as its files describe it, or as `--from RULES` does."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import cache
from typing import TYPE_CHECKING, Any

from placements import Layout
from planner.checkpoint.budget import Budget
from planner.checkpoint.coverage import check_complete
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.finding import Found, find
from planner.checkpoint.formats.chunks import Chunk, Chunks
from planner.checkpoint.formats.contents import Contents, Padded
from planner.checkpoint.formats.laid_out import LaidOut
from planner.checkpoint.input_files import (
    CONFIG,
    PathLike,
    has_manifest,
    path_text,
)
from planner.checkpoint.reading import located
from planner.checkpoint.run_folders import config_beside, model_folder
from planner.checkpoint.source import Source, read_contents
from planner.checkpoint.stored_forms import add_pieces
from planner.checkpoint.targets import RulesLike, as_rules, check_packing
from planner.checkpoint.tensorfile import Shape, code_of, dtype_of, written_shape
from planner.checkpoint.wholeness import worth_saying
from planner.errors import PlanError
from planner.model.families import Config, config_document
from planner.units import parse_bytes

if TYPE_CHECKING:
    from planner.model.pieces import StoredArray
    from planner.model.rules import Rules

Arrays = Mapping[int, Mapping[str, tuple[str, list[Chunk]]]]


class Input:
    """A checkpoint's path, its model's config, and the rules that its files follow, if given.

    The config is `config`, or else the config.json with the files, or else that in `assets`.
    `config_file` is the file that has it. `config` is what `Rules.load` and `read_config` take.
    """

    def __init__(
        self,
        path: PathLike,
        rules: RulesLike | None = None,
        files: str | None = None,
        config: PathLike | None = None,
        assets: str | None = None,
    ) -> None:
        self.path = path_text(path)
        if rules is None and files is not None:
            raise PlanError("--from-files needs --from, with the rules that the files follow")
        self.config_file = config_beside(self.path)
        self.config: Config = model_folder(self.path) or os.curdir
        if config is not None:
            given = path_text(config)
            self.config_file = os.path.join(given, CONFIG) if os.path.isdir(given) else given
            if not (document := self.config_document()):
                raise PlanError(f"the model config {self.config_file} is empty")
            self.config = document
        elif self.config_file is None and assets is not None and config_beside(assets):
            self.config_file, self.config = config_beside(assets), model_folder(assets)
        self.rules = None if rules is None else as_rules(rules, self.config)
        self._files = files

    def config_document(self) -> dict[str, Any]:
        """Return the config as its file has it, or {} if there is none."""
        return {} if self.config_file is None else config_document(self.config_file)

    @property
    def described_by(self) -> Rules | None:
        """The rules that the whole shapes come from, if any."""
        return None if has_manifest(self.path) else self.rules

    def worth_saying(self, unchecked: str, names: Iterable[str]) -> str:
        """Return what was left unchecked, if it gives cause for doubt about these files."""
        return worth_saying(unchecked, names, from_rules=self.described_by is not None)

    def contents(self, max_memory: int | str = 2**62) -> Contents:
        """Describe the logical tensors, whether or not they are complete."""
        budget = Budget(parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory)
        rules = self.described_by
        if rules is None:
            return read_contents(find(self.path), budget)
        # With --from-files, the user has said which files are meant.
        found = find(self.path) if self._files is None else Found(self.path, None, self.path)
        if not _records_layout(found, rules):
            from planner.checkpoint.rank_files import RankArrays, laid_out

            arrays = RankArrays(found.path, rules, self._files, budget)
            if not rules.has_forms:
                return laid_out(arrays, rules)
            held = arrays.by_rank()
            shapes = {r: {n: it[1][0].shape for n, it in own.items()} for r, own in held.items()}
            return _logical(arrays.contents, held, shapes, rules)
        contents = read_contents(found, budget)
        if rules.mesh.size > 1 or not rules.has_forms:
            raise PlanError(
                f"{self.path} ({contents.format}) records its own layout; leave --from out, or to "
                "undo its stored forms give rules for one rank, as in --from megatron"
            )
        check_complete(contents)
        with closing(contents.inputs):
            whole = {
                name: (it.code, [located(contents, name, chunk) for chunk in it])
                for name, it in contents.tensors.items()
            }
        rank = rules.mesh.rank_ids[0]
        shapes = {rank: {name: it.shape for name, it in contents.tensors.items()}}
        return _logical(contents, {rank: whole}, shapes, rules)

    def open(self, max_memory: int | str = 2**62, *, lazily: bool = False) -> Source:
        """Open the checkpoint, and refuse it unless it is complete.

        With `lazily`, the header of a file that a manifest describes waits until it is needed.
        """
        check_complete(contents := self.contents(max_memory))
        source = Source(contents)
        if not lazily:
            source.attach_all()
        if self.rules is not None and self.described_by is None:
            _check_agreement(source, self.rules, self.path)
        for name, (layout, code, _) in source.tensors.items():
            check_packing(name, code, layout)
        return source


def _records_layout(found: Found, rules: Rules) -> bool:
    """Tell whether the files say where their parts belong, and are not one for each rank."""
    if found.format is None or (found.format.suffixes and not os.path.isdir(found.path)):
        return False
    if rules.mesh.size == 1 and rules.has_forms:
        return True
    return not found.format.suffixes and not found.format.per_rank


def _logical(
    contents: Contents, held: Arrays, shapes: Mapping[int, Mapping[str, Shape]], rules: Rules
) -> Contents:
    """Replace the stored arrays in `contents` by the logical tensors that they are made from."""
    from planner.model.holders import padding
    from planner.model.stored import read_stored

    specs = {
        rank: {name: (shapes[rank][name], dtype_of(code)) for name, (code, _) in own.items()}
        for rank, own in held.items()
    }
    try:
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


def _check_agreement(source: Source, rules: Rules, path: str) -> None:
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
    from planner.model.stored import stored_model

    held = source.contents.array_counts
    model = stored_model(source.specs(), rules, names=held, allow_partial=True)
    return held == Counter(name for rank in model.ranks for name in model.arrays(rank))
