"""EngineSync: give running vLLM engines a trainer's weights, after every step."""

from __future__ import annotations

import functools
import ipaddress
import math
import secrets
import socket
import time
import weakref
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NamedTuple, Self

from placements.errors import brief, is_number
from planner.errors import PlanError
from planner.interop.torch.weights.together import on_every_rank, wire_or_alone
from planner.interop.torch.weights.trainer import TrainerWeights
from planner.interop.vllm.control import Background, Control, InProcess, Server, checked_url
from planner.interop.vllm.links import TOKEN_VARIABLE, Listener, proof, token
from planner.interop.vllm.meeting import LEADER
from planner.interop.vllm.updating import Engine, Settings, StagingRoom, update
from planner.model.plans.plan import scratch_limit
from planner.units import byte_count

_LOOPBACK = "127.0.0.1"
_IN_FLIGHT = ("wait", "abort", "keep")


class Update(NamedTuple):
    """What one call of an `EngineSync` did.

    `engines` now serve the weights numbered `version`. The bytes are added up over those: all that
    moved, what went through the busiest rank, and the least that any plan could make that.
    """

    version: int
    engines: list[Any]
    seconds: float
    total_bytes: int
    busiest_bytes: int
    floor_bytes: int

    def __repr__(self) -> str:
        """An LLM's own `repr` calls its workers, and lists every layer of the model."""
        fields = self._asdict() | {"engines": [_name(engine) for engine in self.engines]}
        return f"Update({', '.join(f'{key}={value!r}' for key, value in fields.items())})"


class SyncError(PlanError):
    """Some engines did not get the weights. `failed` has the cause for each, `update` the rest."""

    def __init__(self, failed: dict[Any, str], update: Update | None = None) -> None:
        super().__init__("; ".join(f"{_name(engine)}: {why}" for engine, why in failed.items()))
        self.failed, self.update = failed, update

    def __reduce__(self) -> tuple[Any, ...]:
        """Ray and others pass errors between processes, where an LLM cannot follow."""
        return SyncError, ({_name(engine): why for engine, why in self.failed.items()},)


class EngineSync:
    """Gives running vLLM engines the present weights of `model`, each time that it is called.

    `model` is this rank's module or {name: tensor}. An engine is a server's URL or a `vllm.LLM`.
    Every call but `close` is collective over `group`, which has the trainer's ranks.

    timeout       the seconds that each step of an update may take
    max_scratch   the most extra memory that a trainer rank takes
    max_staging   the most host memory in which a worker holds an update; by default half of what
                  is free. If it needs more, its engine is paused while the weights move
    in_flight     "wait" for running requests to finish, "abort" them, or "keep" them across it
    src_rules     how plain tensors are stored, as for WeightSync, with their `config`
    address       where rank 0 listens; by default the address from which it reaches the engine
    """

    def __init__(
        self,
        model: Any,
        engines: Any = (),
        *,
        timeout: float = 300,
        max_scratch: int | str = "1GiB",
        max_staging: int | str | None = None,
        in_flight: str = "wait",
        src_rules: Any = None,
        config: Any = None,
        group: Any = None,
        address: str | None = None,
    ) -> None:
        if not (is_number(timeout) and 0 < timeout < math.inf):
            raise PlanError(f"timeout must be a positive number of seconds, not {brief(timeout)}")
        self._wire, self._timeout = wire_or_alone(group), float(timeout)
        self._in_flight, self._address = in_flight, address
        self._max_staging: int | None = None
        self._engines: list[Engine] = []
        self._added = 0  # with those that were removed, so that no name is given twice
        self._version, self._is_closed = 0, False
        self._close = weakref.finalize(self, _stop_listening, self._engines)

        def introduce() -> Any:
            if in_flight not in _IN_FLIGHT:
                raise PlanError(f"in_flight is 'wait', 'abort' or 'keep', not {brief(in_flight)}")
            self._max_scratch = scratch_limit(None, max_scratch)
            if max_staging is not None:
                self._max_staging = byte_count(max_staging, "max_staging")
            return socket.gethostname(), secrets.token_bytes(32)

        # Rank 0's random bytes go into the secret of each LLM, for which no token need be set.
        hosts, salts = zip(*self._on_every_rank(introduce))
        self._is_on_one_host, self._salt = len(set(hosts)) == 1, salts[0]
        self._trainer = TrainerWeights(self._wire, model, src_rules, config, self._timeout)
        is_several = isinstance(engines, Iterable) and not isinstance(engines, str | bytes)
        self._add(list(engines) if is_several else [engines])

    @property
    def engines(self) -> list[Any]:
        """The engines that a call updates."""
        return [engine.key for engine in self._engines]

    def __call__(self) -> Update:
        """Update all the engines at once. If some fail, raise SyncError when the rest are done."""
        self._check_open()
        started = time.monotonic()
        self._version += 1
        try:
            tensors: Any = self._trainer.read()
        except Exception as error:  # the other ranks hear of it when they meet this one
            tensors = error
        settings = Settings(
            self._trainer,
            self._wire.rank,
            self._wire.size,
            self._timeout,
            self._max_scratch // max(1, len(self._engines)),
            self._in_flight,
            self._version,
            secrets.token_hex(16),
            tensors,
            StagingRoom(self._max_staging),
        )
        calls = [Background(functools.partial(update, it, settings)) for it in self._engines]
        causes = [call.result() for call in calls]
        updated = [engine for engine, cause in zip(self._engines, causes) if cause is None]
        plans = [transfer.plan for engine in updated for transfer in engine.transfers]
        result = Update(
            self._version,
            [engine.key for engine in updated],
            time.monotonic() - started,
            sum(plan.total_bytes for plan in plans),
            sum(plan.busiest_bytes for plan in plans),
            sum(plan.floor_bytes for plan in plans),
        )
        if failed := {it.key: why for it, why in zip(self._engines, causes) if why is not None}:
            raise SyncError(failed, result)
        return result

    def add(self, engine: Any) -> None:
        """Include an engine from the next call on. A rank that lacks an LLM passes None for it."""
        self._check_open()
        self._add([engine])

    def remove(self, engine: Any) -> None:
        """Leave an engine out from now on. It keeps the weights that it has."""
        self._check_open()

        def find() -> int | None:
            if engine is not None and engine not in self.engines:
                raise PlanError(f"{_name(engine)} is not one of the engines of {self!r}")
            return None if engine is None else self.engines.index(engine)

        for number in sorted(set(self._on_every_rank(find)) - {None}, reverse=True):
            _stop_listening([self._engines.pop(number)])

    def close(self) -> None:
        """Stop listening. The engines keep their weights, and go on."""
        self._is_closed = True
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<EngineSync to {', '.join(map(_name, self.engines)) or 'no engine'}>"

    def _check_open(self) -> None:
        if self._is_closed:
            raise PlanError("this EngineSync is closed")

    def _on_every_rank(self, work: Any) -> list[Any]:
        return on_every_rank(self._wire, work, self._timeout)

    def _add(self, given: list[Any]) -> None:
        """Agree on the engines that any rank names, and have rank 0 listen for each."""
        own: dict[str, tuple[Any, Control]] = {}

        def describe() -> Any:
            for at, engine in enumerate(given):
                if engine is not None and engine not in [*self.engines, *given[:at]]:
                    control, name = self._control(engine, len(own))
                    own[name] = engine, control
            return list(own), proof(token(), "same token", self._salt)

        names, proofs = zip(*self._on_every_rank(describe))
        if len(set(proofs)) > 1:
            raise PlanError(f"the trainer's ranks must all have the same {TOKEN_VARIABLE}")
        new = []
        for name in dict.fromkeys(name for some in names for name in some):
            key, control = own.get(name, (name, None))
            if "://" not in name:
                drivers = tuple([rank for rank, some in enumerate(names) if name in some])
                new.append(Engine(key, proof(token(), "LLM", self._salt), drivers, control))
            elif not token():
                raise SyncError({name: f"set {TOKEN_VARIABLE} to the secret that the server has"})
            else:
                server = Server(name, self._timeout) if self._wire.rank == LEADER else None
                new.append(Engine(name, token(), (LEADER,), server))
        try:
            addresses = self._on_every_rank(lambda: [self._listen(it) for it in new])[LEADER]
        except BaseException:
            _stop_listening(new)
            raise
        for engine, address in zip(new, addresses):
            engine.address = address
        self._engines += new
        self._added += len(new)

    def _control(self, engine: Any, number: int) -> tuple[Control, str]:
        """Return an engine's calls, and a name for it that is equal on the ranks that share it."""
        if isinstance(engine, str):
            return Server(engine, self._timeout), engine
        if not hasattr(engine, "llm_engine"):
            raise PlanError(f"an engine is a URL or a vllm.LLM, not {brief(engine)}")
        control = InProcess(engine)
        ranks = "the trainer's ranks" if control.is_on_each_rank else f"rank {self._wire.rank}"
        return control, f"LLM {self._added + number} of {ranks}"

    def _listen(self, engine: Engine) -> Any:
        if self._wire.rank != LEADER:
            return None
        host = self._address or _own_address(engine.key, self._is_on_one_host)
        try:
            engine.listener = Listener(host, engine.secret, self._timeout)
        except (OSError, TypeError) as error:
            raise PlanError(f"cannot listen on address {brief(host)}: {error}") from None
        if ipaddress.ip_address(engine.listener.address[0]).is_unspecified:
            raise PlanError(f"address must be one of this host's own, and not {brief(host)}")
        return engine.listener.address


def _own_address(engine: Any, is_on_one_host: bool) -> str:
    """Return the address of this host that both an engine and the trainer's ranks can reach."""
    address = _LOOPBACK
    if isinstance(engine, str) and "://" in engine:
        host = checked_url(engine).hostname
        try:
            found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
            family, kind, _, _, where = min(found, key=lambda it: it[0] != socket.AF_INET)
            with socket.socket(family, kind) as probe:
                probe.connect(where)  # which only looks the route up, and sends nothing
                address = probe.getsockname()[0]
        except socket.gaierror as error:
            raise PlanError(f"cannot look up the host of {engine}: {error}") from None
        except OSError as error:
            raise PlanError(f"there is no route to {engine}: {error}; pass address=") from None
    if ipaddress.ip_address(address).is_loopback and not is_on_one_host:
        address = socket.gethostbyname(socket.gethostname())
        if ipaddress.ip_address(address).is_loopback:
            raise PlanError("pass address=, one of rank 0's that the trainer's other hosts reach")
    return address


def _stop_listening(engines: list[Engine]) -> None:
    for engine in engines:
        if engine.listener is not None:
            engine.listener.close()


def _name(engine: Any) -> str:
    return engine if isinstance(engine, str) else f"the {type(engine).__name__}"
