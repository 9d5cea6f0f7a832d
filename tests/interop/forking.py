"""Start ranks by forking, so that torch and transformers are imported once for all of them."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile

from tests.interop.devices import LIBRARY, join


def forked(ranks, work, *arguments, library=LIBRARY):
    """Call `work(rank, *arguments)` on each rank, over loopback. Return whether all ended well."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    gc.freeze()  # or each rank's collector would walk, and so copy, all that was imported
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(
                target=_rank, args=(folder, rank, ranks, library, work, arguments), daemon=True
            )
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        while (running := [it for it in processes if it.exitcode is None]) and not any(
            it.exitcode for it in processes
        ):
            multiprocessing.connection.wait([it.sentinel for it in running])
        for process in processes:
            process.kill()  # those that wait for one that failed
            process.join()
    return not any(process.exitcode for process in processes)


def _rank(folder, rank, ranks, library, work, arguments):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    join(rank, library, store=dist.FileStore(f"{folder}/store", ranks), world_size=ranks)
    work(rank, *arguments)
    dist.barrier()
    if library != "gloo":  # torch 2.6 can deadlock in freeing a gloo group, and the exit frees it
        dist.destroy_process_group()
