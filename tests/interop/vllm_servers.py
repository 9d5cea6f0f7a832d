"""`vllm serve` at tp=2 on a port of loopback, for the tests of EngineSync.

Each of a server's four processes takes long to import vLLM, so by default they are all forked from
this one. Import this file only in the environment that .ci/checks/vllm makes.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil

from tests.interop.vllm_ranks import PROMPTS, SMALL, SYNCED, import_model, use_gloo

# isort: split
import vllm.entrypoints.cli.main
from vllm.distributed.device_communicators import shm_broadcast

os.environ.update(RESHARD_SYNC_TOKEN="a secret of these tests", VLLM_SERVER_DEV_MODE="1")
API_KEY = "the-clients-have-this"
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """A server that is starting. `with` waits for it, and in the end kills all its processes.

    `prepare` is called in the new process. With `is_forked` false, that runs the `vllm` command.
    """

    def __init__(self, folder, *more, prepare=lambda: None, is_forked=True):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [str(Path(sys.executable).with_name("vllm")), "serve", str(folder), "-tp", "2"]
        command += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
        command += ["--weight-transfer-config", json.dumps(SYNCED["weight_transfer_config"])]
        for key, value in SMALL.items():
            command.append(f"--{key}" if value is True else f"--{key}={value}")
        command += [f"--api-key={API_KEY}", "--disable-uvicorn-access-log", *more]
        import_model(folder)
        _register_kernels()
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
                os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
                prepare()
                _serve(command) if is_forked else os.execv(command[0], command)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        self.process = psutil.Process(pid)

    def __enter__(self):
        deadline = time.monotonic() + 600
        while self.process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.ask("/health")
                return self
            time.sleep(0.3)
        self.__exit__()
        raise AssertionError("the server did not start")

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
        request = urllib.request.Request(self.url + route, data, headers)
        with _HTTP.open(request, timeout=300) as answer:
            return json.loads(answer.read() or "null")

    def is_paused(self):
        return self.ask("/is_paused")["is_paused"]

    def generate(self, prompt, tokens=4):
        greedy = {"max_tokens": tokens, "temperature": 0, "logprobs": 5, "ignore_eos": True}
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = self.ask("/v1/completions", {"prompt": prompt} | greedy | as_ids)["choices"]
        steps = zip(choice["token_ids"], choice["logprobs"]["top_logprobs"])
        return [[token, sorted(best.values())] for token, best in steps]

    def answers(self):
        """Return what `vllm_ranks.answers` does of an LLM."""
        return [step for prompt in PROMPTS for step in self.generate(prompt)]


@functools.cache
def _register_kernels():
    """Do this once, and not in each worker. It takes seconds, as it looks through every module."""
    platform = type(vllm.platforms.current_platform)
    platform.register_triton_kernel_overrides()
    platform.register_triton_kernel_overrides = staticmethod(lambda: None)


def _end_with(parent):
    """Leave no server behind if the test is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _serve(command):
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"  # on a CPU, vLLM would set its variable
    use_gloo()
    # An idle process of vLLM spins for a second after each message. Without that it may miss the
    # call to wake up, so it must look again sooner.
    shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 50
    spinning = shm_broadcast.SpinCondition.__init__
    spinning.__defaults__ = (*spinning.__defaults__[:-1], 0)
    sys.argv = command
    vllm.entrypoints.cli.main.main()
