"""Decide whether an output gets the optimizer's state, and say so plainly where it does not."""

from __future__ import annotations

from planner.checkpoint.chunks.source import Source
from planner.checkpoint.inputs.selection import rename
from planner.checkpoint.inputs.translation import CANNOT_RESUME
from planner.model.names import is_optimizer_state


class OptimizerState:
    """What an open checkpoint has of an optimizer, before anything is chosen from it."""

    def __init__(self, source: Source) -> None:
        contents = source.contents
        self._source, self._count = source, self._tensors()
        self._is_unread = contents.add_optimizer is not None
        self._is_elsewhere = any(map(is_optimizer_state, contents.ignored)) or any(
            "optim" in name or "exp_avg" in name
            for name in contents.unkept
            if "*" in name or " " in name
        )

    def _tensors(self) -> int:
        """Count the optimizer's tensors. --strip-prefix may have taken "optimizer." off a name."""
        origins = self._source.origins
        return sum(
            is_optimizer_state(name) or is_optimizer_state(origins.get(name, ""))
            for name in self._source.tensors
        )

    def leave_out(self) -> None:
        """Keep only the other tensors."""
        names = [name for name in self._source.tensors if not is_optimizer_state(name)]
        rename(self._source, {name: name for name in names})

    def note(self, *, can_keep: bool) -> str:
        """Return what to say of the tensors that are now left. `can_keep` is if --optimizer would."""
        if why := self._source.contents.unknown_optimizer:
            return f"{CANNOT_RESUME}: {why}"
        if self._is_unread and can_keep:
            return f"{CANNOT_RESUME}; --optimizer (optimizer=True) keeps it"
        is_lost = self._is_unread or self._is_elsewhere or self._tensors() < self._count
        return CANNOT_RESUME if is_lost else ""
