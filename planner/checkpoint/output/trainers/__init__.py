"""The formats that `--as` writes. Each is a row of the table, and a module with a `writer_for`."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from placements.errors import brief
from planner.errors import PlanError

if TYPE_CHECKING:
    from planner.checkpoint.chunks.source import Source
    from planner.checkpoint.inputs.given import Input
    from planner.checkpoint.output.interface import Writer
    from planner.checkpoint.output.streaming import Progress

# The small files of an output, by name: the path of one to copy, or a document to write as JSON.
SmallFiles = dict[str, str | Mapping[str, Any]]
_MOST_RANKS = 2**17


class TrainerFormat(NamedTuple):
    """An entry of the table. `settings` may follow its name, as in "deepspeed:dp=3".

    One that `is_model` holds a model's weights and nothing else. One that `recuts` makes a
    trainer's own checkpoint into the same for `dp` ranks, and changes nothing else.
    """

    settings: tuple[str, ...] = ()
    is_model: bool = False
    recuts: bool = False


TRAINERS = {
    "dcp": TrainerFormat(("keep_names",)),
    "megatron": TrainerFormat(("numbered_layers", "rotary_interleaved"), is_model=True),
    "deepspeed": TrainerFormat(("dp", "sub_group_size", "round_robin_gradients"), recuts=True),
    "verl": TrainerFormat(("dp", "fsdp_size"), recuts=True),
}


class Job(NamedTuple):
    """What a writer is made from. It may add to `small` and to `notes`."""

    source: Source
    given: Input
    settings: Mapping[str, int]
    progress: Progress | None
    small: SmallFiles
    notes: list[str]


class Target(NamedTuple):
    """A format that was asked for, and its settings."""

    name: str
    settings: dict[str, int]

    @property
    def recuts(self) -> bool:
        """See `TrainerFormat`."""
        return TRAINERS[self.name].recuts

    @property
    def is_model(self) -> bool:
        """See `TrainerFormat`."""
        return TRAINERS[self.name].is_model

    def writer(self, job: Job) -> Writer:
        """Import the format's module, and make its writer."""
        writer: Writer = importlib.import_module(f"{__package__}.{self.name}").writer_for(job)
        return writer


def read_target(text: object) -> Target:
    """Read the value of --as.

    >>> read_target("deepspeed:dp=3")
    Target(name='deepspeed', settings={'dp': 3})
    """
    name, _, rest = text.partition(":") if isinstance(text, str) else ("", "", "")
    if (entry := TRAINERS.get(name := name.strip().lower())) is None:
        usual = ", ".join(name + (":dp=N" if it.recuts else "") for name, it in TRAINERS.items())
        raise PlanError(f"--as (format=) takes one of {usual}, and not {brief(text)}")
    settings: dict[str, int] = {}
    for item in filter(None, map(str.strip, rest.split(","))):
        key, _, value = (part.strip().lower() for part in item.partition("="))
        if not (value.isascii() and value.isdecimal() and len(value) < 19) or key in settings:
            raise PlanError(f"--as takes each setting once, as in dp=4, and not {brief(item)}")
        if key not in entry.settings:
            known = " and ".join(entry.settings)
            if not entry.recuts:
                known += ", and needs no degrees"
            raise PlanError(f"--as {name} has no setting {brief(key)}; it has {known}")
        settings[key] = int(value)
    if entry.recuts and not 0 < settings.get("dp", 0) <= _MOST_RANKS:
        raise PlanError(
            f"--as {name} needs the number of ranks that will load it, from 1 to {_MOST_RANKS}, "
            f"as in {name}:dp=4"
        )
    return Target(name, settings)
