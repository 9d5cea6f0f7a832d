"""WeightSync: move a trainer's live weights into an engine's, after every step."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from placements.regions import Box
from planner.backends.torch.arrays import overlap
from planner.backends.torch.backend import TorchPrepared
from planner.backends.torch.staging import StagingTransport
from planner.backends.torch.wire import Wire
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.interop.torch.internals import storage_of
from planner.interop.torch.weights.adapters import BARE_ADAPTERS, MergingArrays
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
from planner.interop.torch.weights.repeated import RepeatedJob
from planner.interop.torch.weights.state import State
from planner.interop.torch.weights.together import checksums, on_every_rank
from planner.model.live.copies import Checksum, check_equal
from planner.model.live.held import names_in
from planner.model.live.messages import document_text, with_repeats, without_repeats
from planner.model.live.pairing import LiveEnds, paired
from planner.model.names import is_adapter
from planner.model.plans.plan import scratch_limit
from planner.model.plans.value import ModelPlan
from planner.model.rules.rules import Rules
from planner.program.instructions import Round, Style
from planner.program.jobs import Port, Strides, Subject


class _Report(NamedTuple):
    """What one rank tells the others. All but its tensors is text, or None if it was not given."""

    src: Any
    dst: Any
    src_rules: str | None
    dst_rules: str | None
    topology: str | None
    config: str | None
    own_config: str | None  # that of its module
    src_settings: dict[str, Any]  # those of a trainer's own module
    dst_settings: dict[str, Any]


class WeightSync:
    """Copies the weights in `src` into `dst`, in place, each time that it is called.

    `src` and `dst` are this rank's modules or {name: tensor}, or None on a rank that has no such
    side. DTensors describe themselves, and plain tensors are as the rules of their side say. Each
    target keeps its own dtype. `config` is a transformers config, a dict or a path. Making one and
    calling it are collective over `group`, whose ranks are those that rules and errors speak of.
    """

    plan: ModelPlan

    def __init__(
        self,
        src: Any,
        dst: Any,
        src_rules: Any = None,
        dst_rules: Any = None,
        config: Any = None,
        group: Any = None,
        topology: Topology | None = None,
        max_scratch: int | str = "1GiB",
    ) -> None:
        wire = Wire(group)
        self._src: State | None = None
        self._dst: State | None = None

        def read_target() -> bool:
            """Tell whether this rank's target has PEFT's adapters in it."""
            if dst is None:
                return False
            self._dst = State(dst, "dst", wire.world_ranks(), written=True)
            self._dst.refuse_other_values()
            return is_adapter(self._dst.held)

        # A target with adapters of its own takes the source's as they are.
        merges = not any(on_every_rank(wire, read_target))

        def report() -> _Report:
            scratch_limit(topology, max_scratch)
            if src is not None:
                self._src = State(src, "src", wire.world_ranks(), written=False, merges=merges)
                self._src.refuse_other_values()
            own_config = first_given(map(config_of, (src, dst))) if config is None else None
            return _Report(
                None if self._src is None else without_repeats(self._src.held),
                None if self._dst is None else without_repeats(self._dst.held),
                rules_text(src_rules),
                rules_text(dst_rules),
                None if topology is None else document_text(topology.as_table()),
                config_text(config_as_dict(config)),
                config_text(own_config),
                settings_of(src),
                settings_of(dst),
            )

        reports = [_Report(*it) for it in on_every_rank(wire, report)]

        def make_plan() -> bytes:
            self.plan = _planned(reports, wire.rank, max_scratch)
            return self.plan.digest

        digests = on_every_rank(wire, make_plan)
        if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise PlanError(
                f"ranks 0 and {odd[0]} made different plans; give every rank the same rules, "
                "config, topology and max_scratch"
            )
        ends = self.plan.ends
        assert isinstance(ends, LiveEnds)
        self._wire, self._copies = wire, ends.copies
        compared = self._compare(ends.copies.names)
        self._loose_ties = ends.copies.loose_ties()
        self._job = _LiveJob(self.plan, wire.size, _tied_arrays(compared))
        transport = StagingTransport(wire, MergingArrays(wire.default_device()))
        self._run = TorchPrepared(transport, self._job, (), True, "C")

    def __call__(self) -> None:
        """Read the present values of `src`, and write `dst`."""
        self._compare(self._loose_ties)
        self._run(self._src, out=self._dst)
        self._job.has_run = True

    def _compare(self, names: list[str]) -> list[Sequence[Checksum]]:
        """Refuse a source in which copies of these tensors differ. Return each rank's checksums."""
        if not names:
            return []
        by_rank = on_every_rank(self._wire, lambda: self._checksums(names))
        check_equal(by_rank)
        return by_rank

    def _checksums(self, names: list[str]) -> list[Checksum]:
        if self._src is None:
            return []
        cells = list(self._copies.cells(self._wire.rank, names))
        arrays = list(dict.fromkeys(cell.array for cell in cells))
        return checksums(cells, dict(zip(arrays, self._src.tensors(arrays))))

    def __repr__(self) -> str:
        return f"<WeightSync of {self.plan!r}>"


def _planned(reports: list[_Report], rank: int, max_scratch: int | str) -> ModelPlan:
    """Make the plan. A rank that left an option out takes that of the first rank that has it."""
    own_first = [reports[rank], *reports]
    table = first_given(it.topology for it in own_first)
    topology = None if table is None else Topology.from_table(json.loads(table))
    src_rules = rules_in(first_given(it.src_rules for it in own_first))
    dst_rules = rules_in(first_given(it.dst_rules for it in own_first))

    # Rules that were loaded with a config know the model too, and so does a module of transformers.
    configs = [config_in(first_given(it.config for it in own_first))]
    configs += [it.named_sizes.config for it in (src_rules, dst_rules) if isinstance(it, Rules)]
    config = first_given(configs) or config_in(first_given(it.own_config for it in reports))

    src_settings = first_given(it.src_settings for it in reports)
    dst_settings = first_given(it.dst_settings for it in reports)
    src_rules = rules_for_module(src_rules, config, src_settings, "src_rules")
    dst_rules = rules_for_module(dst_rules, config, dst_settings, "dst_rules")
    src = {rank: with_repeats(*it.src) for rank, it in enumerate(reports) if it.src is not None}
    dst = {rank: with_repeats(*it.dst) for rank, it in enumerate(reports) if it.dst is not None}
    try:
        ends = paired(src, dst, src_rules, dst_rules, config)
    except PlanError:
        if is_adapter(names_in(src)) and not is_adapter(names_in(dst)):
            raise PlanError(BARE_ADAPTERS) from None
        raise
    return ModelPlan(ends, topology, scratch_limit(topology, max_scratch))


def _tied_arrays(by_rank: list[Sequence[Checksum]]) -> set[str]:
    """Return the source's arrays that were compared with one of another name, as a tied head is."""
    holders: dict[tuple[str, Box], set[str]] = {}
    for own in by_rank:
        for it in own:
            holders.setdefault((it.tensor, it.box), set()).add(it.array)
    return {name for names in holders.values() if len(names) > 1 for name in names}


def _refuse_overlap(sources: dict[str, Any], targets: dict[str, Any]) -> None:
    """Refuse a target that would change a source while that is being sent."""
    by_storage: dict[Any, list[str]] = {}
    for name, tensor in sources.items():
        if (storage := storage_of(tensor)) is not None:
            by_storage.setdefault(storage, []).append(name)
    for name, tensor in targets.items():
        for other in by_storage.get(storage_of(tensor), ()):
            if overlap(sources[other], tensor):
                raise PlanError(f"dst's {name!r} overlaps src's {other!r} in memory; clone one")


class _LiveJob(RepeatedJob):
    """A model plan whose arrays are looked up at each run, where a fault reaches every rank."""

    def __init__(self, plan: ModelPlan, size: int, tied: set[str]) -> None:
        super().__init__(plan)
        self._size, self._tied = size, tied

    @cached_property
    def subject(self) -> Subject:
        """Ranks with nothing to move agree too, so that no smaller group has to be made."""
        return super().subject._replace(ranks=range(self._size))

    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        sources, targets = ([port.tensor for port in own] for own in ports)
        # Every rank that has a module reads it, since FSDP1's state_dict() is collective.
        old = []
        if given is not None:
            given.gather_adapters()
            old = given.tensors(sources)
            given.refuse_adapters_on(self._tied)  # the checksums are of the weights without them
        new = [] if out is None else out.tensors(targets)
        if not self.has_run:
            _refuse_overlap(dict(zip(sources, old)), dict(zip(targets, new)))
        return [given.merged(name, shard) for name, shard in zip(sources, old)], new

    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        return super().rounds(rank, strides, style) if rank in self.plan.sent_bytes else iter(())
