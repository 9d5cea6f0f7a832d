"""On trainer rank 0: check what an engine's workers ask for, and share out the work."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from planner.errors import PlanError
from planner.interop.torch.weights.trainer import TrainerWeights
from planner.interop.vllm.needs import Needs
from planner.model.casts import is_quantised
from planner.model.families import ModelConfig
from planner.model.live.shares import Share
from planner.model.names import has_row_for_each_token
from planner.model.pieces import StoredArray

# A loader pads or trims a tensor of another size without a word, and skips layers that it lacks.
_SIZES = re.compile(
    r"((hidden|intermediate|vocab)_size|head_dim|lora_rank|^(num|n)_\w*(layers|heads|experts))$"
)
_QUANTISE_ON_LOAD = "start vLLM on the unquantised model with --quantization fp8, or the like"
_ROUND_BYTES = 2**22  # for each peer. A round this small is cast while it is still in the cache
_MOST_ROUNDS = 1024


def check_sizes(ours: ModelConfig, theirs: ModelConfig) -> None:
    """Refuse an engine whose config has other sizes than the trainer's."""
    for key in filter(_SIZES.search, sorted(ours.keys() & theirs.keys())):
        is_comparable = type(ours[key]) is type(theirs[key]) is int and "nextn" not in key
        if is_comparable and ours[key] != theirs[key]:
            raise PlanError(f"{key} is {ours[key]} in the trainer and {theirs[key]} in the engine")


def check_needs(trainer: TrainerWeights, needs: Mapping[int, Needs], theirs: ModelConfig) -> None:
    """Refuse an engine that would not end up with just the trainer's model."""
    taken = set()
    for own in needs.values():
        for array in own.arrays:
            for piece in array.pieces:
                taken.add(tensor := trainer.ties.get(piece.tensor, piece.tensor))
                if is_quantised(array.dtype) and trainer.specs[tensor][1] != array.dtype:
                    raise PlanError(
                        f"the engine loads {tensor!r} as {array.dtype}, from a checkpoint that is "
                        f"quantised already; {_QUANTISE_ON_LOAD}"
                    )
        if own.unfilled:
            advice = f"; {_QUANTISE_ON_LOAD}" if "quantization_config" in theirs else ""
            raise PlanError(
                f"nothing in the trainer fills the engine's {own.unfilled[0]!r}, so that would "
                f"keep its old values{advice}"
            )
        if own.with_gaps and not trainer.is_known:
            raise PlanError(
                f"the trainer fills only a part of the engine's {own.with_gaps[0]!r}. If the rest "
                "is padding, pass a config that shows the trainer's model to be complete"
            )
    for name in sorted(trainer.specs.keys() - taken):
        module, _, kind = name.rpartition(".")
        if kind == "bias" and f"{module}.weight" in taken:
            raise PlanError(f"the engine has no place for {name!r}; give it the trainer's config")
    for name in filter(has_row_for_each_token, trainer.specs.keys() - taken):
        if not trainer.is_known or name in trainer.family_names:
            raise PlanError(
                f"the engine does not load the trainer's {name!r}, as if it were tied; give both "
                "the same tie_word_embeddings"
            )


def size_of(arrays: Sequence[StoredArray]) -> int:
    """Return the bytes of some arrays."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def shares_of(
    trainer: TrainerWeights, needs: Mapping[int, Needs], batch_bytes: int | None
) -> list[dict[int, Share]]:
    """Return each rank's share of each batch. Without `batch_bytes`, there is one."""
    found = []
    for names in _batches(list(needs.values()), batch_bytes):
        batch = {
            rank: [it for it in own.arrays if it.name in names and it.pieces]
            for rank, own in needs.items()
        }
        if any(batch.values()):
            found.append(trainer.holdings.shares(batch))
    return found


def _batches(needs: Sequence[Needs], batch_bytes: int | None) -> Iterator[set[str]]:
    """Yield the names of the arrays that move together, in the order that the workers want them.

    Each name is in one batch for all workers, so that none waits for another to reach a layer.
    """
    sizes = {name: 0 for own in needs for name in own.for_loader}
    for array in (array for own in needs for array in own.arrays):
        sizes[array.name] = max(sizes.get(array.name, 0), size_of([array]))
    names, total = set[str](), 0
    for name, size in sizes.items():
        if names and batch_bytes is not None and total + size > batch_bytes:
            yield names
            names, total = set(), 0
        names.add(name)
        total += size
    yield names


def round_bytes(needs: Mapping[int, Needs], trainers: int, max_scratch: int) -> int:
    """Return the most bytes that a rank is to send and receive in one round."""
    total = sum(size_of(own.arrays) for own in needs.values())
    busiest = total // min(trainers, len(needs))
    return min(max_scratch, max(_ROUND_BYTES * max(trainers, len(needs)), busiest // _MOST_ROUNDS))
