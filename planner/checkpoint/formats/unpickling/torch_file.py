"""Read what torch.save wrote: its pickle as records, and where each tensor's elements lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.strided import MAX_REPEATED_BYTES, extent
from planner.checkpoint.errors import CheckpointError, lfs_pointer, tensor_named
from planner.checkpoint.formats.tensorfile import CODES, data_size, dtype_of
from planner.checkpoint.formats.unpickling.archive import MAGIC, Archive
from planner.checkpoint.formats.unpickling.exact import ExactMachine
from planner.checkpoint.formats.unpickling.machine import Machine
from planner.checkpoint.formats.unpickling.trees import Tree
from planner.checkpoint.formats.unpickling.values import (
    STORED,
    FileRange,
    Record,
    count,
    counts,
    described,
    fields,
    is_a,
    sequence,
    text,
)
from planner.checkpoint.storage.checksums import Crc, RangeChecksum
from planner.errors import PlanError

CODE_OF_DTYPE = {name: code for code, (bits, name) in CODES.items() if bits >= 8}
CODE_OF_DTYPE["float4_e2m1fn_x2"] = "F4"
STORAGES = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Bool": "BOOL"}
STORAGES |= {"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8"}
STORAGES |= {"ComplexFloat": "C64", "Untyped": "U8"}
_OLD_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before torch 1.6
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class View(NamedTuple):
    """A tensor's elements in a file: the first is at byte `offset`, and strides count elements."""

    code: str
    shape: Shape
    strides: Shape
    offset: int


def code_named(dtype: object, what: str) -> str:
    """Return the safetensors type of a record such as torch.float32."""
    name = dtype.name.removeprefix("torch.") if isinstance(dtype, Record) else ""
    if name not in CODE_OF_DTYPE:
        raise PlanError(f"{what} is {described(dtype)}, which safetensors cannot store")
    return CODE_OF_DTYPE[name]


def is_tensor(value: object) -> bool:
    """Tell whether a value stands for a tensor of any kind, even one that cannot be read."""
    return isinstance(value, Record) and (
        value.name.startswith(("torch._utils._rebuild_", "torch._tensor._rebuild_"))
        or is_a(value, "ShardedTensor")
    )


def inner_tensor(value: Any, what: str) -> Any:
    """Return the tensor inside a Parameter, or inside a tensor that has Python attributes."""
    for _ in range(4):
        if is_a(value, "_rebuild_parameter", "_rebuild_parameter_with_state"):
            value = sequence(value.args, what, 1)[0]
        elif is_a(value, "_rebuild_from_type_v2", "_rebuild_from_type"):
            function, kind, args, state = sequence(value.args, what, 4)[:4]
            if is_a(kind, "DTensor", "ShardedTensor"):
                value = Record(kind.name)
                value.state = state
            elif is_a(kind, "Tensor", "Parameter", "Buffer") and isinstance(function, Record):
                value = Record(function.name, tuple(sequence(args, what)))
            else:  # such as a quantized weight, whose bytes mean something only to its class
                return kind
    return value


def plain_shape(value: Any) -> Shape | None:
    """Return the shape of a plain tensor, and None for any other value."""
    if not is_a(tensor := inner_tensor(value, "a tensor"), *_PLAIN):
        return None
    return counts(sequence(tensor.args, "a tensor", 4)[2], "a tensor's shape")


class TorchFile:
    """One output of torch.save, which is a whole file or a stretch of a larger one.

    `expect` is told the CRC of each storage of which a view is asked for. A file that is read
    `exactly` has a value that can be written again.
    """

    def __init__(
        self,
        region: FileRange,
        budget: Budget,
        expect: Callable[[RangeChecksum], None],
        *,
        exactly: bool = False,
    ) -> None:
        kind = ExactMachine if exactly else Machine
        self.what, self._read, self._expect = region.what, region.read, expect
        self.saved_as = ""  # the file's name when it was written, if it recorded one
        self._archive: Archive | None = None
        self._storages: dict[str, FileRange] = {}
        self._repeated = 0
        first = region.read(region.start, min(region.stop - region.start, 16))
        if first.startswith(MAGIC):
            self._archive = archive = Archive(region, budget)
            self.saved_as = archive.folder
            if "byteorder" in archive.members:
                read, start, stop, _ = archive.find("byteorder")
                self._check_order(read(start, min(stop - start, 8)) == b"little")
            machine = kind(archive.find_checked("data.pkl"), budget)
            self.value = machine.load()
        elif first.startswith(b"version http"):
            raise lfs_pointer(self.what)
        elif first.startswith(b"\x80"):
            machine = kind(region, budget)
            self.value = self._load_old_format(machine)
        else:
            raise CheckpointError(
                f"{self.what} is not a file of torch.save: it starts with {described(first)}"
            )
        self._tree = Tree(self.what, machine.opcodes + machine.extra_bytes // 64, is_tensor)

    def _check_order(self, is_little: bool) -> None:
        if not is_little:
            raise PlanError(f"{self.what} is not little-endian; load and save it again with torch")

    def _load_old_format(self, machine: Machine) -> Any:
        """Read five pickles. After them, each storage is a count of elements and then its data."""
        if machine.load() != _OLD_MAGIC:
            raise CheckpointError(f"{self.what} is a pickle, but torch.save did not write it")
        machine.load()  # the format's version
        self._check_order(fields(machine.load(), self.what).get("little_endian") is True)
        value = machine.load()
        codes = {key: code for code, key, _ in map(self._storage_id, machine.references)}
        keys = sequence(machine.load(), f"the list of storages in {self.what}")
        (read, _, stop, what), at = machine.region, machine.end
        for key in keys:
            if text(key, f"a storage's key in {what}") not in codes:
                raise CheckpointError(f"{what} has the storage {described(key)}, of no known type")
            elements = int.from_bytes(read(at, min(8, stop - at)), "little")
            start, at = at + 8, at + 8 + data_size(codes[key], (elements,))
            if at > stop:
                raise CheckpointError(f"{what} is truncated: it ends at byte {stop}, in a storage")
            self._storages[key] = FileRange(read, start, at, what)
        return value

    def member_headers(self) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of the few bytes of each storage that `view` reads."""
        return self._archive.headers() if self._archive else iter(())

    def leaves(self, value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
        """Flatten this file's value, or a part of it, as `Tree.leaves` does."""
        return self._tree.leaves(value, name)

    def _storage_id(self, reference: Any, what: str = "") -> tuple[str, str, int]:
        """Return a storage's type, its key, and how many elements it has."""
        what = f"the storage of {what or f'a tensor in {self.what}'}"
        if not isinstance(reference, Record) or reference.name != STORED or not reference.args:
            raise CheckpointError(f"{what} is {described(reference)}, and not data in the file")
        _, kind, key, _, elements, *rest = sequence(reference.args[0], what, 5)
        name = kind.name.rpartition(".")[2] if isinstance(kind, Record) else ""
        if (code := STORAGES.get(name.removesuffix("Storage"))) is None:
            raise PlanError(f"{what} is {described(kind)}, which safetensors cannot store")
        if rest and rest[0] is not None:
            raise PlanError(f"{what} is a view of a storage; load and save it again with torch")
        return code, text(key, f"the key of {what}"), count(elements, f"the size of {what}")

    def view(self, value: Any, name: str) -> View:
        """Return where a plain tensor's elements are, having checked that its storage has them."""
        what = f"{tensor_named(name)} in {self.what}"
        tensor = inner_tensor(value, what)
        if not is_a(tensor, *_PLAIN):
            raise PlanError(
                f"{what} is made by {described(tensor)}, which is never run; save it as a plain, "
                "dense tensor"
            )
        has_dtype = tensor.name.endswith("v3")
        args = sequence(tensor.args, what, 7 if has_dtype else 4)
        stored_code, key, elements = self._storage_id(args[0], what)
        code = code_named(args[6], what) if has_dtype else stored_code
        if any(args[7 if has_dtype else 6 :]):
            raise PlanError(
                f"{what} is a lazy conjugate or negation of its bytes; save its resolve_conj() or "
                "resolve_neg()"
            )
        first = count(args[1], f"the offset of {what}")
        shape = counts(args[2], f"the shape of {what}")
        strides = counts(args[3], f"a stride of {what}")
        if len(shape) != len(strides) or (code == "F4" and not shape):
            raise CheckpointError(f"{what} has the shape {list(shape)} and strides {list(strides)}")
        if 0 in shape:
            return View(code, shape, strides, 0)
        storage = self._find(stored_code, key, elements, what)
        size, item = storage.stop - storage.start, data_size(code, ())
        needed = first + extent(shape, strides)
        if needed * item > size:
            raise CheckpointError(
                f"{what} reaches outside its storage: with offset {first}, shape {list(shape)} and "
                f"strides {list(strides)} it needs {needed} elements of {size // item}"
            )
        self._repeated += max(math.prod(shape) * item - size, 0)
        if self._repeated > MAX_REPEATED_BYTES:
            raise CheckpointError(
                f"{what} repeats its {size} bytes so often that it swells to {list(shape)}"
            )
        self._expect_crc(name, key, storage)
        return View(code, shape, strides, storage.start + first * item)

    def _find(self, code: str, key: str, elements: int, what: str) -> FileRange:
        storage = self._archive.find(f"data/{key}") if self._archive else self._storages.get(key)
        size = storage.stop - storage.start if storage else 0
        if storage is None or size != data_size(code, (elements,)):
            raise CheckpointError(
                f"the storage of {what} has {size} bytes, not {elements} elements of {code}"
            )
        return storage

    def _expect_crc(self, name: str, key: str, storage: FileRange) -> None:
        if self._archive and (crc := self._archive.crc_of(f"data/{key}")):
            self._expect(RangeChecksum(name, storage.start, storage.stop, crc, Crc))

    def storage(self, reference: Record) -> tuple[str, str, int, FileRange]:
        """Return the type, the key and the length of a storage, and where its bytes are."""
        code, key, elements = self._storage_id(reference)
        storage = self._find(code, key, elements, f"a tensor in {self.what}")
        self._expect_crc(f"data/{key}", key, storage)
        return code, key, elements, storage

    def code_of(self, value: Any) -> str:
        """Return a plain tensor's type, and look no further."""
        tensor = inner_tensor(value, self.what)
        if tensor.name.endswith("v3"):
            return code_named(sequence(tensor.args, self.what, 7)[6], self.what)
        return self._storage_id(tensor.args[0])[0]

    def place_of(self, value: Any) -> tuple[str, int, Shape | None]:
        """Return a plain tensor's storage, offset and shape, which tied tensors have in common."""
        args = sequence(getattr(inner_tensor(value, self.what), "args", None), self.what, 4)
        return self._storage_id(args[0])[1], count(args[1], self.what), plain_shape(value)

    def number(self, value: Any, name: str) -> Any:
        """Return the value of a plain tensor that has one element, and None for any other."""
        if not is_a(inner_tensor(value, self.what), *_PLAIN):
            return None
        code, shape, _, offset = self.view(value, name)
        if math.prod(shape) != 1:
            return None
        return np.frombuffer(self._read(offset, data_size(code, ())), dtype_of(code)).item()
