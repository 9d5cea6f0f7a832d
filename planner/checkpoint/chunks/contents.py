"""What a reader finds in a checkpoint: the one description that every format is turned into.

A reader of two files, each with half the rows of a 4 x 6 matrix at its byte 128, would do this:

    contents.parallelism = "2 ranks"
    contents.add_tensor("w", "F32", (4, 6))
    for rank, path in enumerate(paths):
        contents.add_box("w", contents.add_file(path), 128, start=(2 * rank, 0), shape=(2, 6))
    contents.add_value("step", 100)
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from placements.errors import brief
from placements.regions import Region
from planner.checkpoint.budget import PER_TENSOR, Budget
from planner.checkpoint.chunks.table import Chunk, Chunks, boxes_of_stretch, chunk_bytes
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.file_notes import shared_metadata
from planner.checkpoint.formats.tensorfile import check_name, data_size, held_type, written_shape
from planner.checkpoint.storage.checksums import PER_STRETCH, RangeChecksum
from planner.checkpoint.storage.descriptors import Inputs
from planner.checkpoint.storage.files import Stamp, stamp_of
from planner.model.names import is_step

_BATCH = 2**16  # bytes of rows that are charged to the budget at once


class Padded(NamedTuple):
    """A stored array of `tensor`, and the boxes of it that `--from` takes for padding."""

    tensor: str
    array: Chunks
    regions: list[Region]


class Contents:
    """A checkpoint's tensors, where their bytes are, and what else it holds.

    Names are the input's own, with nested keys joined by dots. Data is little-endian. A reader
    calls the `add_` methods, and sets these where it has something to say:

    - `format`: the name in the table of formats, which a reader may make more exact.
    - `parallelism`: a few words for people, such as "ZeRO stage 3 on 4 ranks".
    - `missing`: a sentence for each file or rank that should be there and is not, such as
      "rank 2's file, in/model_rank_2.pt, is missing". With any, nothing is converted.
    - `unkept`: the names of values that are not tensors and that JSON cannot hold.
    - `metadata`: text for the headers of the safetensors files that are written.
    - `args`: the arguments that the trainer saved, which rules follow and check.
    - `notes`: a line for each file of weights that is left out.
    - `outer_prefix`: the key under which the format always has the model, such as "model.".
    - `transposed`: whether linear weights are (in, out), as Paddle has them.
    - `shapes_recorded`: False if whole shapes are only inferred from the chunks that are there,
      so that a lost last rank looks like a smaller tensor.
    - `add_optimizer`: for a format that keeps an optimizer's state apart from the model, a function
      that adds its tensors too. Only what needs them calls it, and then sets it to None, or
      else says in `unknown_optimizer` why the state cannot be understood.
    - `saved_values`: for each value that is a file of its own within a file, that file's number
      and the start and stop, so that it can be copied whatever it is.
    - `locate`: for a format that would have to open every chunk to find its data. It gives
      `add_box` a `length`, and this function is called with the tensor's name and the chunk only
      when that chunk is read. It returns the chunk with the data's `offset` and `strides`, after
      checking that the dtype and shape are those promised. `inputs.read` reads bytes for it, and
      `inputs.paths[chunk.file]` is the file.

    `budget` is the memory limit: ask it before building anything large. Without `need_data`,
    only names and shapes are wanted, and files may end after their headers.
    """

    def __init__(self, budget: Budget, *, need_data: bool = True) -> None:
        self.budget, self.need_data = budget, need_data
        self.format = ""
        self.parallelism = ""
        self.inputs = Inputs(budget)
        self.tensors: dict[str, Chunks] = {}
        self.aliases: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self.unkept: list[str] = []
        self.missing: list[str] = []
        self.metadata: dict[str, str] = {}
        self.steps: dict[str, tuple[object, str]] = {}  # each with the first file that has it
        self.args: dict[str, Any] = {}
        self.notes: list[str] = []
        self.outer_prefix = ""
        self.transposed = False
        self.shapes_recorded = True
        self.add_optimizer: Callable[[], None] | None = None
        self.unknown_optimizer = ""
        self.saved_values: dict[str, tuple[int, int, int]] = {}
        self.locate: Callable[[str, Chunk], Chunk] | None = None
        # Only our own format has these. For each rank whose header is yet to be read, a function
        # that reads it, given the tensor that needs it; and how many ranks hold each stored array.
        self.unread: dict[int, Callable[[str | None], None]] = {}
        self.array_counts: Counter[str] = Counter()
        # Only `--from RULES` fills in these two.
        self.ignored: dict[str, None] = {}  # the names of the arrays that the rules drop
        self.padded: list[Padded] = []
        # While delivery/debts.py postpones checks: for each tensor, bit n is set if its shard n was
        # read only in part.
        self.owed: dict[str, int] | None = None
        self._numbers: dict[str, int] = {}
        self._uncharged = 0

    @property
    def saved_vocabulary(self) -> int | None:
        """The size of the vocabulary before padding, if the saved `args` have it."""
        sizes = [self.args.get(key) for key in ("vocab_size", "true_vocab_size")]
        return max((size for size in sizes if type(size) is int and 0 < size < 2**62), default=None)

    def add_file(self, path: str, stamp: Stamp | None = None) -> int:
        """Return the number of a file, which must not change from now on.

        Call this before reading the file, or give the `stamp_of` it from when it was read. A path
        that came out of another file must first go through `folders.names.inside`.
        """
        if path not in self._numbers:
            self._numbers[path] = self.inputs.add(path, stamp or stamp_of(path))
        return self._numbers[path]

    def add_tensor(self, name: str, code: str, shape: Sequence[int]) -> None:
        """Note a tensor's whole shape, and its type as a key of `tensorfile.CODES`, like "BF16".

        Each rank may say this again, and all must say the same.
        """
        known = self.tensors.get(name)
        if known is not None and (known.code, known.shape) == (code, tuple(shape)):
            return
        check_name(name, "the checkpoint")
        code, held = held_type(code, list(shape), tensor_named(name))
        if known is None:
            self.add_checked(name, Chunks(code, held))
        elif (known.code, known.shape) != (code, held):
            raise CheckpointError(
                f"the files disagree on {tensor_named(name)}: it is both "
                f"{known.code}{written_shape(known.code, known.shape)} and {code}{list(shape)}"
            )

    def add_checked(self, name: str, tensor: Chunks, extra_bytes: int = 0) -> None:
        """Note a new tensor whose name, type and shape `tensorfile` has already checked."""
        self.budget.keep(PER_TENSOR + len(name) + extra_bytes, "the checkpoint's table of tensors")
        self.tensors[name] = tensor

    def add_box(
        self,
        name: str,
        file: int,
        offset: int,
        start: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        length: int = 0,
    ) -> None:
        """Note that a box of a tensor is in a file. `Chunk` describes the arguments.

        Give every copy of a box, so that they are compared. An empty box is ignored.
        """
        chunks = self.tensors[name]
        try:
            if not len(start) == len(shape) == len(chunks.shape):
                raise ValueError
            if 0 not in shape:
                chunks.append(file, offset, start, shape, strides, length)
        except (TypeError, ValueError, OverflowError):
            raise CheckpointError(
                f"{tensor_named(name)} is {list(chunks.shape)}, and {self.inputs.paths[file]} "
                f"cannot have a part of it of shape {brief(shape)} at {brief(start)}"
            ) from None
        self._charge(chunk_bytes(len(shape)))

    def add_checksum(self, file: int, expected: RangeChecksum) -> None:
        """Note that a stretch of a file has a checksum."""
        self.inputs.expect(file, expected)
        self._charge(PER_STRETCH)

    def _charge(self, count: int) -> None:
        self._uncharged += count
        if self._uncharged >= _BATCH:
            self.budget.keep(self._uncharged, "the checkpoint's table of shards")
            self._uncharged = 0

    def add_stretch(self, name: str, file: int, offset: int, first: int, count: int) -> None:
        """Note that `count` elements of the flattened tensor, from `first` on, are at `offset`."""
        code, shape = self.tensors[name].code, self.tensors[name].shape
        if not 0 <= first <= first + count <= math.prod(shape):
            raise CheckpointError(
                f"{tensor_named(name)} has {math.prod(shape)} elements, and "
                f"{self.inputs.paths[file]} claims to hold {count} from number {first} on"
            )
        for start, lengths in boxes_of_stretch(shape, first, first + count):
            self.add_box(name, file, offset, start, lengths)
            offset += data_size(code, lengths)

    def add_whole(
        self,
        name: str,
        code: str,
        shape: Sequence[int],
        file: int,
        offset: int,
        strides: Sequence[int] | None = None,
    ) -> None:
        """Note a tensor that is all in one place. To do so again gives it a copy."""
        self.add_tensor(name, code, shape)
        held = self.tensors[name].shape
        self.add_box(name, file, offset, [0] * len(held), held, strides)

    def add_alias(self, name: str, target: str) -> None:
        """Note that `name` is tied to the tensor `target`, and has no chunks of its own."""
        self.aliases[name] = target

    def add_metadata(self, path: str, metadata: Mapping[str, str]) -> None:
        """Take in the notes of a safetensors header. Those of the first file are passed on."""
        self.metadata = self.metadata or shared_metadata(metadata)
        for key in filter(is_step, metadata):
            self.add_step(key, metadata[key], path)

    def add_step(self, name: str, value: object, path: str) -> None:
        """Note how far training had come by one file, and refuse a file that says otherwise."""
        first, first_path = self.steps.setdefault(name, (value, path))
        if first != value:
            raise CheckpointError(
                f"{first_path} and {path} are from different saves: {brief(name)} is "
                f"{brief(first)} in the first and {brief(value)} in the second"
            )

    def add_value(self, name: str, value: object, path: str = "") -> None:
        """Keep a value that is not a tensor, such as the step, or name it in `unkept`.

        If several ranks give one name, the first value is kept, and the name is also listed in
        `unkept` if another differs. `path` is the rank's file, whose step must be the others'.
        """
        if path and isinstance(value, int | float | str) and is_step(name):
            self.add_step(name, value, path)
        try:
            plain = json.loads(json.dumps(value, allow_nan=False))
            if self.values.setdefault(name, plain) == plain:
                return
        except (TypeError, ValueError, RecursionError):
            pass
        if name not in self.unkept:
            self.unkept.append(name)
