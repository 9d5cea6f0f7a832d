"""Convert or check a checkpoint, within a memory limit."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from placements import Layout
from planner.checkpoint.budget import DEFAULT_MAX_MEMORY
from planner.checkpoint.chunks.foresight import foresee, whole_tensors
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.delivery.sharing import check_same_files, idle_note, shared
from planner.checkpoint.delivery.steps import Delivery
from planner.checkpoint.errors import CheckpointError, file_errors
from planner.checkpoint.folders.assets import (
    assets_in,
    companions_in,
    has_tokenizer,
    is_as_peft_saves,
)
from planner.checkpoint.folders.leftovers import check_leftovers
from planner.checkpoint.folders.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    MERGED,
)
from planner.checkpoint.folders.run_folders import model_folder
from planner.checkpoint.formats.values import VALUES, values_document
from planner.checkpoint.inputs.against_model import Checked
from planner.checkpoint.inputs.given import Input
from planner.checkpoint.inputs.optimizer import OptimizerState, reads_optimizer
from planner.checkpoint.inputs.selection import (
    Patterns,
    cast,
    float_code,
    names_text,
    select,
)
from planner.checkpoint.inputs.translation import fit_to_forms, translate_for
from planner.checkpoint.inputs.vocabulary import check_padding, trim_vocabulary, trim_zero_rows
from planner.checkpoint.output import huggingface
from planner.checkpoint.output.interface import Writer
from planner.checkpoint.output.streaming import Progress, Stream
from planner.checkpoint.output.targets import Layouts, RulesLike, as_rules
from planner.checkpoint.output.trainers import Job, SmallFiles, read_target
from planner.checkpoint.output.writers import FormsWriter, ShardWriter, WholeWriter
from planner.checkpoint.storage.files import (
    PathLike,
    in_parts,
    is_folder,
    is_same_folder,
    one_view,
    path_text,
)
from planner.checkpoint.storage.staging import check_apart
from planner.errors import PlanError
from planner.model.names import is_remade
from planner.units import byte_count, parse_bytes

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules


@dataclass(frozen=True)
class Summary:
    """What was written or checked. `nbytes` counts each tensor once, whatever its replicas.

    `unchecked` says what could not be compared with the model's config, and is "" if all could.
    `notes` are the lines that the command prints: what was left out or left as it was, and
    `unchecked` where that gives cause for doubt.
    """

    tensors: int
    files: int
    nbytes: int
    checksums: bool
    unchecked: str = field(default="", compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)


@shared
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
    hf: bool = False,
    max_shard_size: int | str | None = None,
    assets: PathLike | None = None,
    config: PathLike | None = None,
    dtype: Any = None,
    only: Patterns = None,
    drop: Patterns = None,
    strip_prefix: str | None = None,
    also_cast: Patterns = None,
    trim_vocab: bool = False,
    unchecked: bool = False,
    format: str | None = None,
    optimizer: bool | None = None,
    comm: Any = None,
) -> Summary:
    """Write a checkpoint to the folder `out`: a file a rank as `to` says, one file with `merge`,
    a folder for transformers with `hf`, or one for a trainer with `format`, as in "verl:dp=4".

    `source` and `source_files` describe files that do not record their layout. `progress` is
    called with the bytes done and the total. Files that hold only a part of their model need
    `allow_partial`. With `comm`, all its ranks call this, and share the work. The rest are
    the options of `reshard convert`.
    """
    path, out = path_text(path), path_text(out)
    if bool(merge) + bool(hf) + (to is not None) + (format is not None) != 1:
        raise PlanError(
            "give one of --to (to=) with the new layouts, --merge (merge=True), --hf (hf=True) "
            "and --as (format=) with a trainer's format"
        )
    target = None if format is None else read_target(format)
    choices = only, drop, strip_prefix
    is_recut = bool(target and target.recuts)
    if is_recut and any([*choices, dtype, source, trim_vocab, optimizer is False]):
        raise PlanError(
            f"--as {format} changes only the number of ranks, so it takes none of --only, --drop, "
            "--strip-prefix, --dtype, --from, --trim-vocab and --no-optimizer"
        )
    if not hf and (max_shard_size is not None or assets is not None or unchecked):
        raise PlanError("--max-shard-size, --assets and --unchecked go with --hf")
    assets = None if assets is None else path_text(assets)
    if assets is not None and not is_folder(assets):
        raise PlanError(f"--assets is a folder with the model's tokenizer, and {assets} is not one")
    if assets is not None and is_same_folder(assets, out):
        raise PlanError(f"the output {out} is the folder of --assets, which is never changed")
    if also_cast and dtype is None:
        raise PlanError("--also-cast goes with --dtype")
    code = None if dtype is None else float_code(dtype)

    given = Input(path, source, source_files, config, assets)
    wanted = to if to is None or isinstance(to, Mapping) else as_rules(to, given.config)
    # These outputs have just the arrays of a model, with as many rows as its config says.
    is_model = bool(hf or getattr(wanted, "has_forms", False) or (target and target.is_model))
    is_read = reads_optimizer(optimizer, wanted, by_default=not (merge or any(choices)))
    stored = given.open(max_memory, optimizer=is_read and not is_model)
    with closing(stored.inputs):
        # Check the input against its model, and choose from it.
        state = OptimizerState(stored, path, optimizer)
        notes = [trim_vocabulary(stored, given.config)] if trim_vocab else []
        if is_model:
            trim_zero_rows(stored, given.config)
        not_compared = doubt = "nothing was compared with the model, as --unchecked asks"
        if is_recut:  # every tensor is copied whatever its name, so no model is needed
            not_compared, doubt = "only the number of ranks was changed", ""
        elif unchecked:
            select(stored, *choices)
        else:
            model, not_compared, doubt = _chosen(given, stored, wanted, choices, allow_partial)
        check_padding(stored)

        # Decide on the small files and the types, and make the writer.
        folders = [model_folder(path), *([assets] if assets else [])]
        small: SmallFiles = {CONFIG: given.config_file} if given.config_file else {}
        small |= companions_in(folders[0], stored.tensors)
        notes += stored.contents.notes
        if target is None:  # a trainer's format has its own place for values
            notes.append(_keep_values(stored, small, hf=hf))
        notes.append(_dropped_note("--from", stored.contents.ignored))
        if code is not None:
            notes.append(cast(stored, code, given.config, also_cast or None))
            if given.config_file:
                small[CONFIG] = huggingface.with_dtype(given.config.document, code)
        writer: Writer
        if target is not None:
            writer = target.writer(Job(stored, given, target.settings, progress, small, notes))
        elif wanted is not None:
            notes += translate_for(stored, model, wanted)
            writer = _rank_writer(stored, wanted, path, progress, notes)
        elif hf:
            document = huggingface.fit_to_transformers(stored, given, notes, unchecked=unchecked)
            files = _for_transformers(document, stored, folders, max_shard_size, small, notes)
            writer = WholeWriter(stored, files, progress)
        else:
            writer = WholeWriter(stored, {MERGED: list(stored.tensors)}, progress)
        if not stored.tensors:
            raise CheckpointError(f"no tensor of {path} is left to write")
        notes = state.with_note(notes, has_room=not is_model)

        # PEFT looks for an adapter's weights under a name of its own.
        is_adapter = merge and ADAPTER_CONFIG in small and is_as_peft_saves(stored.tensors)
        other_names = [ADAPTER_WEIGHTS] if is_adapter else []
        with file_errors(f"write {out}"):
            check_apart(out, path, stored.inputs.paths)
        config_keys = given.config.document
        check_same_files(comm, stored, writer, config_keys, given.rules, wanted)
        Delivery(
            writer,
            out,
            comm,
            force,
            lambda kept: check_leftovers(out, kept, stored.tensors, config_keys, folders),
            stored,
            {name: _bytes_of(content) for name, content in small.items()},
            other_names,
        ).run()
        notes.append(idle_note(comm, len(writer.files)))
    nbytes = sum(tensor.layout.nbytes for tensor in stored.tensors.values())
    said = tuple(filter(None, [*notes, doubt]))
    return Summary(
        len(stored.tensors), len(writer.files), nbytes, to is not None, not_compared, said
    )


@one_view()
def verify(
    path: PathLike,
    *,
    source: RulesLike | None = None,
    source_files: str | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    allow_partial: bool = False,
    config: PathLike | None = None,
    trim_vocab: bool = False,
) -> Summary:
    """Make every check that `convert` makes of its input. A failure raises CheckpointError."""
    given = Input(path, source, source_files, config)
    stored = given.open(max_memory, optimizer=True)
    with closing(stored.inputs):
        if trim_vocab:
            trim_vocabulary(stored, given.config)
        _, unchecked, doubt = given.check(stored, None, allow_partial=allow_partial)
        check_padding(stored)
        stream = Stream(stored, 1, progress)
        foresee(stored, whole_tensors(stored))
        for name in stored.tensors:
            stream.check(name)
        stored.inputs.finish(untouched=True)
    checksums = bool(stored.inputs.checksums) or any(it.checksums for it in stored.tensors.values())
    notes = tuple(filter(None, [doubt, *stored.contents.notes]))
    files = len(stored.inputs.paths)
    return Summary(len(stored.tensors), files, stream.total, checksums, unchecked, notes)


def _chosen(
    given: Input,
    stored: Source,
    wanted: Mapping[str, Layout] | Rules | None,
    choices: tuple[Patterns, Patterns, str | None],
    allow_partial: bool,
) -> Checked:
    """Check the whole input against its model, and select from it.

    What the user leaves out is left out on purpose, so the rules that the rest goes to are not
    held to a whole model.
    """
    checked = given.check(stored, None if any(choices) else wanted, allow_partial=allow_partial)
    if select(stored, *choices) and wanted is not None:
        return checked._replace(model=given.check(stored, wanted, allow_partial=True).model)
    return checked


def _keep_values(stored: Source, small: SmallFiles, *, hf: bool) -> str:
    """Add the values that are not tensors to the output. Return a note on any that are lost."""
    contents = stored.contents
    if document := values_document(contents):
        small[VALUES] = document
    if hf or not contents.unkept:  # --hf asks for the model alone
        return ""
    return f"{VALUES} names the values that cannot be kept: {names_text(contents.unkept)}"


def _dropped_note(flag: str, names: Iterable[str]) -> str:
    """Name what rules drop, unless it is only what an engine or a trainer makes anew."""
    lost = [name for name in names if not is_remade(name)]
    return f"left out what the rules of {flag} drop: {names_text(lost)}" if lost else ""


def _rank_writer(
    stored: Source,
    wanted: Mapping[str, Layout] | Rules,
    path: str,
    progress: Progress | None,
    notes: list[str],
) -> Writer:
    if isinstance(wanted, Mapping) or not wanted.has_forms:
        return ShardWriter(stored, wanted, path, progress)
    model, dropped = fit_to_forms(stored, wanted)
    notes.append(_dropped_note("--to", dropped))
    return FormsWriter(stored, model, wanted.mesh, progress)


def _for_transformers(
    document: Mapping[str, Any],
    stored: Source,
    asset_folders: list[str],
    max_shard_size: int | str | None,
    small: SmallFiles,
    notes: list[str],
) -> dict[str, list[str]]:
    """Add the small files that transformers reads, and return the tensors of each large one."""
    most = huggingface.DEFAULT_SHARD_BYTES if max_shard_size is None else max_shard_size
    most = parse_bytes(most) if isinstance(most, str) else byte_count(most, "max_shard_size")
    stored.metadata = stored.metadata | {"format": "pt"}
    found = assets_in(*asset_folders)
    if not has_tokenizer(found):
        notes.append("there is no tokenizer to copy; give a folder that has one with --assets")
    small |= found
    code = huggingface.main_float(stored.tensors)
    small[CONFIG] = huggingface.with_dtype(document, code) if code else document
    if len(files := huggingface.deal_into_files(stored.tensors, most)) > 1:
        small[INDEX] = huggingface.index_document(stored.tensors, files)
    return files


def _bytes_of(content: str | Mapping[str, Any]) -> Iterable[bytes]:
    if isinstance(content, str):
        return in_parts(content)
    return [json.dumps(content, indent=2, default=str).encode(), b"\n"]
