"""vLLM's own calls for a weight update, on a server or on a `vllm.LLM`."""

from __future__ import annotations

import http.client
import json
import threading
import urllib.parse
from collections.abc import Callable
from typing import Any, Protocol

from placements.errors import brief
from planner.errors import PlanError
from planner.interop.vllm.links import Deadline
from planner.interop.vllm.plugin import BACKEND
from planner.units import printable

_OPTION = f"""--weight-transfer-config '{{"backend":"{BACKEND}"}}'"""
_LONGEST_ANSWER = 2**16
_STEPS_OF_A_CALL = 8  # an invitation is answered only after all the steps up to the staging


class Control(Protocol):
    """The calls of one engine. Each may block, so `Background` makes them."""

    is_in_process: bool

    def count_workers(self) -> int:
        """Return how many workers these calls reach."""

    def has_replicas(self) -> bool:
        """Tell whether the workers are several copies of the model, which may be at other steps."""

    def invite(self, invitation: dict[str, Any], secret: bytes) -> None:
        """Have the workers join the trainer. This returns when they have staged the weights."""

    def is_paused(self) -> bool:
        """Tell whether the engine takes no requests."""

    def pause(self, in_flight: str) -> None:
        """Stop the engine. `in_flight` is what vLLM is to do with the requests that it has."""

    def commit(self, proof: str, *, is_started: bool) -> None:
        """Have the workers put the weights into the model."""

    def finish(self, version: int) -> None:
        """End the update, and drop all that the engine has worked out from the old weights."""

    def resume(self) -> None:
        """Let the engine run."""


class Background:
    """A call in a thread of its own, so that no wait for it is longer than we like."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._result: Any = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self._result = call()
        except Exception as error:
            self._error = error

    def check(self) -> None:
        """Raise the call's error, if it has failed by now."""
        if self._error is not None:
            raise self._error

    def result(self, deadline: Deadline | None = None, awaited: str = "") -> Any:
        """Wait for the call. Without `deadline`, it must be one that has timeouts of its own."""
        while self._thread.is_alive():
            self._thread.join(deadline.next_wait(awaited) if deadline else None)
        self.check()
        return self._result


def checked_url(url: str) -> urllib.parse.SplitResult:
    """Return the parts of a server's URL."""
    try:
        parts = urllib.parse.urlsplit(url)
        is_right = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_right = False
    if "@" in url:
        raise PlanError("an engine's URL cannot have a user or a password in it")
    if not is_right or parts.query or parts.fragment:
        raise PlanError(f"an engine's URL is like 'http://host:8000', and not {brief(url)}")
    return parts


class Server:
    """`vllm serve`. It is reached directly, and not by way of any proxy in the environment."""

    is_in_process = False

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = checked_url(url), timeout

    def _ask(self, method: str, route: str, body: Any = None, *, key: str = "") -> Any:
        """Make a request. Return what the answer has under `key`, if one is given."""
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = kind(url.netloc, timeout=self._timeout * _STEPS_OF_A_CALL)
        # The URL may be that of the OpenAI routes, which the others stand beside.
        root = url.path.rstrip("/").removesuffix("/v1")
        path, name = root + route, route.partition("?")[0]
        try:
            connection.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
            answer = connection.getresponse()
            text = answer.read(_LONGEST_ANSWER).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise PlanError(f"the server did not answer {name}: {error}") from None
        finally:
            connection.close()
        if answer.status == http.HTTPStatus.NOT_FOUND:
            advice = "start vLLM with VLLM_SERVER_DEV_MODE=1"
            if root:
                advice = f"the URL must end at the server's root, and you must {advice}"
            raise PlanError(f"the server has no {root}{name}; {advice}")
        if answer.status != http.HTTPStatus.OK:
            is_unset = "not configured" in text or "Invalid init_info" in text
            advice = f"; start vLLM with {_OPTION}" if is_unset else ""
            raise PlanError(f"{name} gave {answer.status}: {printable(text[:500])}{advice}")
        try:
            return json.loads(text)[key] if key else None
        except (ValueError, LookupError, TypeError):
            raise PlanError(f"this is not vLLM's answer to {name}: {brief(text)}") from None

    def count_workers(self) -> int:
        return int(self._ask("GET", "/get_world_size", key="world_size"))

    def has_replicas(self) -> bool:
        in_one = self._ask("GET", "/get_world_size?include_dp=false", key="world_size")
        return bool(in_one < self.count_workers())

    def invite(self, invitation: dict[str, Any], secret: bytes) -> None:
        self._ask("POST", "/init_weight_transfer_engine", {"init_info": invitation})

    def is_paused(self) -> bool:
        return bool(self._ask("GET", "/is_paused", key="is_paused"))

    def pause(self, in_flight: str) -> None:
        # This clears the caches of images too, which nothing fills during the pause.
        self._ask("POST", f"/pause?mode={in_flight}&clear_cache=true")

    def commit(self, proof: str, *, is_started: bool) -> None:
        if not is_started:
            self._ask("POST", "/start_weight_update")
        self._ask("POST", "/update_weights", {"update_info": {"proof": proof}})

    def finish(self, version: int) -> None:
        self._ask("POST", "/finish_weight_update", {"weight_version": str(version)})
        route = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        if not self._ask("POST", route, key="success"):
            raise PlanError("vLLM could not reset its prefix cache")

    def resume(self) -> None:
        # Unlike /resume, this leaves an engine paused while its KV cache is asleep.
        self._ask("POST", "/wake_up?tags=scheduling")


class InProcess:
    """A `vllm.LLM`. Its workers may be other processes, or each trainer rank may be one of them."""

    is_in_process = True

    def __init__(self, llm: Any) -> None:
        self._llm, self._engine = llm, llm.llm_engine
        config = self._engine.vllm_config
        if getattr(config.weight_transfer_config, "backend", None) != BACKEND:
            raise PlanError(
                f'make the LLM with weight_transfer_config={{"backend": "{BACKEND}"}}, so that it '
                "takes weights"
            )
        self._parallel = config.parallel_config
        self.is_on_each_rank = self._parallel.distributed_executor_backend == "external_launcher"

    def count_workers(self) -> int:
        return 1 if self.is_on_each_rank else int(self._parallel.world_size)

    def has_replicas(self) -> bool:
        return False  # an LLM takes no step while it waits for us

    def invite(self, invitation: dict[str, Any], secret: bytes) -> None:
        self._llm.init_weight_transfer_engine({"init_info": invitation | {"secret": secret}})

    def is_paused(self) -> bool:
        return bool(self._engine.is_sleeping())

    def pause(self, in_flight: str) -> None:
        # An LLM works only while it is called, so there is nothing that a pause could wait for.
        if in_flight == "wait" and self._engine.has_unfinished_requests():
            raise PlanError(
                "the LLM has unfinished requests; finish them, or pass another in_flight"
            )
        self._engine.sleep(level=0, mode="abort" if in_flight == "abort" else "keep")

    def commit(self, proof: str, *, is_started: bool) -> None:
        if not is_started:
            self._llm.start_weight_update()
        self._llm.update_weights({"update_info": {"proof": proof}})

    def finish(self, version: int) -> None:
        self._llm.finish_weight_update(str(version))
        if not self._engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise PlanError("vLLM could not reset its prefix cache")
        self._engine.reset_mm_cache()
        self._engine.reset_encoder_cache()

    def resume(self) -> None:
        self._engine.wake_up(["scheduling"])
