"""WeightSync: move a trainer's live weights into an engine's, after every step."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from planner.backends.torch.arrays import overlap
from planner.backends.torch.backend import TorchPrepared
from planner.backends.torch.staging import StagingTransport
from planner.backends.torch.wire import Wire
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.interop.torch.internals import storage_of
from planner.interop.torch.weights.adapters import BARE_ADAPTERS, MergingArrays
from planner.interop.torch.weights.state import State, config_as_dict, rules_from
from planner.interop.torch.weights.together import (
    checksums,
    config_in,
    config_text,
    on_every_rank,
    rules_in,
    rules_text,
)
from planner.model.casts import barely_narrows
from planner.model.live.copies import Checksum, check_equal
from planner.model.live.held import names_in
from planner.model.live.messages import document_text, with_repeats, without_repeats
from planner.model.live.pairing import LiveEnds, paired
from planner.model.names import is_adapter, is_training_state
from planner.model.plans.lowering import ModelJob, Narrowing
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
    args: list[dict[str, Any]]  # the settings of each side's module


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
        states: dict[str, State] = {}

        def read(given: Any, what: str, *, merges: bool = False) -> bool:
            """Read one side, and tell whether it has PEFT's adapters in it."""
            if given is None:
                return False
            state = State(given, what, wire.world_ranks(), written=what == "dst", merges=merges)
            for key in state.others:
                if what == "dst" or not is_training_state(key):
                    raise PlanError(f"{what}[{key!r}] is not a torch tensor")
            states[what] = state
            return is_adapter(state.held)

        # A target with adapters of its own takes the source's as they are.
        keeps_adapters = any(on_every_rank(wire, lambda: read(dst, "dst")))

        def report() -> _Report:
            scratch_limit(topology, max_scratch)
            read(src, "src", merges=not keeps_adapters)
            sides = [states.get(what) for what in ("src", "dst")]
            configs = (state.own_config() for state in sides if state and config is None)
            old, new = (state and without_repeats(state.held) for state in sides)
            return _Report(
                old,
                new,
                rules_text(src_rules),
                rules_text(dst_rules),
                None if topology is None else document_text(topology.as_table()),
                config_text(config_as_dict(config)),
                config_text(next(filter(None, configs), None)),
                [state.own_args() if state else {} for state in sides],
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
        self._src, self._dst = states.get("src"), states.get("dst")
        self._compare(ends.copies.names)
        self._loose_ties = ends.copies.loose_ties()
        self._job = _LiveJob(self.plan, wire.size)
        transport = StagingTransport(wire, MergingArrays(wire.default_device()))
        self._run = TorchPrepared(transport, self._job, (), True, "C")

    def __call__(self) -> None:
        """Read the present values of `src`, and write `dst`."""
        self._compare(self._loose_ties)
        self._run(self._src, out=self._dst)
        self._job.has_run = True

    def _compare(self, names: list[str]) -> None:
        """Refuse a source in which the copies of these tensors differ."""
        if names:
            check_equal(on_every_rank(self._wire, lambda: self._checksums(names)))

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
    in_turn = [reports[rank], *reports]

    def first(option: str) -> str | None:
        return next(filter(None, (getattr(it, option) for it in in_turn)), None)

    table = first("topology")
    topology = None if table is None else Topology.from_table(json.loads(table))
    given = [rules_in(first(key)) for key in ("src_rules", "dst_rules")]
    # Rules that were loaded with a config know the model too, and so does a module of transformers.
    configs = [it.named_sizes.config for it in given if isinstance(it, Rules)]
    own_config = next(filter(None, (it.own_config for it in reports)), None)
    config = next(filter(None, [config_in(first("config")), *configs]), None)
    config = config or config_in(own_config)
    rules = [rules_from(it, config, key) for it, key in zip(given, ("src_rules", "dst_rules"))]
    for side, own in enumerate(rules):
        args = next(filter(None, (it.args[side] for it in reports)), {})
        rules[side] = own and own.for_args(args)
    src = {rank: with_repeats(*it.src) for rank, it in enumerate(reports) if it.src is not None}
    dst = {rank: with_repeats(*it.dst) for rank, it in enumerate(reports) if it.dst is not None}
    try:
        ends = paired(src, dst, rules[0], rules[1], config)
    except PlanError:
        if is_adapter(names_in(src)) and not is_adapter(names_in(dst)):
            raise PlanError(BARE_ADAPTERS) from None
        raise
    return ModelPlan(ends, topology, scratch_limit(topology, max_scratch))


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


class _LiveJob(ModelJob):
    """A model plan whose arrays are looked up at each run, where a fault reaches every rank."""

    def __init__(self, plan: ModelPlan, size: int) -> None:
        super().__init__(plan)
        self._size, self.has_run = size, False

    @cached_property
    def subject(self) -> Subject:
        """Ranks with nothing to move agree too, so that no smaller group has to be made."""
        return super().subject._replace(ranks=range(self._size))

    def arrays(
        self, ports: tuple[list[Port], list[Port]], rank: int, given: Any, out: Any
    ) -> tuple[Sequence[Any], Sequence[Any] | None]:
        sources, targets = ([port.tensor for port in own] for own in ports)
        # Every rank that has a module reads it, since FSDP1's state_dict() is collective.
        if given is not None:
            given.gather_adapters()
        old = [] if given is None else given.tensors(sources)
        new = [] if out is None else out.tensors(targets)
        if not self.has_run:
            _refuse_overlap(dict(zip(sources, old)), dict(zip(targets, new)))
        return [given.merged(name, shard) for name, shard in zip(sources, old)], new

    def narrowings(self, rank: int) -> list[Narrowing]:
        """A check costs half as much as the cast, so that to bfloat16 is left to the first call."""
        casts = super().narrowings(rank)
        return [it for it in casts if not (self.has_run and barely_narrows(it.old, it.new))]

    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        return super().rounds(rank, strides, style) if rank in self.plan.sent_bytes else iter(())
