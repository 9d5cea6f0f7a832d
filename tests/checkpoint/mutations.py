"""Damage one file of a recorded checkpoint, for the fuzzer.

Most edits replace, drop or repeat whole opcodes, and keep a zip's checksums right, so that they
reach the readers. The rest change any bytes, the zip's own records among them.
"""

import contextlib
import functools
import io
import pickle
import pickletools
import sys
import zipfile

from tests.checkpoint import trainers

ODD = [None, True, -1, 0, 1, 2, 3, 7, 2**16, 2**31, 2**40, 2**61, 2**64, 1.5, float("nan"), b"x"]
ODD += ["", "x", "../x", "\0", "\ud800", (), (0,), (1, 1), (2**40, 2**40), ("x",), [], [[]], {}]
ODD += [{"x": 1}, {1: None}, (None, {}), (1,) * 70]
# Each of these pushes one value.
PUSHES = [pickletools.optimize(pickle.dumps(value, 3))[2:-1] for value in ODD]
PUSHES += [b"ca\nb\n", b"ca\nb\n)R", b"ca\nb\n)R}b", b"ctorch\nfloat4_e2m1fn_x2\n"]
PUSHES += [b"ctorch\nHalfStorage\n", b"ctorch\nSize\n", b"]r\xff\xff\xff\0j\xff\xff\xff\0a"]


@functools.cache
def opcodes(pickled):
    starts = [at for _, _, at in pickletools.genops(pickled)]
    return [pickled[start:stop] for start, stop in zip(starts, [*starts[1:], None])]


def edited_pickle(pickled, source):
    parts = list(opcodes(pickled))
    for _ in range(source.ConsumeIntInRange(1, 3)):
        at, how = source.ConsumeIntInRange(0, len(parts) - 1), source.ConsumeIntInRange(0, 7)
        if how < 4:  # whatever is on top of the stack makes way for an odd value
            parts[at] += pickle.POP + source.PickValueInList(PUSHES)
        elif how == 4:  # or for some earlier value
            parts[at] += pickle.POP + pickle.BINGET + bytes([source.ConsumeIntInRange(0, 255)])
        elif how == 5:
            parts[at] = parts[source.ConsumeIntInRange(0, len(parts) - 1)]
        else:
            parts[at] = edited_bytes(parts[at], source)
    return b"".join(parts)


def edited_bytes(raw, source):
    at, new = (
        source.ConsumeIntInRange(0, len(raw)),
        source.ConsumeBytes(source.ConsumeIntInRange(0, 4)),
    )
    return raw[:at] + new + raw[at + len(new) :] if new else raw[:at]


def edited_chunk(raw, source):
    """Change some bytes of one of the zips in a .distcp, and clear the checksums, as torch may."""
    for _ in range(source.ConsumeIntInRange(1, 3)):
        start = max(raw.find(b"\x80\x02", source.ConsumeIntInRange(0, len(raw))), 0)
        at = min(start + source.ConsumeIntInRange(0, 200), len(raw) - 1)
        raw = raw[:at] + bytes([source.ConsumeIntInRange(0, 255)]) + raw[at + 1 :]
        if (entry := raw.find(b"PK\x01\x02", at)) >= 0:
            raw = raw[: entry + 16] + bytes(4) + raw[entry + 20 :]
    return raw


def edited_file(path, raw, source):
    if not source.ConsumeIntInRange(0, 7):
        return edited_bytes(raw, source)
    if raw.startswith(b"\x80") and path.suffix != ".safetensors":
        return edited_pickle(raw, source)
    if path.suffix == ".distcp":
        return edited_chunk(raw, source)
    if zipfile.is_zipfile(io.BytesIO(raw)):
        return trainers.rezipped(raw, lambda pickled: edited_pickle(pickled, source))
    return edited_bytes(raw[:3000], source) + raw[3000:]


class Mutator:
    def __init__(self, cases, scratch):
        self.files = []
        for case in cases:
            folder = trainers.unpack(case, scratch / case)
            for path in sorted(folder.rglob("*")):
                if path.is_file() and path.suffix != ".json":
                    weight = 6 if path.name.endswith(".metadata") else 1
                    self.files += [(folder, path, path.read_bytes())] * weight

    @contextlib.contextmanager
    def damaged(self, source):
        """Give a checkpoint's folder with one file damaged. After an error, it stays so."""
        folder, path, raw = source.PickValueInList(self.files)
        path.write_bytes(edited_file(path, raw, source))
        try:
            yield folder
        except Exception:
            print(f"the damaged file is {path}", file=sys.stderr)
            raise
        path.write_bytes(raw)
