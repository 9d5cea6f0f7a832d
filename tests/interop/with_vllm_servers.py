"""EngineSync into `vllm serve`: whole or not at all, whatever dies and whenever it does.

.ci/checks/vllm runs this file. The trainer is two ranks under FSDP2, in a world of their own.
"""

import functools
import itertools
import os
import signal
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh

from planner.interop.vllm import EngineSync, SyncError, reloading, transfer, updating
from tests.interop.forking import forked
from tests.interop.together import refused
from tests.interop.torchrun import torchrun
from tests.interop.vllm_models import saved, tiny, under_fsdp2
from tests.interop.vllm_ranks import PROMPTS, cold_start, on_two_ranks
from tests.interop.vllm_servers import Server
from tests.project.test_docs import blocks
from tests.support.data import ROOT

# isort: split
from vllm.v1.worker.cpu_worker import CPUWorker

FAMILY = "qwen3_moe"
# These make many rounds and batches of a tiny model, so that a rank can die between two.
STAGED, UNSTAGED = {"max_scratch": "40kB"}, {"max_staging": "100kB"}


def trainer(seed):
    return under_fsdp2(tiny(FAMILY, seed, torch.float32))


def synced(seed, *engines, **options):
    on_two_ranks(lambda rank: EngineSync(trainer(seed), [it.url for it in engines], **options)())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [saved(tmp_path_factory.mktemp("model"), tiny(FAMILY, seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def right(folders):
    """What a cold start answers, on the weights of each seed."""
    found = [cold_start(folder)[0] for folder in folders]
    assert found[0] != found[1]
    return found


@pytest.fixture(scope="module")
def lasting(folders):
    with Server(folders[0]) as server:
        yield server


@pytest.fixture
def server(lasting, right):
    """A server on the weights of seed 0, with a prompt in its prefix cache."""
    if lasting.is_paused() or lasting.answers() != right[0]:
        synced(0, lasting)
    assert lasting.answers() == right[0]
    return lasting


def trap(owner, name, call, rank, action):
    """Have one rank do something just before its function's call with this number."""
    function, calls = getattr(owner, name), itertools.count(1)

    @functools.wraps(function)
    def trapped(*arguments, **options):
        if next(calls) == call and dist.get_rank() == rank:
            action()
        return function(*arguments, **options)

    setattr(owner, name, trapped)


def test_the_readme_with_the_vllm_command_and_a_torchrun_of_its_own(folders, right, tmp_path):
    (code,) = [it.code for it in blocks(ROOT / "README.md") if it.marks.get("needs") == "vllm"]
    (tmp_path / "my-model").symlink_to(folders[1])
    with Server(folders[0], is_forked=False) as server:
        (tmp_path / "example.py").write_text(code.replace("http://127.0.0.1:8000", server.url))
        assert server.answers() == right[0]
        torchrun(2, "example", timeout=900, folder=tmp_path)
        assert server.answers() == right[1]
        assert server.ask("/weight_info") == {"weight_version": "1"}


def test_more_trainer_ranks_than_workers(server, right):
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        model = under_fsdp2(tiny(FAMILY, 1, torch.float32), mesh)
        update = EngineSync(model, f"{server.url}/v1")()
        assert update.busiest_bytes <= 1.05 * update.floor_bytes

    assert forked(4, work, library="gloo")
    assert server.answers() == right[1]


@pytest.mark.parametrize("how", ["--pipeline-parallel-size=2", "--data-parallel-size=2"])
def test_workers_that_are_stages_or_replicas(tmp_path, how):
    folder = saved(tmp_path, tiny("qwen3", seed=0))

    def work(rank, seed):
        EngineSync(under_fsdp2(tiny("qwen3", seed)), server.url)()

    def warm_up():
        """vLLM would skip this on a CPU, and its later stages cannot run without."""
        load_model = CPUWorker.load_model

        def load_and_run(worker, *arguments, **options):
            load_model(worker, *arguments, **options)
            worker.model_runner.profile_run()

        CPUWorker.load_model = load_and_run

    with Server(folder, "-tp=1", "--api-server-count=1", how, prepare=warm_up) as server:
        cold = server.answers()
        on_two_ranks(work, 1)
        assert server.answers() != cold
        on_two_ranks(work, 0)
        assert server.answers() == cold


DEATHS_OF_A_TRAINER = {
    "before it calls": (updating.Steps, "check", 1),
    "while weights move": (transfer._LinkChannel, "move", 3),
    "before the pause": (updating.Steps, "pause", 1),
    "before the commit": (updating.Steps, "commit", 1),
    "before the resume": (updating.Steps, "finish", 1),
}


@pytest.mark.parametrize(
    ("rank", "moment", "options", "is_left_paused"),
    [
        (1, "before it calls", STAGED, False),
        (1, "while weights move", STAGED, False),
        (1, "while weights move", UNSTAGED, True),
        (0, "while weights move", STAGED, False),
        (0, "while weights move", UNSTAGED, True),
        (0, "before the pause", STAGED, False),
        (0, "before the commit", STAGED, True),
        (0, "before the resume", STAGED, True),
    ],
)
def test_a_trainer_rank_dies(server, right, rank, moment, options, is_left_paused):
    def work(_):
        sync = EngineSync(trainer(1), server.url, **options)
        trap(*DEATHS_OF_A_TRAINER[moment], rank, lambda: os._exit(0))
        with pytest.raises(SyncError) as raised:
            sync()
        assert f"trainer rank {rank}" in raised.value.failed[server.url]
        os._exit(0)  # there is no peer to take leave of

    on_two_ranks(work)
    assert server.is_paused() == is_left_paused
    assert is_left_paused or server.answers() == right[0]
    synced(1, server, **options)
    assert server.answers() == right[1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_with_the_engine():
    os.killpg(0, signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


STAGING, WRITING = (transfer._LinkChannel, "move", 2), (reloading._LayerByLayer, "_prepare", 4)


@pytest.mark.parametrize(
    ("moment", "action", "options"),
    [
        pytest.param(STAGING, die, STAGED, id="a worker, staging"),
        pytest.param(WRITING, die, UNSTAGED, id="a worker, writing"),
        pytest.param(STAGING, die_with_the_engine, STAGED, id="all, staging"),
        pytest.param(WRITING, die_with_the_engine, STAGED, id="all, writing"),
        pytest.param(WRITING, freeze, STAGED | {"timeout": 20}, id="a worker hangs"),
    ],
)
def test_an_engine_dies_and_the_other_is_updated(server, folders, right, moment, action, options):
    def work(rank):
        sync = EngineSync(trainer(1), [doomed.url, server.url], **options)
        started = time.monotonic()
        with pytest.raises(SyncError) as raised:
            sync()
        assert time.monotonic() - started < 100  # far less than the default timeout
        assert list(raised.value.failed) == [doomed.url]
        assert raised.value.update.engines == [server.url]
        assert rank or server.answers() == right[1]
        sync.remove(doomed.url)
        assert sync()[:2] == (2, [server.url])

    with Server(folders[0], prepare=lambda: trap(*moment, 1, action)) as doomed:
        on_two_ranks(work)
    assert server.answers() == right[1]


def test_a_worker_fails_half_way_and_a_late_engine_is_mended(server, folders, right):
    def run_out_of_memory():
        raise MemoryError("no room")

    def work(rank):
        sync = EngineSync(trainer(1), [server.url])
        sync()
        sync.add(late.url)
        refused(sync, late.url, "worker 1: MemoryError: no room", "stays paused")
        assert late.is_paused()
        dist.barrier()
        assert sync()[:2] == (3, [server.url, late.url])

    with Server(folders[0], prepare=lambda: trap(*WRITING, 1, run_out_of_memory)) as late:
        on_two_ranks(work)
        assert late.answers() == server.answers() == right[1]


def test_every_request_is_answered_by_one_version(server, right):
    def keep_asking(is_done):
        found = set()
        while not is_done.is_set():
            found.add(str(server.generate(PROMPTS[0])))
        return found

    def work(rank):
        syncs = [EngineSync(trainer(seed), server.url) for seed in (1, 0)]
        with ThreadPoolExecutor() as threads:
            is_done = threading.Event()
            asking = None if rank else threads.submit(keep_asking, is_done)
            try:
                for sync in syncs * 3:
                    sync()
            finally:
                is_done.set()
        assert rank or set() < asking.result() <= {str(it[:4]) for it in right}

    on_two_ranks(work)


def test_only_a_trainer_with_the_token_changes_a_server(server, right):
    def work(rank):
        model = trainer(1)
        os.environ["RESHARD_SYNC_TOKEN"] = "another"
        refused(EngineSync(model, server.url), "does not have this server's RESHARD_SYNC_TOKEN")
        del os.environ["RESHARD_SYNC_TOKEN"]
        refused(lambda: EngineSync(model, server.url), "set RESHARD_SYNC_TOKEN")

    on_two_ranks(work)
    with pytest.raises(urllib.error.HTTPError):
        server.ask("/init_weight_transfer_engine", {"init_info": {"secret": "", "proof": ""}})
    server.ask("/start_weight_update", {})
    server.ask("/update_weights", {"update_info": {"proof": "00"}})
    assert server.answers() == right[0]
    synced(1, server)
    assert server.answers() == right[1]


def test_a_server_with_no_token_takes_no_weights(folders):
    def work(rank):
        refused(EngineSync(trainer(1), server.url), "started without RESHARD_SYNC_TOKEN")

    with Server(folders[0], prepare=lambda: os.environ.pop("RESHARD_SYNC_TOKEN")) as server:
        on_two_ranks(work)
