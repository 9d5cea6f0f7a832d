"""A network as nested levels of links, and its TOML file."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from placements.errors import brief
from planner.errors import PlanError
from planner.files import check_keys, check_version, read_document
from planner.steps.kinds import kind_names

FORMAT_VERSION = 1
MAX_LEVELS = 8
_NUMBERS = ("latency_s", "bytes_per_s", "peer_latency_s")
_KINDS = kind_names("grouped", "free")  # those that use links


def _number(value: object, name: str, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise PlanError(f"{name} must be a number, not {brief(value)}")
    if value < least or not value <= most:
        raise PlanError(f"{name} must be from {least:g} to {most:g}, not {brief(value)}")
    return float(value)


@dataclass(frozen=True, init=False)
class Link:
    """The links of one level.

    A step takes `latency_s`, plus `peer_latency_s` for each peer after the first, plus its bytes
    at `bytes_per_s` each way. `collectives` gives other figures for some kinds of step.
    """

    latency_s: float
    bytes_per_s: float
    peer_latency_s: float
    collectives: tuple[tuple[str, Link], ...]

    def __init__(
        self,
        *,
        latency_s: float,
        bytes_per_s: float,
        peer_latency_s: float = 0.0,
        collectives: Mapping[str, Link] | Sequence[tuple[str, Link]] = (),
    ) -> None:
        special = dict(collectives)
        for kind, link in special.items():
            if kind not in _KINDS or not isinstance(link, Link) or link.collectives:
                raise PlanError(
                    f"collectives maps {', '.join(_KINDS)} to plain Links, "
                    f"not {brief(kind)} to {brief(link)}"
                )
        self.__dict__.update(
            latency_s=_number(latency_s, "latency_s", 0, 1e6),
            bytes_per_s=_number(bytes_per_s, "bytes_per_s", 1, 1e18),
            peer_latency_s=_number(peer_latency_s, "peer_latency_s", 0, 1e6),
            collectives=tuple(sorted(special.items())),
        )

    def for_kind(self, kind: str) -> Link:
        return dict(self.collectives).get(kind, self)

    def as_table(self) -> dict[str, Any]:
        table: dict[str, Any] = {name: getattr(self, name) for name in _NUMBERS}
        return table | {kind: link.as_table() for kind, link in self.collectives}


@dataclass(frozen=True, init=False)
class Topology:
    """Levels of links, innermost first.

    `units` has one size fewer than `links`: ranks in a node, ranks in a rack, and so on. Rank r
    is in node r // units[0]. `links[0]` is one rank's link inside its node, and each later one is
    the whole link out of one unit of the level before.
    """

    links: tuple[Link, ...]
    units: tuple[int, ...]

    def __init__(self, links: Sequence[Link], *, units: Sequence[int] = ()) -> None:
        links, units = tuple(links), tuple(units)
        if not 1 <= len(links) <= MAX_LEVELS or not all(isinstance(k, Link) for k in links):
            raise PlanError(f"a topology has 1 to {MAX_LEVELS} Links, not {brief(links)}")
        if len(units) != len(links) - 1:
            raise PlanError(f"{len(links)} levels need {len(links) - 1} units, not {brief(units)}")
        inner = 1
        for unit in units:
            whole = isinstance(unit, numbers.Integral) and not isinstance(unit, bool)
            if not whole or not 0 < unit < 2**31 or unit % inner:
                raise PlanError(
                    "the ranks in a node or other unit must be a positive whole number"
                    f"{f' and a multiple of {inner}' * (inner > 1)}, not {brief(unit)}"
                )
            inner = unit
        self.__dict__.update(links=links, units=tuple(map(int, units)))

    @classmethod
    def two_level(cls, ranks_per_node: int, *, intra: Link, inter: Link) -> Topology:
        """Return nodes joined by a network. `inter` is one node's whole link, each way."""
        return cls([intra, inter], units=[ranks_per_node])

    @classmethod
    def preset(cls, name: str, ranks_per_node: int = 8) -> Topology:
        """Return a100, h100, h200 or b200: NVLink inside a node, one network card for each GPU."""
        from planner.cost.presets import preset_links

        cls([_ANY_LINK, _ANY_LINK], units=[ranks_per_node])  # check it before multiplying by it
        return cls(preset_links(name, ranks_per_node), units=[ranks_per_node])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Topology:
        """Read a topology from a TOML file, or the same in JSON."""
        document = read_document(path, "topology file")
        try:
            return cls.from_table(document)
        except PlanError as error:
            raise PlanError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def from_table(cls, document: object) -> Topology:
        table = check_keys(document, "a topology", ["level"], ["version"])
        check_version(table.get("version", 1), "topology", FORMAT_VERSION)
        levels = table["level"]
        if not isinstance(levels, list) or not levels:
            raise PlanError("a topology needs at least one [[level]] table")
        links, units = [], []
        for number, level in enumerate(levels, 1):
            size = ["ranks"] if number < len(levels) else []
            where = (
                f"level {number}" if size else f"level {number} (the last, which joins all ranks)"
            )
            fields = check_keys(level, where, [*_NUMBERS[:2], *size], [_NUMBERS[2], *_KINDS])
            units += [fields.pop(key) for key in size]
            try:
                links.append(_link(fields))
            except PlanError as error:
                raise PlanError(f"level {number}: {error}") from None
        return cls(links, units=units)

    def as_table(self) -> dict[str, Any]:
        sizes = [{"ranks": unit} for unit in self.units] + [{}]
        levels = [size | link.as_table() for size, link in zip(sizes, self.links)]
        return {"version": FORMAT_VERSION, "level": levels}

    def to_toml(self) -> str:
        """Return the text of a file that `load` reads."""
        lines = [f"version = {FORMAT_VERSION}"]
        for level in self.as_table()["level"]:
            lines += ["", "[[level]]"]
            for key, value in level.items():
                if isinstance(value, dict):
                    pairs = ", ".join(f"{name} = {number!r}" for name, number in value.items())
                    lines.append(f"{key} = {{ {pairs} }}")
                else:
                    lines.append(f"{key} = {json.dumps(value)}")
        return "\n".join(lines) + "\n"


_ANY_LINK = Link(latency_s=0, bytes_per_s=1)


def _link(fields: dict[str, Any]) -> Link:
    common = {name: fields[name] for name in _NUMBERS if name in fields}
    special = {
        kind: Link(**common | check_keys(fields[kind], kind, [], _NUMBERS))
        for kind in _KINDS
        if kind in fields
    }
    return Link(**common, collectives=special)
