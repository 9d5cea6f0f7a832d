"""A network as nested levels of links, and its TOML file."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from placements.dtypes import as_dtype
from placements.errors import brief, is_whole_number
from planner.cost.arithmetic import DEFAULT, GivenRates, Rates, preset_rates, read_rates
from planner.cost.link import LINK_FIGURES, LINK_KINDS, Link
from planner.cost.presets import preset_links
from planner.errors import PlanError, within
from planner.files import check_keys, check_version, parse_document, read_text

FORMAT_VERSION = 1
MAX_LEVELS = 8


@dataclass(frozen=True, init=False)
class Topology:
    """Levels of links, innermost first.

    `units` has one size fewer than `links`: ranks in a node, ranks in a rack, and so on. Rank r
    is in node r // units[0]. `links[0]` is one rank's link inside its node, and each later one is
    the whole link out of one unit of the level before.

    `flops_per_s` is optional: how fast one rank multiplies matrices, as one number or by dtype.
    """

    links: tuple[Link, ...]
    units: tuple[int, ...]
    flops_per_s: Rates = ()

    def __init__(
        self, links: Sequence[Link], *, units: Sequence[int] = (), flops_per_s: GivenRates = None
    ) -> None:
        links, units = tuple(links), tuple(units)
        if not 1 <= len(links) <= MAX_LEVELS or not all(isinstance(k, Link) for k in links):
            raise PlanError(f"a topology has 1 to {MAX_LEVELS} Links, not {brief(links)}")
        if len(units) != len(links) - 1:
            raise PlanError(f"{len(links)} levels need {len(links) - 1} units, not {brief(units)}")
        if any(link.algorithm != "direct" for link in links):
            raise PlanError("an algorithm belongs to one kind of step; give it in collectives")
        if links[0].rank_bytes_per_s or any(
            k.algorithm != "direct" for _, k in links[0].collectives
        ):
            raise PlanError(
                "the first level is one rank's own link, so it has no rank_bytes_per_s, and a ring "
                "or a tree would load it no differently"
            )
        inner = 1
        for unit in units:
            if not is_whole_number(unit) or not 0 < unit < 2**31 or unit % inner:
                multiple = f" and a multiple of {inner}" if inner > 1 else ""
                raise PlanError(
                    "the ranks in a node or other unit must be a positive whole number"
                    f"{multiple}, not {brief(unit)}"
                )
            inner = unit
        self.__dict__.update(
            links=links, units=tuple(map(int, units)), flops_per_s=read_rates(flops_per_s)
        )

    def __hash__(self) -> int:
        # Every price is looked up by its topology, and hashing all the protocols would be slow.
        return hash((self.units, self.links[0].bytes_per_s, self.links[-1].bytes_per_s))

    def flops_for(self, dtype: Any) -> float | None:
        """Return one rank's flops a second in a dtype, or None if the topology gives no rates.

        A dtype that is not listed gets the rate named "default", or else the slowest.
        """
        rates = dict(self.flops_per_s)
        others = rates.get(DEFAULT) or min(rates.values(), default=None)
        return rates.get(as_dtype(dtype).name, others)

    @classmethod
    def two_level(
        cls, ranks_per_node: int, *, intra: Link, inter: Link, flops_per_s: GivenRates = None
    ) -> Topology:
        """Return nodes joined by a network. `inter` is one node's whole link, each way."""
        return cls([intra, inter], units=[ranks_per_node], flops_per_s=flops_per_s)

    @classmethod
    def preset(cls, name: str, ranks_per_node: int = 8) -> Topology:
        """Return a100, h100, h200 or b200: NVLink inside a node, one network card for each GPU."""
        cls([_ANY_LINK, _ANY_LINK], units=[ranks_per_node])  # check it before multiplying by it
        links = preset_links(name, ranks_per_node)
        return cls(links, units=[ranks_per_node], flops_per_s=preset_rates(name))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Topology:
        """Read a topology file, in TOML or JSON, or what nccl-tests and nvidia-smi topo -m print.

        The output of those tools may be in one file or in several.
        """
        from planner.cost.cluster.levels import is_tool_output, levels_in  # seldom needed

        names = ", ".join(os.fspath(each) for each in (path, *more))
        texts = [read_text(each, "topology file") for each in (path, *more)]
        for each, text in zip((path, *more), texts):
            if more and not is_tool_output(text):
                raise PlanError(
                    f"{os.fspath(each)} is not the output of nccl-tests or of nvidia-smi topo -m, "
                    "and only those can be read together"
                )
        if is_tool_output(texts[0]):
            with within(names):
                links, units = levels_in("\n".join(texts))
                return cls(links, units=units)
        if "level" not in texts[0].lower():
            raise PlanError(
                f"topology file {names} has no [[level]] table, no heading of a table of "
                "nccl-tests (out-of-place, busbw), and no row GPU0 of nvidia-smi topo -m"
            )
        document = parse_document(texts[0], f"topology file {names}")
        with within(names):
            return cls.from_table(document)

    @classmethod
    def from_table(cls, document: object) -> Topology:
        """Read and check the dict that a topology file or a stored plan holds."""
        table = check_keys(document, "a topology", ["level"], ["version", "flops_per_s"])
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
            fields = check_keys(
                level,
                where,
                [*LINK_FIGURES[:2], *size],
                [*LINK_FIGURES[2:], "rank_bytes_per_s", *LINK_KINDS],
            )
            units += [fields.pop(key) for key in size]
            with within(f"level {number}"):
                links.append(_link(fields))
        return cls(links, units=units, flops_per_s=table.get("flops_per_s"))

    def as_table(self) -> dict[str, Any]:
        sizes = [{"ranks": unit} for unit in self.units] + [{}]
        levels = [size | link.as_table() for size, link in zip(sizes, self.links)]
        rates = {"flops_per_s": dict(self.flops_per_s)} if self.flops_per_s else {}
        return {"version": FORMAT_VERSION, **rates, "level": levels}

    def to_toml(self) -> str:
        """Return the text of a file that `load` reads."""
        lines = [f"version = {FORMAT_VERSION}"]
        if self.flops_per_s:
            lines.append(f"flops_per_s = {_inline(dict(self.flops_per_s))}")
        for level in self.as_table()["level"]:
            lines += ["", "[[level]]"]
            for key, value in level.items():
                if isinstance(value, list):
                    lines += [f"{key} = [", *[f"  {_inline(each)}," for each in value], "]"]
                else:
                    lines.append(f"{key} = {_inline(value)}")
        return "\n".join(lines) + "\n"


_ANY_LINK = Link(latency_s=0, bytes_per_s=1)


def _inline(value: object) -> str:
    if not isinstance(value, dict):
        return json.dumps(value)
    return f"{{ {', '.join(f'{name} = {json.dumps(each)}' for name, each in value.items())} }}"


def _link(fields: dict[str, Any]) -> Link:
    """A kind of step takes the level's own figures for those that it leaves out."""
    common = {name: fields[name] for name in LINK_FIGURES if name in fields}
    special = []
    for kind in LINK_KINDS:
        if kind in fields:
            given = fields[kind]  # one protocol's table, or a list of them
            for table in given if given and isinstance(given, list) else [given]:
                own = check_keys(table, kind, [], [*LINK_FIGURES, "algorithm"])
                special.append((kind, Link(**common | own)))
    return Link(**common, rank_bytes_per_s=fields.get("rank_bytes_per_s"), collectives=special)
