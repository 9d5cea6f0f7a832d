"""The table of checkpoint formats. Each is one module here, with the functions of `Reader`.

A reader only says where the bytes are, by filling in a `Contents`. It never reads a tensor's
data, and leaves these checks to the code that all formats share: that the chunks cover each
tensor, that they lie within their files, that copies agree, and that the tensors fit the model.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from planner.checkpoint.input_files import PADDLE_SUFFIXES, TORCH_SUFFIXES

if TYPE_CHECKING:
    from planner.checkpoint.formats.contents import Contents


class Reader(Protocol):
    """What the module of a format defines."""

    def recognise(self, path: str, names: list[str]) -> bool:
        """Tell whether a path has this format, even if some of its files are lost.

        `path` exists. `names` is what a folder holds, in order, and is empty for a file. This
        goes by names, and at most a file's first bytes: damage is for `read` to report.
        """

    def read(self, path: str, contents: Contents) -> None:
        """Describe the checkpoint at a path that `recognise` accepted.

        A file or rank that is not there goes into `contents.missing`, and the rest is still
        described, so that `reshard inspect` can show it. Damage raises CheckpointError.
        """


class FileReader(Reader, Protocol):
    """What the module also defines if its entry has `suffixes`."""

    def read_file(self, path: str, contents: Contents) -> None:
        """Describe the arrays of this one file, whatever its name says and its neighbours are.

        This is how `--from RULES` sees a rank's file that records no layout: each array is given
        with `add_whole`, as if it were a whole tensor.
        """


class Format(NamedTuple):
    """An entry of the table. `suffixes` end the names of the files that `read_file` takes.

    `per_rank` says that each file is one rank's, with arrays that `--from RULES` can describe.
    """

    name: str
    module: str
    suffixes: tuple[str, ...] = ()
    per_rank: bool = False

    def reader(self) -> Reader:
        """Import the format's module."""
        return cast("Reader", importlib.import_module(f"{__name__}.{self.module}"))

    def file_reader(self) -> FileReader:
        """Import the module of a format that has `suffixes`."""
        return cast("FileReader", self.reader())


# The first format that recognises a path reads it, so the more particular ones come first.
FORMATS: list[Format] = [
    Format("reshard", "with_manifest"),
    # Whole weights come before a trainer's own files, which may lie beside them.
    Format("safetensors", "whole_safetensors", (".safetensors",)),
    Format("torch.distributed.checkpoint", "torch_distributed"),
    Format("Paddle's distributed checkpoint", "paddle_distributed"),
    Format("HuggingFaceStorageWriter", "hf_shards", per_rank=True),
    Format("DeepSpeed ZeRO", "deepspeed_zero"),
    Format("torch.save of each rank", "torch_ranks", per_rank=True),
    Format("torch.save", "torch_save", TORCH_SUFFIXES),
    Format("paddle.save", "paddle_save", PADDLE_SUFFIXES),
]
