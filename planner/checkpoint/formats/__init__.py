"""The table of checkpoint formats. Each is one module here, with the functions of `Reader`.

A reader only says where the bytes are, by filling in a `Contents`. It never reads a tensor's
data, and leaves these checks to the code that all formats share: that the chunks cover each
tensor, that they lie within their files, that copies agree, and that the tensors fit the model.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from planner.checkpoint.folders.names import PADDLE_SUFFIXES, TORCH_SUFFIXES

if TYPE_CHECKING:
    from planner.checkpoint.chunks.contents import Contents


class Reader(Protocol):
    """What the module of a format defines."""

    def recognise(self, path: str) -> bool:
        """Tell whether a file, given by itself, has this format.

        This goes by its name, and at most its first bytes: damage is for `read` to report.
        """

    def claim(self, folder: str, names: list[str]) -> list[str]:
        """Return those of a folder's names that are this format's, even if some files are lost.

        The first is the one by which a user chooses this checkpoint over another in the folder.
        """

    def read(self, path: str, contents: Contents) -> None:
        """Describe the checkpoint at a file that `recognise` accepted.

        A format with no `suffixes` is also given a folder in which `claim` found names.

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
    `may_be_anything` says that trainers also save other things than weights under such names.
    """

    name: str
    module: str
    suffixes: tuple[str, ...] = ()
    per_rank: bool = False
    may_be_anything: bool = False

    def reader(self) -> Reader:
        """Import the format's module."""
        return cast("Reader", importlib.import_module(f"{__name__}.{self.module}"))

    def file_reader(self) -> FileReader:
        """Import the module of a format that has `suffixes`."""
        return cast("FileReader", self.reader())


# A name belongs to the first format that claims it, so the more particular ones come first.
FORMATS: list[Format] = [
    Format("reshard", "with_manifest"),
    Format("torch.distributed.checkpoint", "torch_distributed"),
    Format("Paddle's distributed checkpoint", "paddle_distributed"),
    Format("HuggingFaceStorageWriter", "hf_shards", per_rank=True),
    Format("DeepSpeed's universal checkpoint", "deepspeed_universal"),
    Format("DeepSpeed ZeRO", "deepspeed_zero"),
    Format("torch.save of each rank", "torch_ranks", per_rank=True, may_be_anything=True),
    Format("safetensors", "whole_safetensors", (".safetensors",)),
    Format("torch.save", "torch_save", TORCH_SUFFIXES, may_be_anything=True),
    Format("paddle.save", "paddle_save", PADDLE_SUFFIXES),
]
