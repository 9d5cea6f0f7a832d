"""The checkpoints that real trainers wrote, and ways to forge and damage such files.

trainer_checkpoints.tar.xz has a folder for each case: `in` as torch 2.13.0, DeepSpeed 0.20.3,
Paddle 3.3.1 or megatron-core 0.16.1 wrote it, the whole tensors, and `about.json`.
The other archives named below have more, each with a HOW.txt that says what wrote it.
"""

import functools
import io
import pickle
import sys
import tarfile
import types
import zipfile
from unittest import mock

from tests.support.data import ROOT


@functools.cache
def recorded():
    """Return every recorded file's bytes by its path."""
    found = {}
    for name in ("trainer_checkpoints", "trainer_folders", "torchtitan", "resumed"):
        with tarfile.open(ROOT / f"tests/data/{name}.tar.xz") as archive:
            found |= {it.name: archive.extractfile(it).read() for it in archive if it.isfile()}
    return found


def unpack(case, folder):
    """Write a case into a folder, and return the path of its checkpoint."""
    for name, content in recorded().items():
        if name.startswith(f"{case}/"):
            path = folder / name.removeprefix(f"{case}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return folder / "in"


def rezipped(raw, edit=lambda pickled: pickled, compression=zipfile.ZIP_STORED):
    """Return a file of torch.save with its pickle edited, and checksums that fit."""
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(raw)) as old, zipfile.ZipFile(out, "w", compression) as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, edit(content) if name.endswith("/data.pkl") else content)
    return out.getvalue()


def replace_in_pickle(path, old, new):
    """Replace the first occurrence of some bytes in a pickle, whether or not it is in a zip."""

    def edit(pickled):
        assert old in pickled
        return pickled.replace(old, new, 1)

    raw = path.read_bytes()
    path.write_bytes(rezipped(raw, edit) if raw.startswith(b"PK") else edit(raw))


@functools.cache
def stand_in(name):
    """Return a class that Python's pickler takes for the one with this dotted name."""
    module, _, own = name.rpartition(".")
    STAND_INS.setdefault(top := module.partition(".")[0], types.ModuleType(top))
    kind = type(own, (), {"__module__": module})
    setattr(STAND_INS.setdefault(module, types.ModuleType(module)), own, kind)
    return kind


STAND_INS = {}


class Call:
    """Is pickled as a call of the function with this name."""

    def __init__(self, name, *arguments):
        self.call = stand_in(name), arguments

    def __reduce__(self):
        return self.call


def instance(name, **attributes):
    made = stand_in(name)()
    vars(made).update(attributes)
    return made


class Storage:
    def __init__(self, array):
        self.array, self.kind = array, stand_in("torch.FloatStorage")


def tensor(array, offset=0, shape=None, strides=None, *more):
    """A float32 array as torch pickles it, or any view of its elements."""
    strides = tuple(n // 4 for n in array.strides) if strides is None else strides
    view = offset, array.shape if shape is None else shape, strides
    return Call("torch._utils._rebuild_tensor_v2", Storage(array), *view, False, {}, *more)


def pickled(value, protocol=4, storages=None):
    keys = {}

    class Pickler(pickle.Pickler):
        if storages is not None:

            def persistent_id(self, it):
                if isinstance(it, Storage):
                    if id(it) not in keys:
                        keys[id(it)] = str(len(storages))
                        storages.append(it.array)
                    return "storage", it.kind, keys[id(it)], "cpu", it.array.size
                return None

    with mock.patch.dict(sys.modules, STAND_INS):
        Pickler(out := io.BytesIO(), protocol).dump(value)
    return out.getvalue()


def torch_save(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    storages = []
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{path.stem}/data.pkl", pickled(value, 2, storages))
        for key, array in enumerate(storages):
            archive.writestr(f"{path.stem}/data/{key}", array.tobytes())
    return path


def dcp_metadata(tensors, ranks, stretch=lambda tensor, rank: (2000 * tensor, 2000), share=False):
    """The .metadata of float32 tensors t0, t1... of shape (2 * ranks, 3), with 2 rows on each rank.

    With `share`, a chunk's offsets and its index's are one object, so the memo links them.
    """
    module = "torch.distributed.checkpoint.metadata."
    properties = instance(module + "TensorProperties", dtype=stand_in("torch.float32"))
    entries, places = {}, {}
    files = [f"__{rank}_0.distcp" for rank in range(ranks)]
    for number in range(tensors):
        chunks = []
        for rank in range(ranks):
            start, again = (Call("torch.Size", (2 * rank, 0)) for _ in range(2))
            sizes = Call("torch.Size", (2, 3))
            chunks.append(instance(module + "ChunkStorageMetadata", offsets=start, sizes=sizes))
            index = {"fqn": f"t{number}", "index": rank, "offset": start if share else again}
            offset, length = stretch(number, rank)
            places[instance(module + "MetadataIndex", **index)] = instance(
                "torch.distributed.checkpoint.filesystem._StorageInfo",
                relative_path=files[rank],
                offset=offset,
                length=length,
            )
        size = Call("torch.Size", (2 * ranks, 3))
        entries[f"t{number}"] = instance(
            module + "TensorStorageMetadata", properties=properties, size=size, chunks=chunks
        )
    return pickled(instance(module + "Metadata", state_dict_metadata=entries, storage_data=places))
