"""Read torch's files with Python's own pickle and zipfile, and so with none of our code.

Classes become inert stand-ins, and the result is nested lists and dicts that `==` compares. A plain
tensor is a `Tensor`.
"""

import io
import pickle
import zipfile
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {"Float": "float32", "Half": "float16", "BFloat16": ml_dtypes.bfloat16, "Byte": "uint8"}
DTYPES |= {"Long": "int64", "Int": "int32", "Double": "float64", "Bool": "bool"}
CACHES = {"_hash", "_flatten_mapping"}  # attributes that torch fills in when it first needs them


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple
    data: bytes

    def array(self):
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Made(dict):
    """The result of a call. What is put into it, as into an OrderedDict, are its own items."""

    __hash__ = object.__hash__

    def __new__(cls, *args):
        made = super().__new__(cls)
        made.args, made.state = args, None
        return made

    def __init__(self, *args):
        pass

    def __setstate__(self, state):
        self.state = state


def _tensor(storage, offset, shape, strides, *_):
    steps = [stride * storage.itemsize for stride in strides]
    view = np.lib.stride_tricks.as_strided(
        storage[offset:].view(f"u{storage.itemsize}"), shape, steps
    )
    return Tensor(storage.dtype, tuple(shape), view.tobytes())


def _with_attributes(make, kind, args, state):
    """Return a plain tensor without the attributes that it was given, and a DTensor as its own."""
    return make(*args) if kind.__name__ == "torch.Tensor" else state[1] | {"(args)": args}


class Unpickler(pickle.Unpickler):
    archive = None

    def find_class(self, module, name):
        if name == "_rebuild_tensor_v2":
            return _tensor
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        if name == "_rebuild_from_type_v2":
            return _with_attributes
        return type(f"{module}.{name}", (Made,), {})

    def persistent_load(self, reference):
        _, kind, key, _, count = reference
        (name,) = (it for it in self.archive.namelist() if it.endswith(f"/data/{key}"))
        dtype = DTYPES[kind.__name__.removeprefix("torch.").removesuffix("Storage")]
        array = np.frombuffer(self.archive.read(name), dtype)  # which checks the CRC
        assert len(array) == count
        return array


def plain(value):
    if isinstance(value, Made):
        head = {"(class)": type(value).__name__, "(args)": plain(value.args)}
        return head | {"(state)": plain(value.state)} | plain(dict(value))
    if isinstance(value, dict):
        return {key: plain(it) for key, it in value.items() if key not in CACHES}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.__name__ if isinstance(value, type) or callable(value) else value


def torch_load(raw):
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        (name,) = (it for it in archive.namelist() if it.endswith("/data.pkl"))
        reader = Unpickler(io.BytesIO(archive.read(name)))
        reader.archive = archive
        return plain(reader.load())


def dcp_key_paths(folder):
    """Return where each name of a torch.distributed.checkpoint lies in its nested state dict."""
    return Unpickler(io.BytesIO((folder / ".metadata").read_bytes())).load().state["planner_data"]


def dcp_load(folder):
    """Return the whole tensors of a torch.distributed.checkpoint, and its other values."""
    metadata = Unpickler(io.BytesIO((folder / ".metadata").read_bytes())).load().state
    tensors, values = {}, {}
    for index, place in metadata["storage_data"].items():
        name, start, place = index.state["fqn"], index.state.get("offset"), place.state
        raw = (folder / place["relative_path"]).read_bytes()[place["offset"] :][: place["length"]]
        if start is None:
            values[name] = torch_load(raw)
            continue
        chunk, (shape,) = (
            torch_load(raw).array(),
            metadata["state_dict_metadata"][name].state["size"].args,
        )
        box = tuple(slice(at, at + length) for at, length in zip(start.args[0], chunk.shape))
        tensors.setdefault(name, np.zeros(shape, chunk.dtype))[box] = chunk
    return tensors, values
