"""Write and read checkpoints with the safetensors library and plain slicing, not with our code."""

import json

import ml_dtypes
import numpy as np
import safetensors

from planner.cli import run

DTYPES = {
    "BOOL": bool,
    **{f"U{n}": f"uint{n}" for n in (8, 16, 32, 64)},
    **{f"I{n}": f"int{n}" for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "C64": "complex64",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
CODES = {np.dtype(dtype): code for code, dtype in DTYPES.items()}


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write(path, tensors, metadata=None):
    """Write the format by hand, since the library's numpy side lacks some types."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": CODES[array.dtype], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_raw(path, header, data)
    return path


def read(path):
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(path.read_bytes())
    }


def read_ranks(folder):
    return {int(path.stem[5:]): read(path) for path in sorted(folder.glob("rank-*.safetensors"))}


def same_bits(found, expected):
    def described(tensors):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}

    return described(found) == described(expected)


def small_model(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"up.weight": (7, 4), "down.weight": (4, 7), "norm": (4,)}
    return {name: rng.standard_normal(shape).astype("float32") for name, shape in shapes.items()}


def small_shards(model, rank, ranks):
    """What `small_rules` gives a rank."""
    step = -(-7 // ranks)
    mine = slice(rank * step, (rank + 1) * step)
    return model | {
        "up.weight": model["up.weight"][mine],
        "down.weight": model["down.weight"][:, mine],
    }


def small_rules(folder, ranks):
    path = folder / f"tp{ranks}.toml"
    path.write_text(
        f'mesh = "tp={ranks}"\n[tensors]\n"up.*" = "S(0)"\n"down.*" = "S(1)"\n"*" = "R"\n'
    )
    return path


def snapshot(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def same_checkpoint(folder, sample):
    """Compare with a stored sample, whose files may be from before they had ids."""
    manifests = ((it / "manifest.json").read_bytes() for it in (folder, sample))
    found, expected = read_ranks(folder), read_ranks(sample)
    same_ranks = found.keys() == expected.keys()
    return (
        len(set(manifests)) == 1
        and same_ranks
        and all(same_bits(found[r], expected[r]) for r in found)
    )


def flip_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def reshard(*arguments):
    return run([str(argument) for argument in arguments])
