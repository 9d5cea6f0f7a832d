"""The error for a damaged checkpoint, and wording that several checks share."""

import contextlib
import posixpath
from collections.abc import Iterable, Iterator

from placements.errors import brief
from planner.errors import PlanError


class CheckpointError(PlanError):
    """A checkpoint failed a check: it is incomplete, damaged or at odds with itself."""


class UnknownState(PlanError):
    """An optimizer's state may well be sound, but nothing says which parameter has what of it."""


def tensor_named(name: object) -> str:
    """Return "tensor 'name'". Real names are longer than `brief` allows, so few are shortened."""
    return f"tensor {repr(name) if isinstance(name, str) and len(name) <= 300 else brief(name)}"


def one_rank_alone(path: str) -> PlanError:
    """Return the refusal of one rank's file, given as if it were a checkpoint."""
    folder = posixpath.dirname(path) or "."
    return PlanError(f"{path} holds only one rank's shards; give its folder, {folder}")


def missing_file(path: str, names: Iterable[str]) -> str:
    """Say that a file is not there, given the tensors that belong in it."""
    name = next(iter(names), None)
    return f"{path} is missing" + ("" if name is None else f", and {tensor_named(name)} needs it")


def missing_rank_file(path: str, rank: int | None) -> str:
    """Say that a rank's file is not there. The rank is None if the name does not tell it."""
    return f"{path} is missing" if rank is None else f"rank {rank}'s file, {path}, is missing"


def absent_shard(name: str, rank: int, path: str) -> CheckpointError:
    """Return the error for a file that lacks a tensor."""
    return CheckpointError(f"{tensor_named(name)} has a gap: rank {rank}'s shard is not in {path}")


def stray_tensor(name: str, path: str) -> CheckpointError:
    """Return the error for a file that has more than its manifest lists."""
    return CheckpointError(
        f"{path} has {tensor_named(name)}, which the manifest does not put there"
    )


def truncated(path: str, size: int, name: str, stop: int) -> CheckpointError:
    """Return the error for a file of `size` bytes, in which a tensor should end at `stop`."""
    return CheckpointError(
        f"{path} is truncated: it ends at byte {size}, and {tensor_named(name)} runs to byte {stop}"
    )


def lfs_pointer(path: str) -> CheckpointError:
    """Return the error for the few lines of text that git has in place of a large file."""
    return CheckpointError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")


@contextlib.contextmanager
def file_errors(doing: str) -> Iterator[None]:
    """Turn an error of the operating system into ours."""
    try:
        yield
    except OSError as error:
        raise PlanError(f"cannot {doing}: {error.strerror or error}") from None
