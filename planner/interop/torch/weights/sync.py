"""WeightSync: move a trainer's live weights into an engine's, after every step."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from placements import PlacementError
from planner.backends.torch.arrays import overlap, torch_dtype
from planner.backends.torch.backend import TorchPrepared
from planner.backends.torch.staging import StagingTransport
from planner.backends.torch.values import checksum
from planner.backends.torch.wire import Wire
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.extras import load
from planner.interop.torch.internals import storage_of
from planner.interop.torch.weights.state import State, config_as_dict, piece_of, rules_from
from planner.model.casts import barely_narrows
from planner.model.families import ModelConfig
from planner.model.live.copies import Cell, Checksum, check_equal
from planner.model.live.held import Held
from planner.model.live.pairing import LiveEnds, paired
from planner.model.names import is_training_state
from planner.model.plans.lowering import ModelJob, Narrowing
from planner.model.plans.plan import scratch_limit
from planner.model.plans.value import ModelPlan
from planner.model.rules.rules import Rules
from planner.program.instructions import Round, Style
from planner.program.jobs import Port, Strides, Subject

Result = TypeVar("Result")


class _Report(NamedTuple):
    """What one rank tells the others."""

    src: dict[str, Held] | None
    dst: dict[str, Held] | None
    options: dict[str, Any]  # those that it was given
    own_config: ModelConfig | None  # that of its module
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
        wire, dist = Wire(group), load("torch.distributed")
        members = dist.get_process_group_ranks(wire.group())
        ranks = {member: dist.get_group_rank(wire.group(), member) for member in members}
        states: list[State | None] = []

        def report() -> _Report:
            scratch_limit(topology, max_scratch)
            for given, what in ((src, "src"), (dst, "dst")):
                state = None if given is None else State(given, what, ranks, written=what == "dst")
                states.append(state)
                for key in state.others if state else ():
                    if what == "dst" or not is_training_state(key):
                        raise PlanError(f"{what}[{key!r}] is not a torch tensor")
            options = {"src_rules": src_rules, "dst_rules": dst_rules, "topology": topology}
            options["config"] = config_as_dict(config)
            configs = (state.own_config() for state in states if state)
            own_config = next(filter(None, configs), None) if config is None else None
            old, new = (None if state is None else state.held for state in states)
            options = {key: it for key, it in options.items() if it is not None}
            args = [state.own_args() if state else {} for state in states]
            return _Report(old, new, options, own_config, args)

        reports = _on_every_rank(wire, report)

        def make_plan() -> bytes:
            self.plan = _planned(reports, wire.rank, max_scratch)
            return self.plan.digest

        digests = _on_every_rank(wire, make_plan)
        if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise PlanError(
                f"ranks 0 and {odd[0]} made different plans; give every rank the same rules, "
                "config, topology and max_scratch"
            )
        ends = self.plan.ends
        assert isinstance(ends, LiveEnds)
        self._wire, self._states, self._copies = wire, states, ends.copies
        self._compare(ends.copies.names)
        self._loose_ties = ends.copies.loose_ties()
        self._job = _LiveJob(self.plan, wire.size)
        self._run = TorchPrepared(StagingTransport(wire), self._job, (), True, "C")

    def __call__(self) -> None:
        """Read the present values of `src`, and write `dst`."""
        self._compare(self._loose_ties)
        self._run(self._states[0], out=self._states[1])
        self._job.has_run = True

    def _compare(self, names: list[str]) -> None:
        """Refuse a source in which the copies of these tensors differ."""
        if names:
            cells = list(self._copies.cells(self._wire.rank, names))
            check_equal(_on_every_rank(self._wire, lambda: _checksums(cells, self._states[0])))

    def __repr__(self) -> str:
        return f"<WeightSync of {self.plan!r}>"


def _planned(reports: list[_Report], rank: int, max_scratch: int | str) -> ModelPlan:
    """Make the plan. A rank that left an option out takes that of the first rank that has it."""
    options: dict[str, Any] = {}
    for report in (*reversed(reports), reports[rank]):
        options |= report.options
    config, topology = options.get("config"), options.get("topology")
    given = [options.get(key) for key in ("src_rules", "dst_rules")]
    # Rules that were loaded with a config know the model too, and so does a module of transformers.
    configs = [it.named_sizes.config for it in given if isinstance(it, Rules)]
    config = next(filter(None, [config, *configs, *(it.own_config for it in reports)]), None)
    rules = [rules_from(it, config, key) for it, key in zip(given, ("src_rules", "dst_rules"))]
    for side, own in enumerate(rules):
        args = next(filter(None, (it.args[side] for it in reports)), {})
        rules[side] = own and own.for_args(args)
    src = {rank: it.src for rank, it in enumerate(reports) if it.src is not None}
    dst = {rank: it.dst for rank, it in enumerate(reports) if it.dst is not None}
    ends = paired(src, dst, rules[0], rules[1], config)
    return ModelPlan(ends, topology, scratch_limit(topology, max_scratch))


def _checksums(cells: list[Cell], src: State | None) -> list[Checksum]:
    """Return a checksum of each part of this rank's source that has a copy somewhere."""
    if src is None:
        return []
    names = list(dict.fromkeys(cell.array for cell in cells))
    tensors, found = dict(zip(names, src.tensors(names))), []
    for cell in cells:
        values = piece_of(tensors[cell.array].detach(), cell.piece)[cell.index]
        digest = checksum(values, torch_dtype(cell.dtype))
        found.append(Checksum(cell.tensor, cell.box, cell.array, digest))
    return found


def _on_every_rank(wire: Wire, work: Callable[[], Result]) -> list[Result]:
    """Return each rank's result. If any fails, all raise one error, and none is left waiting."""
    failure, outcome = None, (b"", "")
    try:
        outcome = pickle.dumps(work()), ""
    except Exception as error:
        is_ours = isinstance(error, PlanError | PlacementError)
        failure, outcome = None if is_ours else error, (b"", str(error) if is_ours else repr(error))
    outcomes: list[Any] = [None] * wire.size
    load("torch.distributed").all_gather_object(outcomes, outcome, group=wire.group())
    complaints = [complaint for _, complaint in outcomes]
    for rank, complaint in enumerate(complaints):
        if complaint:
            is_shared = complaints.count(complaint) == len(complaints)
            raise PlanError(complaint if is_shared else f"on rank {rank}: {complaint}") from failure
    return [pickle.loads(result) for result, _ in outcomes]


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
        old = [] if given is None else given.tensors(sources)
        new = [] if out is None else out.tensors(targets)
        if not self.has_run:
            _refuse_overlap(dict(zip(sources, old)), dict(zip(targets, new)))
        return old, new

    def narrowings(self, rank: int) -> list[Narrowing]:
        """A check costs half as much as the cast, so that to bfloat16 is left to the first call."""
        casts = super().narrowings(rank)
        return [it for it in casts if not (self.has_run and barely_narrows(it.old, it.new))]

    def rounds(self, rank: int, strides: Strides, style: Style) -> Iterator[Round]:
        return super().rounds(rank, strides, style) if rank in self.plan.sent_bytes else iter(())
