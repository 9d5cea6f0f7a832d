"""The weight-transfer backend in each of vLLM's workers. Only vLLM imports this file.

vLLM passes four calls on from the trainer, and anyone who reaches the server can make them:

    init_weight_transfer_engine   with a signed invitation: join the trainer, and stage the weights
    start_weight_update           does nothing here
    update_weights                with that update's proof: put the weights into the model
    finish_weight_update          lets the model run again, if that went well

Errors go to the trainer over the link, and are not raised. vLLM's executor stops reading its
workers' answers at the first error, and would take the others for the answers to its next call.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import logging
import re
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from placements import __version__
from planner.backends.torch.arrays import Tensor, torch_dtype
from planner.errors import PlanError
from planner.extras import load
from planner.interop.vllm.configs import overridden_keys
from planner.interop.vllm.links import TOKEN_VARIABLE, Lost, proof, readable, token
from planner.interop.vllm.meeting import LEADER, Failed, Follower, cause_of
from planner.interop.vllm.needs import Needs, needs_of
from planner.interop.vllm.reloading import check_awake, check_reloadable, reloading
from planner.interop.vllm.routing import size_of
from planner.interop.vllm.transfer import Transfer, peers_of, transfers_of
from planner.model.live.messages import decoded, document_text
from planner.model.pieces import StoredArray

_log = logging.getLogger("vllm.reshard")
_ALIGNMENT = 64  # as torch aligns its own memory
_STEPS_TO_COMMIT = 4  # for so many timeouts, a worker keeps what it has staged
_CONTAINER_FILES = (
    ("/sys/fs/cgroup", "memory.max", "memory.current"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


@dataclasses.dataclass
class _Update:
    """An update that a worker has joined, and that is not yet in its model."""

    member: Follower
    commit_proof: bytes
    staged: dict[str, Tensor] | None = None  # None if the weights move during the pause


class ReshardBackend(load("vllm.distributed.weight_transfer.base").WeightTransferEngine):  # type: ignore[misc]
    """Takes weights from an `EngineSync`."""

    init_info_cls = update_info_cls = dict
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._plan_id, self._needs = "", Needs()
        self._last_call = ""
        self._transfers: list[Transfer] = []
        self._update: _Update | None = None
        self._lock = threading.Lock()  # for `_update`, which a thread drops if the trainer leaves
        self._is_started = False  # whether vLLM is between its start and its finish
        self._is_mixed = False  # whether the model is part old and part new
        self._guard = contextlib.ExitStack()

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        member = None
        try:
            secret, invitation = _checked_invitation(init_info)
            trainers = invitation["trainers"]
            member = Follower(trainers, trainers, secret, invitation["timeout"])
            member.join(invitation["address"], f"worker {invitation['update']}")
            if invitation["call"] == self._last_call:  # the two updates would undo each other
                raise PlanError("this sync has the same engine under another URL; remove one")
            self._last_call = invitation["call"]
            self._prepare(_Update(member, proof(secret, "commit", invitation["update"])))
        except Exception as error:
            self._give_up(member, error)

    def _prepare(self, update: _Update) -> None:
        """Go through an update as far as the staging. `Leading._plan` is the other end of this."""
        member, parallel = update.member, self.parallel_config
        place = [parallel.data_parallel_index, parallel.rank]
        member.report({"place": place, "plan": self._plan_id, "is_started": self._is_started})
        member.rank, is_asked_for_needs = member.hear()
        self.shutdown()
        check_awake()
        if is_asked_for_needs:
            self._report_needs(member)
        member.report((socket.gethostname(), _free_memory()))
        plan = member.hear()
        if plan is not None:
            self._transfers = transfers_of(plan, member.rank)
            self._plan_id = plan["id"]
        peers = peers_of(self._transfers)
        member.report((member.listen(peers), [it.plan.digest for it in self._transfers]))
        addresses, is_staged = member.hear()
        member.connect(peers, addresses)
        if is_staged:
            update.staged = {}
            for transfer in self._transfers:
                update.staged |= _received(transfer, member)
            member.close_data_links()
        member.report()
        self._update = update
        threading.Thread(target=self._watch, args=(update,), daemon=True).start()

    def _report_needs(self, member: Follower) -> None:
        """Tell the trainer what this worker needs of its tensors."""
        self._plan_id = ""
        config = document_text(self.model_config.hf_config.to_dict())
        member.report((config, overridden_keys(self.model_config.hf_overrides)))
        specs, ties = member.hear()
        check_reloadable(self.model, self.vllm_config)
        with load("vllm.config").set_current_vllm_config(self.vllm_config):
            self._needs = needs_of(self.model, specs, ties)
        member.report(self._needs)

    def _watch(self, update: _Update) -> None:
        """Free what was staged, if the trainer goes away or says no more before the commit."""
        with contextlib.suppress(Lost, KeyError, ValueError):  # the last two if it is closed
            deadline = update.member.deadline(_STEPS_TO_COMMIT)
            while self._update is update:
                if readable([update.member.links[LEADER]], deadline.next_wait("the commit")):
                    break
        if self._take(update):
            update.member.close()

    def _take(self, update: _Update) -> bool:
        """Take an update for the caller alone. Return False if another thread has taken it."""
        with self._lock:
            is_waiting = self._update is update
            if is_waiting:
                self._update = None
        return is_waiting

    def start_weight_update(self) -> None:
        self._is_started = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        update, shown = self._update, str(update_info.get("proof")).encode(errors="replace")
        is_proved = update and hmac.compare_digest(shown, update.commit_proof.hex().encode())
        if not (update and is_proved and self._take(update)):
            _log.warning("Ignored update_weights, which is not that of a waiting EngineSync")
            return
        try:
            self._commit(update)
            update.member.report()
        except Exception as error:
            update.member.fail(error)
            _log_failure(error)
        finally:
            update.member.close()
            update.staged = None

    receive_weights = update_weights

    def _commit(self, update: _Update) -> None:
        self._is_mixed = True
        self._forbid_running()
        torch, is_on_cpu = load("torch"), self.device.type == "cpu"
        if not is_on_cpu:  # an LLM in the trainer's process is called from a new thread
            torch.accelerator.set_device_index(self.device)
        with reloading(self.model, self.vllm_config, self.device, self._needs) as reload:
            # No bytes travel for an array that only the loader fills.
            reload.take(_zeros_for([it for it in self._needs.arrays if not it.pieces]))
            if update.staged is not None:
                reload.take(update.staged)
            else:
                for transfer in self._transfers:
                    reload.take(_received(transfer, update.member))
        if not is_on_cpu:
            torch.accelerator.synchronize()
        self._is_mixed = False

    def _forbid_running(self) -> None:
        """Make the model raise until the update has ended well, in case someone resumes vLLM."""

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise RuntimeError("a weight sync failed half way; only a new sync mends this engine")

        self._guard.close()
        self._guard.callback(self.model.register_forward_pre_hook(refuse).remove)
        if hasattr(self.model, "compute_logits"):  # a CUDA graph would pass the hook by
            self.model.compute_logits = refuse
            self._guard.callback(delattr, self.model, "compute_logits")

    def finish_weight_update(self) -> None:
        self._is_started = False
        if not self._is_mixed:
            self._guard.close()

    def shutdown(self) -> None:
        """Drop an update that is waiting."""
        update = self._update
        if update is not None and self._take(update):
            update.member.close()

    def _give_up(self, member: Follower | None, error: Exception) -> None:
        _log_failure(error)
        if member is not None and LEADER in member.links:
            member.fail(error)
            member.close()
        elif _may_raise(self.parallel_config):  # there is no other way to tell the trainer
            raise PlanError(cause_of(error)) from None


def _may_raise(parallel: Any) -> bool:
    """Tell whether this worker's answer is the last that its executor reads."""
    is_alone = parallel.distributed_executor_backend in ("uni", "external_launcher")
    return bool(is_alone or parallel.rank == parallel.world_size - 1)


def _log_failure(error: Exception) -> None:
    is_unforeseen = not isinstance(error, Failed | Lost | PlanError)
    _log.error("The weight sync failed: %s", cause_of(error), exc_info=is_unforeseen)


def _checked_invitation(init_info: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """Return the secret and the invitation, if that was signed with it."""
    # Only the program that owns an LLM can pass bytes. A server's requests are JSON.
    secret = init_info["secret"] if isinstance(init_info.get("secret"), bytes) else token()
    if not secret:
        raise PlanError(f"this server takes no weights, as it was started without {TOKEN_VARIABLE}")
    text, shown = (str(init_info.get(key)) for key in ("invitation", "proof"))
    right = proof(secret, "invitation", text).hex()
    if not hmac.compare_digest(shown.encode(errors="replace"), right.encode()):
        raise PlanError(f"the trainer does not have this server's {TOKEN_VARIABLE}")
    invitation: dict[str, Any] = decoded(text.encode())
    if invitation["version"] != __version__:
        raise PlanError(
            f"the trainer has reshard-planner {invitation['version']} and the engine has "
            f"{__version__}; install the same on both"
        )
    return secret, invitation


def _received(transfer: Transfer, member: Follower) -> dict[str, Tensor]:
    arrays = _zeros_for(transfer.targets)
    transfer.run(member, arrays)
    return arrays


def _zeros_for(arrays: Sequence[StoredArray]) -> dict[str, Tensor]:
    """Return host memory for some arrays, all zero.

    It is one block of numpy's, which asks for huge pages. Small ones cost more than the transfer.
    """
    torch, sizes = load("torch"), [size_of([it]) for it in arrays]
    block = np.zeros(sum(sizes) + _ALIGNMENT * len(arrays), np.uint8)
    found, start = {}, 0
    for array, size in zip(arrays, sizes):
        start += -(block.ctypes.data + start) % _ALIGNMENT
        data = torch.from_numpy(block[start : start + size]) if size else torch.empty(0)
        found[array.name] = data.view(torch_dtype(array.dtype)).view(array.shape)
        start += size
    return found


def _free_memory() -> int:
    """Return the bytes that this host has free, or that its container may still take."""
    free = int(load("psutil").virtual_memory().available)
    for folder, limit, used in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError):  # there is no such limit
            most, now, more = (Path(folder, it).read_text() for it in (limit, used, "memory.stat"))
            # What is in use includes cached files, such as the checkpoint, which would give way.
            cached = sum(map(int, re.findall(r"^(?:in)?active_file (\d+)", more, re.MULTILINE)))
            free = min(free, int(most) - int(now) + cached)
    return max(0, free)
