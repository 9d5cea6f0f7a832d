"""Share conversions among real ranks. Run under mpiexec, with a folder and names of cases."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py.MPI import COMM_WORLD as comm

from planner import PlanError
from planner.checkpoint import CheckpointError, convert
from planner.checkpoint.delivery import steps
from planner.checkpoint.storage.descriptors import FolderSink, Inputs
from planner.model import Rules
from tests.checkpoint import deliveries, stores, trainers

IS_LAST = comm.rank == comm.size - 1
ROWS = Rules({"mesh": f"tp={comm.size}", "tensors": {"*": "S(0)"}})


def once(work):
    """Do something on rank 0, and give all ranks the result."""
    comm.barrier()
    return comm.bcast(work() if comm.rank == 0 else None)


def same_bytes(home, case):
    path, options, expected = once(lambda: deliveries.prepared(case, home))
    real = FolderSink.create
    with mock.patch.object(FolderSink, "create", autospec=True, side_effect=real) as create:
        summary = convert(path, home / "out", comm=comm, **options)
    assert deliveries.files_in(home / "out") == expected, case
    counts = comm.allgather(create.call_count)
    assert sum(counts) == summary.files, counts
    assert np.count_nonzero(counts) == min(summary.files, comm.size), counts
    assert any("had none" in note for note in summary.notes) == (summary.files < comm.size)


def each_reads_its_own(home):
    model = {name: np.ones((comm.size * 64, 64), "float32") for name in "ab"}
    path = once(lambda: stores.write(home / "in/model.safetensors", model))
    lengths, read = [], Inputs._read

    def counted(inputs, file, offset, into):
        lengths.append(len(into))
        read(inputs, file, offset, into)

    with mock.patch.object(Inputs, "_read", counted):
        convert(path, home / "out", to=ROWS, comm=comm)
    assert sum(lengths) == 2 * 64 * 64 * 4


def failures(home):
    """Each raises on all ranks, and leaves the old output whole and nothing beside it."""
    model, out = {"w": np.arange(2**14, dtype="float32")}, home / "outputs/out"
    path = once(lambda: stores.write(home / "in/model.safetensors", model))
    convert(path, out, to=ROWS, comm=comm)
    before = once(lambda: stores.snapshot(out.parent))

    def fails(error, words, path=path, out=out, **options):
        with pytest.raises(error, match=words):
            convert(path, out, comm=comm, **{"to": ROWS, "force": True} | options)
        assert once(lambda: stores.snapshot(home / "outputs")) == before

    fails(PlanError, "not empty", force=False)
    fails(PlanError, "different values of dtype", dtype="bf16" if IS_LAST else None)
    fails(PlanError, "different outputs", out=out.with_name(str(comm.rank)))
    whole = Rules({"mesh": f"tp={comm.size}", "tensors": {"*": "R"}})
    fails(PlanError, "different values of to", to=whole if IS_LAST else ROWS)
    for step in ("create", "append", "amend", "finish"):
        full = OSError(28, "No space left on device") if IS_LAST else getattr(FolderSink, step)
        with mock.patch.object(FolderSink, step, autospec=True, side_effect=full):
            fails(PlanError, "No space left")

    # No rank needs all of this shard, so none can check its checksum from its own reads.
    one = Rules({"mesh": "tp=1", "tensors": {"*": "S(0)"}})
    convert(path, home / "one", to=one, comm=comm)
    once(lambda: stores.flip_last_bit(home / "one/rank-00000.safetensors"))
    fails(CheckpointError, "fails its checksum", path=home / "one")

    def damaged_zip():
        saved = trainers.torch_save({"w": trainers.tensor(model["w"])}, home / "zip/model.pt")
        raw = bytearray(saved.read_bytes())
        raw[len(raw) // 2] ^= 1
        saved.write_bytes(raw)
        return saved

    fails(CheckpointError, "CRC", path=once(damaged_zip))

    # Hosts with disks of their own have other files under the same paths.
    with mock.patch.object(steps, "exists", lambda path: not IS_LAST):
        fails(PlanError, "all the ranks share")
    (own := home / f"host{comm.rank}").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(own)
        stores.write(own / "model.safetensors", model, {"step": "9" * (comm.rank + 1) * 8})
        fails(PlanError, "different input files", path="model.safetensors")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for number, name in enumerate(sys.argv[2:]):
        same_bytes(folder / str(number), name)
    each_reads_its_own(folder / "reads")
    failures(folder / "failures")
