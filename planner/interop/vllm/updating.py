"""One update of one engine, as the trainer's ranks go through it.

    1. The trainer's ranks meet, and each checks its own tensors.
    2. The engine's workers are invited. The first time, each says what it needs, and all plan.
    3. The weights move into the workers' host memory.        A failure up to here changes nothing.
    4. The engine is paused.
    5. The workers put the weights into the model.            A failure here leaves it paused.
    6. All have acknowledged, so the caches are reset and the engine resumes.

If the workers lack the memory for step 3, the weights move during step 5, a batch at a time.

Rank 0 runs `Leading`, which gives orders. Every rank, rank 0 too, carries them out in its `Steps`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placements import __version__
from planner.backends.torch.arrays import Tensor
from planner.errors import PlanError
from planner.interop.torch.weights.adapters import Merged
from planner.interop.torch.weights.trainer import TrainerWeights
from planner.interop.vllm.configs import check_same_model
from planner.interop.vllm.control import Background, Control
from planner.interop.vllm.links import Address, Deadline, Listener, Lost, proof, readable
from planner.interop.vllm.meeting import LEADER, Follower, Leader, Member
from planner.interop.vllm.needs import Needs
from planner.interop.vllm.routing import check_needs, round_bytes, shares_of, size_of
from planner.interop.vllm.transfer import Transfer, peers_of, transfers_of
from planner.model.families import read_config
from planner.model.live.copies import check_equal
from planner.model.live.messages import encoded

_STAYS_PAUSED = "; the engine stays paused until a sync succeeds"


@dataclass
class Engine:
    """What one trainer rank keeps about one engine, from update to update."""

    key: Any  # the URL or the LLM, or a description of another rank's LLM
    secret: bytes = field(repr=False)
    drivers: tuple[int, ...]  # the ranks that make vLLM's calls
    control: Control | None  # on those ranks
    address: Address = ("", 0)  # the leader's
    plan_id: str = ""
    transfers: list[Transfer] = field(default_factory=list)
    # Only the leader has these.
    listener: Listener | None = None
    needs: dict[int, Needs] = field(default_factory=dict)
    planned_for: object = None  # the options of the present plan


class Settings(NamedTuple):
    """What the updates of one call have in common."""

    trainer: TrainerWeights
    rank: int
    trainers: int
    timeout: float
    max_scratch: int  # for one engine
    in_flight: str
    version: int
    call_id: str  # by which a worker knows that one call has invited it twice
    tensors: dict[str, Tensor] | Exception  # this rank's arrays, or why they cannot be read
    staging: StagingRoom


class StagingRoom:
    """Decides which engines stage a whole update. Several may have workers on one host."""

    def __init__(self, max_staging: int | None) -> None:
        self.max_staging, self._lock = max_staging, threading.Lock()
        self._claimed: Counter[str] = Counter()

    def claim(self, workers: Sequence[tuple[str, int, int]]) -> bool:
        """Tell whether all of some workers can, given each one's host, free bytes and need."""
        if self.max_staging is not None:
            return all(size <= self.max_staging for _, _, size in workers)
        with self._lock:
            claimed = self._claimed.copy()
            for host, _, size in workers:
                claimed[host] += size
            if fits := all(claimed[host] <= free // 2 for host, free, _ in workers):
                self._claimed = claimed
        return fits


def update(engine: Engine, settings: Settings) -> str | None:
    """Do this rank's part in an update. Return why it failed, or None."""
    if settings.rank == LEADER:
        return Leading(engine, settings).run()
    member = Follower(settings.rank, settings.trainers, engine.secret, settings.timeout)
    steps = Steps(member, engine, settings)
    try:
        member.join(engine.address, f"trainer {settings.rank}")
        while (order := member.hear()) != "done":
            if order is not None:  # which only says that the leader is still there
                member.report(steps.orders[order[0]](*order[1:]))
        return None
    except Exception as error:
        return member.verdict(error)
    finally:
        member.close()
        steps.clean_up()


class Steps:
    """What a trainer rank does when the leader asks it to. A step's result goes to the leader."""

    def __init__(self, member: Member, engine: Engine, settings: Settings) -> None:
        self._member, self._engine, self._settings = member, engine, settings
        self._call: Background | None = None  # one of vLLM's, which lasts for several steps
        self._owes_resume = False

    @property
    def orders(self) -> dict[str, Callable[..., Any]]:
        """The steps by name."""
        names = "check", "count", "invite", "plan", "connect", "pause", "commit", "finish"
        return {name: getattr(self, name) for name in names}

    @property
    def _tensors(self) -> dict[str, Tensor]:
        if isinstance(self._settings.tensors, Exception):
            raise self._settings.tensors
        return self._settings.tensors

    @property
    def _control(self) -> Control:
        assert self._engine.control is not None
        return self._engine.control

    def _start(self, call: Callable[[], Any]) -> None:
        """Begin one of vLLM's calls. If it fails, so does whatever this member then waits for."""
        self._call = Background(call)
        self._member.check = self._call.check

    def _wait(self, awaited: str, call: Callable[[], Any] | None = None) -> Any:
        """Wait for the call that is under way. Then make `call`, if given, and wait for that."""
        deadline = Deadline(self._settings.timeout)
        if self._call is not None and call is not None:
            self._call.result(deadline, awaited)
        if call is not None:
            self._start(call)
        return self._call and self._call.result(deadline, awaited)

    def check(self) -> Any:
        """Return this rank's plan id, its checksums of ties, and whether it has adapters."""
        has_adapters = any(isinstance(it, Merged) for it in self._tensors.values())
        ties = self._settings.trainer.checksums_of_ties(self._tensors)
        return self._engine.plan_id, ties, has_adapters

    def count(self) -> Any:
        """Return how many workers the engine has, and whether they are several replicas."""
        control = self._control
        return self._wait(
            "the engine to answer", lambda: (control.count_workers(), control.has_replicas())
        )

    def invite(self, invitation: dict[str, Any]) -> None:
        """Have the workers join. The call goes on until they have staged the weights."""
        self._start(functools.partial(self._control.invite, invitation, self._engine.secret))

    def plan(self, plan: dict[str, Any] | None) -> Any:
        """Take a new plan, or with None keep the last. Return where to dial, and its digests."""
        engine, member = self._engine, self._member
        if plan is not None:
            engine.plan_id = ""
            engine.transfers = transfers_of(plan, member.rank)
            engine.plan_id = plan["id"]
        for transfer in engine.transfers:
            transfer.check_casts(self._tensors)
        return member.listen(peers_of(engine.transfers)), [
            it.plan.digest for it in engine.transfers
        ]

    def connect(self, addresses: Sequence[Any], is_staged: bool) -> None:
        """Link this rank to its peers, and send the weights now if the workers stage them."""
        self._member.connect(peers_of(self._engine.transfers), addresses)
        if is_staged:
            self.move()

    def move(self) -> None:
        """Send this rank's share of the weights."""
        for transfer in self._engine.transfers:
            transfer.run(self._member, self._tensors)

    def pause(self) -> None:
        """Pause the engine, and note whether a failure before the commit must resume it."""

        def pause() -> None:
            # An engine that was paused before may be so because it is half written.
            self._owes_resume = not self._control.is_paused()
            self._control.pause(self._settings.in_flight)

        self._wait("the engine to pause", pause)

    def commit(self, commit_proof: str, is_started: bool, is_staged: bool) -> None:
        """Have the workers write their model, and send the weights now unless they are staged."""
        self._owes_resume = False
        if self._engine.control is not None:
            commit = functools.partial(self._control.commit, commit_proof, is_started=is_started)
            self._start(commit)
        if not is_staged:
            self.move()

    def finish(self, version: int) -> None:
        """Have the engine drop its caches and resume."""
        self._wait("the engine to finish", functools.partial(self._control.finish, version))
        self._wait("the engine to resume", self._control.resume)

    def clean_up(self) -> None:
        """Resume an engine that was paused for nothing. The links must be closed by now."""
        control = self._engine.control
        if control is not None and control.is_in_process:
            with contextlib.suppress(Exception):  # the caller must not use an LLM while we do
                self._wait("the LLM")
        if control is not None and self._owes_resume:
            with contextlib.suppress(Exception):
                Background(control.resume).result(Deadline(self._settings.timeout), "the engine")


class Leading:
    """Trainer rank 0's part in an update."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._member = Leader(settings.trainers, engine.secret, settings.timeout, engine.address[0])
        self._steps = Steps(self._member, engine, settings)
        self._trainers, self._workers = range(settings.trainers), range(0)
        self._id, self._is_committing = secrets.token_hex(16), False

    def run(self) -> str | None:
        """Return why the update failed, or None."""
        member, followers = self._member, self._trainers[1:]
        try:
            self._update()
            self._tell_any(followers, "done")
            return None
        except Exception as error:
            member.check = lambda: None
            cause = member.cause(error) + (_STAYS_PAUSED if self._is_committing else "")
            member.fail(cause, self._workers)
            member.close_data_links()
            self._tell_any(followers, None)
            self._steps.clean_up()  # before any rank can go on to use the engine
            member.fail(cause, followers)
            return cause
        finally:
            member.close()

    def _update(self) -> None:
        member, drivers = self._member, self._engine.drivers
        self._admit_trainers()
        plan_ids, ties, has_adapters = zip(*self._ask(self._trainers, "check"))
        check_equal(ties)
        counts, has_replicas = zip(*self._ask(drivers, "count"))
        # Data-parallel replicas of a model with experts take each step together. If one had begun
        # a step when another stopped for the invitation, each would wait for the other.
        if pauses_early := any(has_replicas):
            self._ask(drivers, "pause")
        greetings = self._invite_workers(sum(counts))
        is_staged = self._plan([*plan_ids, *(it["plan"] for it in greetings)], any(has_adapters))
        if not pauses_early:
            self._ask(drivers, "pause")
        self._is_committing = True
        commit_proof = proof(self._engine.secret, "commit", self._id).hex()
        is_started = all(it["is_started"] for it in greetings)
        needed = drivers if is_staged else self._trainers  # all, if the weights have yet to move
        self._ask(needed, "commit", commit_proof, is_started, is_staged)
        member.gather(self._workers)
        self._ask(drivers, "finish", self._settings.version)

    def _ask(self, ranks: Sequence[int], order: str, *arguments: Any) -> list[Any]:
        """Have some trainer ranks take a step, and return their results."""
        followers = [rank for rank in ranks if rank != LEADER]
        self._member.tell(followers, (order, *arguments))
        self._tell_any([rank for rank in self._trainers[1:] if rank not in ranks], None)
        own = [self._steps.orders[order](*arguments)] if LEADER in ranks else []
        return [*own, *self._member.gather(followers).values()]

    def _tell_any(self, ranks: Sequence[int], value: Any) -> None:
        """Tell some ranks something, and pass over those that are gone."""
        for rank in ranks:
            with contextlib.suppress(Lost, KeyError):
                self._member.links[rank].send({"value": value}, Deadline(self._settings.timeout))

    def _admit_trainers(self) -> None:
        """Wait until every other trainer rank has a link to this one."""
        member, listener = self._member, self._engine.listener
        assert listener is not None
        labels = {f"trainer {rank}": rank for rank in self._trainers[1:]}
        deadline = member.deadline()
        while absent := [rank for rank in labels.values() if rank not in member.links]:
            label, link = listener.accept(deadline, f"{member.name(absent[0])} to call the sync")
            # A rank says nothing until it is asked, so one that is readable has given up waiting.
            if label not in labels or readable([link]):
                link.close()
                continue
            if (earlier := member.links.get(labels[label])) is not None:
                earlier.close()
            link.peer, member.links[labels[label]] = member.name(labels[label]), link

    def _invite_workers(self, count: int) -> list[dict[str, Any]]:
        """Admit the workers, and number them. Return what each says first."""
        member, engine, settings = self._member, self._engine, self._settings
        assert engine.listener is not None
        self._workers = workers = range(settings.trainers, settings.trainers + count)
        table: dict[str, Any] = {"address": engine.address, "update": self._id}
        table |= {"version": __version__, "call": settings.call_id}
        table |= {"trainers": settings.trainers, "timeout": settings.timeout}
        text = encoded(table).decode()
        signed = {"invitation": text, "proof": proof(engine.secret, "invitation", text).hex()}
        self._ask(engine.drivers, "invite", signed)
        deadline = member.data_deadline()
        for rank in workers:
            awaited = f"{workers.stop - rank} of {count} workers to reach {engine.address[0]}"
            label, link = engine.listener.accept(deadline, awaited)
            while label != f"worker {self._id}":
                link.close()  # it is late for an earlier update
                label, link = engine.listener.accept(deadline, awaited)
            member.links[rank], link.peer = link, "a worker"
        greetings = member.gather(workers)
        # They came in any order, and are numbered by their places in the engine.
        in_order = sorted(workers, key=lambda rank: greetings[rank]["place"])
        member.links |= {rank: member.links[first] for rank, first in zip(workers, in_order)}
        for rank in workers:
            member.links[rank].peer = member.name(rank)
        return [greetings[rank] for rank in in_order]

    def _plan(self, plan_ids: Sequence[str], has_adapters: bool) -> bool:
        """Plan if need be, link the peers, and stage the weights. Return whether they fitted."""
        member, engine, settings = self._member, self._engine, self._settings
        workers = self._workers
        all_have_plan = bool(engine.plan_id) and set(plan_ids) == {engine.plan_id}
        must_ask = not all_have_plan or list(engine.needs) != list(workers)
        member.tell_each({rank: (rank, must_ask) for rank in workers})
        if must_ask:
            self._ask_needs()
        sizes = [
            (host, free, size_of(engine.needs[rank].arrays))
            for rank, (host, free) in member.gather(workers).items()
        ]
        is_staged = settings.staging.claim(sizes)
        # A merged piece is worked out beside the round's buffer, and both count as scratch.
        scratch = settings.max_scratch // 4 if has_adapters else settings.max_scratch
        plans = [None] * workers.stop
        if engine.planned_for != (is_staged, scratch):
            plans = self._new_plans(is_staged, scratch)
        member.tell_each({rank: ("plan", plans[rank]) for rank in self._trainers[1:]})
        member.tell_each({rank: plans[rank] for rank in workers})
        own = self._steps.plan(plans[LEADER])
        addresses, digests = zip(own, *member.gather(range(1, workers.stop)).values())
        if len(set(map(tuple, digests))) > 1:
            raise PlanError("the ranks made different plans; give all the same reshard-planner")
        engine.planned_for = is_staged, scratch
        member.tell(workers, (addresses, is_staged))
        self._ask(self._trainers, "connect", addresses, is_staged)
        member.gather(workers)
        return is_staged

    def _ask_needs(self) -> None:
        """Compare the engine's config with the trainer's, and learn what each worker needs."""
        engine, trainer = self._engine, self._settings.trainer
        engine.needs, engine.planned_for = {}, None
        self._tell_any(self._trainers[1:], None)
        text, overridden = self._member.gather(self._workers)[self._workers[0]]
        config = read_config(json.loads(text))
        check_same_model(trainer.config, config, overridden)
        self._member.tell(self._workers, (trainer.specs, trainer.ties))
        needs = {rank: Needs(*own) for rank, own in self._member.gather(self._workers).items()}
        check_needs(trainer, needs, config)
        engine.needs = needs

    def _new_plans(self, is_staged: bool, scratch: int) -> list[Any]:
        """Return what each member needs to make its own part of a new plan."""
        engine, settings, size = self._engine, self._settings, self._workers.stop
        engine.planned_for = None
        if is_staged:
            batch_bytes = None
        elif settings.staging.max_staging is None:
            batch_bytes = settings.max_scratch
        else:
            batch_bytes = settings.staging.max_staging
        batches = shares_of(settings.trainer, engine.needs, batch_bytes)
        limit = round_bytes(engine.needs, settings.trainers, scratch)
        # A rank that has no part in a batch still makes that batch's plan, to compare digests.
        idle = [next(iter(it.values()))._replace(sources=(), targets=()) for it in batches]
        common = {"id": self._id, "size": size, "max_scratch": limit}
        return [
            common | {"shares": [batch.get(rank, empty) for batch, empty in zip(batches, idle)]}
            for rank in range(size)
        ]
