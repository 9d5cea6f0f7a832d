"""A trainer's weights under the names that it would save, for a target in another world."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from placements.regions import Region, flat_range, region_shape, region_size
from planner.backends.torch.arrays import Tensor
from planner.backends.torch.wire import Wire
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.weights.adapters import BARE_ADAPTERS
from planner.interop.torch.weights.arguments import (
    config_as_dict,
    config_in,
    config_of,
    config_text,
    first_given,
    rules_for_module,
    rules_in,
    rules_text,
    settings_of,
)
from planner.interop.torch.weights.state import State
from planner.interop.torch.weights.together import Alone, checksums, on_every_rank
from planner.model.families import read_config
from planner.model.live.copies import Checksum, Copies, check_equal, tie_error
from planner.model.live.held import Held, Side
from planner.model.live.messages import with_repeats, without_repeats
from planner.model.live.shares import Holdings
from planner.model.live.source import read_source
from planner.model.live.tables import LiveModel
from planner.model.names import is_adapter, is_training_state
from planner.model.pieces import Piece, StoredArray, carried
from planner.model.rules.rules import Rules

_VALUE_HEAD = re.compile(r"(v|value)_head\.")  # as TRL, verl and OpenRLHF name a critic's head


class _Part(NamedTuple):
    """Where a rank finds one of the arrays that it sends: `region` of its state's tensor `name`."""

    name: str
    region: Region
    start: int | None = None  # the place of its first element, if it is a box of a flat shard


class TrainerWeights:
    """What all of a trainer's ranks hold. Making one, and `read`, are collective.

    specs         the tensors that `save_pretrained` would write
    ties          for each other name of such a tensor, the one that is written
    is_known      whether a family says that these are all of the model
    family_names  the tensors that the family has
    holdings      which rank has which pieces of them
    """

    def __init__(
        self, wire: Wire | Alone, model: Any, rules: Any, config: Any, timeout: float
    ) -> None:
        self._rank = wire.rank
        self._state: State | None = None
        reports = on_every_rank(wire, lambda: self._report(wire, model, rules, config), timeout)
        on_every_rank(wire, lambda: self._describe(reports), timeout)
        if self._copies.names:
            cells = list(self._copies.cells(wire.rank, self._copies.names))
            check_equal(on_every_rank(wire, lambda: checksums(cells, self.read()), timeout))

    def _report(self, wire: Wire | Alone, model: Any, rules: Any, config: Any) -> Any:
        """Read this rank's arguments, and return what the other ranks must know of them."""
        config, held = config_as_dict(config), {}
        if model is not None:
            self._state = State(model, "model", wire.world_ranks(), written=False, as_shards=True)
            held = self._state.held
            self._state.refuse_other_values()
            if is_adapter(held):
                raise PlanError(BARE_ADAPTERS)
        if not config and isinstance(rules, Rules):
            config = rules.named_sizes.config
        config = config or config_of(model)
        return without_repeats(held), rules_text(rules), config_text(config), settings_of(model)

    def _describe(self, reports: list[Any]) -> None:
        """Work out the model from the reports of all ranks. Every rank gets the same."""
        helds, rules, configs, settings = zip(*reports)
        side = {rank: held for rank, it in enumerate(helds) if (held := with_repeats(*it))}
        if not side:
            raise PlanError("no rank has a tensor in model")
        self.config = config_in(first_given(configs)) or read_config(None)
        given = rules_for_module(
            rules_in(first_given(rules)), self.config, first_given(settings), "src_rules"
        )
        tables, model, _ = read_source(side, given, {}, None, self.config)
        self.is_known, self.ties = not model.family.unknown, model.ties
        self.family_names = model.family.tensors.keys()
        if self.is_known and (absent := next(model.absent(), None)):
            raise PlanError(
                f"no rank holds {absent!r}, which a {model.family.name} of this config has; every "
                "rank with a part of the model must be in the group, and pass its part"
            )
        self.specs = {
            name: spec
            for name, spec in model.tensors.items()
            if name not in model.ties
            and (name in model.family.tensors or not _is_for_training(name, self.is_known))
        }
        for name, to in model.ties.items():
            if name in model.tensors and model.tensors[name][0] != model.tensors[to][0]:
                raise tie_error(repr(to), repr(name))
        self._list_arrays(side, tables)

    def _list_arrays(self, side: Side, tables: LiveModel) -> None:
        """Find the arrays that each rank sends, and those that are taken for copies."""
        arrays: dict[int, list[StoredArray]] = {rank: [] for rank in tables.ranks}
        compared = list(tables.unread)
        for rank in tables.ranks:
            for array in tables.arrays(rank).values():
                held = side[rank][array.name]
                boxes = [box for box, _ in _in_boxes(array, held)]
                arrays[rank] += boxes
                # A head that is the embedding's own memory cannot differ from it.
                is_alias = all(piece.tensor in self.ties for piece in array.pieces)
                if not (held.twin and is_alias):
                    compared += [(rank, box) for box in boxes]
        origins = {name: self.ties.get(name, name) for name in [*self.specs, *self.ties]}
        self._copies = Copies(compared, origins, tables.shapes)
        self._loose_ties = list(self._copies.cells(self._rank, self._copies.loose_ties()))
        self.holdings = Holdings(arrays, self.specs, self.ties)

        own = list(tables.arrays(self._rank).values()) if self._rank in arrays else []
        unread = [array for rank, array in tables.unread if rank == self._rank]
        self._parts = {
            box.name: part
            for array in own + unread
            for box, part in _in_boxes(array, side[self._rank][array.name])
        }
        tied = {*self.ties, *self.ties.values()}
        self._tied_arrays = {
            self._parts[box.name].name
            for box in arrays.get(self._rank, ())
            if any(piece.tensor in tied for piece in box.pieces)
        }

    def read(self) -> dict[str, Tensor]:
        """Return this rank's arrays as they are now, by the names that `holdings` has for them."""
        if (state := self._state) is None:
            return {}
        names = list(dict.fromkeys(part.name for part in self._parts.values()))
        state.gather_adapters()
        shards, found = dict(zip(names, state.tensors(names))), {}
        state.refuse_adapters_on(self._tied_arrays)
        for array, (name, region, start) in self._parts.items():
            shard = shards[name].detach()
            if start is not None:
                shard = shard[start : start + region_size(region)].view(region_shape(region))
            found[array] = state.merged(name, shard, region)
        for device in {it.device for it in found.values() if it.device.type != "cpu"}:
            load("torch").accelerator.synchronize(device)  # other threads will read them
        return found

    def checksums_of_ties(self, tensors: dict[str, Tensor]) -> list[Checksum]:
        """Return what shows whether tied tensors that have come apart in memory are still equal."""
        return checksums(self._loose_ties, tensors)


def _in_boxes(array: StoredArray, held: Held) -> Iterator[tuple[StoredArray, _Part]]:
    """Yield an array as it is, or if a rank has only a flat range of it, as its boxes.

    Elements 2 to 10 of a 4 x 4 array are three boxes: the end of row 0, row 1, and most of row 2.
    """
    if not held.flat:
        yield array, _Part(array.name, held.region)
        return
    start = 0
    for number, region in enumerate(flat_range(held.region, *held.flat)):
        name, box = f"{array.name} (part {number})", tuple([runs[0] for runs in region])
        within = Piece(array.name, box, (0,) * len(box), tuple(range(len(box))))
        pieces = tuple([inside for piece in array.pieces for inside in carried(piece, within)])
        stored = StoredArray(name, region_shape(region), array.dtype, pieces)
        yield stored, _Part(array.name, region, start)
        start += region_size(region)


def _is_for_training(name: str, is_known: bool) -> bool:
    """Tell whether to leave out a tensor that the family lacks. An unknown one may serve a head."""
    return is_training_state(name) or (is_known and bool(_VALUE_HEAD.match(name)))
