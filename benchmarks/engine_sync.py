"""EngineSync beside the usual way, from float32 under FSDP2 on 2 ranks into `vllm serve -tp 2`.

    python -m benchmarks.engine_sync           # every model, about two minutes
    python -m benchmarks.engine_sync small

Run it with the Python of the venv that .ci/checks/vllm makes, in a network namespace with loopback
alone. Bytes are all that loopback carries, and their floor is what the workers' parameters hold.

The usual way casts each shard, gathers each tensor, broadcasts it from rank 0 to the workers, and
gives it to vLLM's `reload_weights`. It runs with `full_tensor()`, and with the shards sent straight
into rank 0's buffer, and ratios are to the cheaper. All pause the server and reset its caches.

CPU is that of the trainer's and the server's six processes, as the median of the calls. vLLM's
polling while idle is off for all, since it would count waiting as work. Extra memory is the most
that a trainer rank's resident set grows in a call.
"""

import ctypes
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import transformers

from benchmarks.weight_sync import extra_mebibytes
from planner.interop.vllm import EngineSync
from tests.interop.vllm_models import under_fsdp2
from tests.interop.vllm_ranks import on_two_ranks
from tests.interop.vllm_servers import Server

# isort: split
from vllm.model_executor.layers import utils
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

CALLS, SMALL_SCRATCH = 5, "2MiB"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "num_attention_heads"
MODELS = {"small": (512, 1536, 8, 8192, 8), "large": (1024, 3072, 10, 32000, 16)}


def model_of(name):
    config = transformers.LlamaConfig(**dict(zip(KEYS, MODELS[name])), num_key_value_heads=4)
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def group_in(folder, rank):
    """Return the group of trainer rank 0 and the two workers."""
    return dist.ProcessGroupGloo(
        dist.FileStore(f"{folder}/store", 3), rank, 3, timedelta(minutes=1)
    )


class Receiver:
    """The usual way's part in each of vLLM's workers."""

    def join_trainer(self, folder, name):
        self.with_trainer = group_in(folder, 1 + self.rank)
        self.shapes = {key: it.shape for key, it in model_of(name).state_dict().items()}
        layers = map(get_layerwise_info, self.get_model().modules())
        return sum(it.nbytes for layer in layers for it in layer.restore_metadata[0].values())

    def repacking_seconds(self):
        """Return what it takes vLLM to pack this worker's matrices, as it does for every way."""
        weights = [(key, torch.ones(it, dtype=torch.bfloat16)) for key, it in self.shapes.items()]
        seconds, pack = [], utils.dispatch_cpu_unquantized_gemm

        def timed(*arguments, **options):
            start = time.process_time()
            pack(*arguments, **options)
            seconds.append(time.process_time() - start)

        with mock.patch.object(utils, pack.__name__, timed):
            self.reload_weights(weights_iterator=iter(weights))
        return sum(seconds)

    def receive(self):
        def weights():
            for name, shape in self.shapes.items():
                whole = torch.empty(shape, dtype=torch.bfloat16)
                self.with_trainer.broadcast(whole, 0).wait()
                yield name, whole

        self.reload_weights(weights_iterator=weights())


def full_tensor(weight):
    return weight.bfloat16().full_tensor()


def only_on_rank_0(weight):
    if dist.get_rank():
        return dist.send(weight.to_local().bfloat16(), 0)
    own, other = (whole := torch.empty(weight.shape, dtype=torch.bfloat16)).chunk(2)
    own.copy_(weight.to_local())
    dist.recv(other, 1)
    return whole


def usual_way(trainer, server, group, gather):
    with ThreadPoolExecutor() as threads:
        if group:
            server.ask("/pause?mode=wait&clear_cache=true", {})
            receiving = threads.submit(server.ask, "/collective_rpc", {"method": "receive"})
        for weight in trainer.state_dict().values():
            whole = gather(weight)
            if group:
                group.broadcast(whole, 0).wait()
        if group:
            receiving.result()
            server.ask("/resume", {})


def spent(call, server):
    """Return a call's CPU seconds in all processes, and the bytes that it sent."""
    # This is the id of Linux's clock for another process's CPU time.
    clocks = [~it.pid << 3 | 2 for it in (server.process, *server.process.children(True))]

    def so_far():
        if dist.get_rank():
            return torch.tensor([time.process_time(), 0], dtype=torch.float64)
        sent = psutil.net_io_counters(pernic=True, nowrap=False)["lo"].bytes_sent
        seconds = time.process_time() + sum(map(time.clock_gettime, clocks))
        return torch.tensor([seconds, sent], dtype=torch.float64)

    dist.barrier()
    before = so_far()
    call()
    dist.barrier()
    dist.all_reduce(total := so_far() - before)
    return total.tolist()


def let_malloc_keep(nbytes):
    """Have glibc give larger blocks than this back to the system, when they are freed."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, nbytes)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2 * nbytes)


def negate(trainer):
    for weight in trainer.parameters():
        weight.detach().to_local().neg_()


def work(rank, name, folder, server):
    let_malloc_keep(2**16)  # or a call would reuse freed memory, unseen
    trainer, group, floor = under_fsdp2(model_of(name)).to_empty(device="cpu"), None, 1
    for weight in trainer.parameters():
        weight.detach().to_local().uniform_(-0.1, 0.1)
    if rank == 0:
        with ThreadPoolExecutor() as threads:
            joining = {"method": "join_trainer", "args": [folder, name]}
            sizes = threads.submit(server.ask, "/collective_rpc", joining)
            group, floor = group_in(folder, 0), sum(map(int, sizes.result()["results"]))
    calls = {
        "usual, with full_tensor()": lambda: usual_way(trainer, server, group, full_tensor),
        "usual, gathered on rank 0": lambda: usual_way(trainer, server, group, only_on_rank_0),
        "EngineSync": EngineSync(trainer, server.url),
    }
    more = {
        f"max_scratch={SMALL_SCRATCH}": {"max_scratch": SMALL_SCRATCH},
        "max_staging=16MiB": {"max_staging": "16MiB"},
    }
    calls |= {label: EngineSync(trainer, server.url, **it) for label, it in more.items()}
    rows, extras, right = {}, {}, None
    for label, call in calls.items():
        negate(trainer)  # so that each way is seen to change the engine's weights
        call()
        other = rank or server.answers()
        negate(trainer)
        extras[label] = extra_mebibytes(call)
        assert rank or other != server.answers() == (right := right or server.answers())
    let_malloc_keep(2**25)  # as it comes to do by itself
    for label, call in calls.items():  # each in a run of its own, since a worker keeps one plan
        first, *samples = [spent(call, server) for _ in range(1 + CALLS)]
        seconds, sent = zip(*samples)
        rows[label] = statistics.median(seconds), max(seconds), first[0], max(sent) / floor
    if rank == 0:
        usual = min(row[0] for label, row in rows.items() if label.startswith("usual"))
        title = f"{name}, {sum(it.numel() for it in trainer.parameters()) / 1e6:.0f}M"
        print(f"{title:27} CPU s   less  worst  first  bytes/floor  extra MiB")
        for label, (median, worst, first, sent) in rows.items():
            times = f"{median:6.3f}{usual / median:6.1f}x{worst:7.3f}{first:7.3f}"
            print(f"{label:27}{times}{sent:13.3f}{extras[label]:11.1f}")
        turns = [server.ask("/collective_rpc", {"method": "repacking_seconds"}) for _ in range(3)]
        least = min(sum(map(float, it["results"])) for it in turns)
        print(f"vLLM's repacking alone     {least:6.3f}", flush=True)


def main(names):
    if not set(names) <= MODELS.keys():
        sys.exit(__doc__)
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            model_of(name).config.save_pretrained(folder)
            options = ["--load-format=dummy", "--dtype=bfloat16"]
            options += ["--worker-extension-cls=benchmarks.engine_sync.Receiver"]
            with Server(folder, *options) as server:
                on_two_ranks(work, name, folder, server)


if __name__ == "__main__":
    main(sys.argv[1:])
