"""Decide whether an output gets the optimizer's state, and say so plainly where it does not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from planner.checkpoint.chunks.source import Source
from planner.checkpoint.inputs.selection import keep_only
from planner.checkpoint.inputs.translation import CANNOT_RESUME
from planner.checkpoint.storage.files import is_folder, listing
from planner.errors import PlanError
from planner.model.names import is_optimizer_state

# How `Contents.unkept` names an optimizer's files that were passed over.
_UNREAD_FILES = re.compile(r"^the files .*optim|\*.*(optim|exp_avg)|(optim|exp_avg).*\*")
_BESIDE = re.compile(r"optimizer(_[0-9]+)?(\.pt|\.bin)?")  # as Trainer and accelerate name theirs


def reads_optimizer(asked: bool | None, wanted: object, *, by_default: bool) -> bool:
    """Tell whether to read state that a trainer keeps apart. `wanted` are the new layouts."""
    if asked is not None:
        return asked
    if isinstance(wanted, Mapping):  # which names every tensor to write
        return any(isinstance(name, str) and is_optimizer_state(name) for name in wanted)
    return by_default


class OptimizerState:
    """What an open checkpoint has of an optimizer, before anything is chosen from it.

    `asked` is True for --optimizer, False for --no-optimizer, and None if neither was given.
    """

    def __init__(self, source: Source, path: str, asked: bool | None) -> None:
        contents = source.contents
        self._source, self._asked = source, asked
        self._count = self._count_tensors()
        self._is_unread = contents.add_optimizer is not None
        beside = listing(path) if is_folder(path) and not self._count else []
        self._is_elsewhere = (
            any(map(is_optimizer_state, contents.ignored))
            or any(map(_UNREAD_FILES.search, contents.unkept))
            or any(map(_BESIDE.fullmatch, beside))
        )
        if asked is False:
            keep_only(source, [name for name in source.tensors if not is_optimizer_state(name)])

    def _count_tensors(self) -> int:
        """Count the optimizer's tensors. --strip-prefix may have taken "optimizer." off a name."""
        return sum(
            is_optimizer_state(name) or is_optimizer_state(self._source.origin(name))
            for name in self._source.tensors
        )

    def with_note(self, notes: Iterable[str], *, has_room: bool) -> list[str]:
        """Return the notes, and one more if the tensors that are now left lack some of the state.

        If it was asked for, that is an error. `has_room` says that the output could hold it.
        """
        others = [note for note in notes if note != CANNOT_RESUME]
        why = self._source.contents.unknown_optimizer
        if not (self._is_unread or self._is_elsewhere or self._count_tensors() < self._count):
            if self._asked and not self._count:
                raise PlanError("--optimizer was given, and the input has no optimizer's tensors")
            return others
        if self._asked:
            if not why:
                is_read = self._count or self._is_unread
                why = "this output leaves it out" if is_read else "it is in a form that is not read"
            raise PlanError(f"--optimizer cannot keep the optimizer's state: {why}")
        if why:
            return [*others, f"{CANNOT_RESUME}: {why}"]
        if self._is_unread and has_room and self._asked is None:
            return [*others, f"{CANNOT_RESUME}; --optimizer (optimizer=True) keeps it"]
        return [*others, CANNOT_RESUME]
