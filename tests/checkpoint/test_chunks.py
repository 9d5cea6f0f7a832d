"""Any region is read from chunks at any strides, and chunks that do not tile are refused."""

import itertools
import os
import random

import numpy as np
import pytest

from planner.checkpoint import CheckpointError
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.coverage import check_complete, faults
from planner.checkpoint.chunks.reading import Buffers
from planner.checkpoint.chunks.slabs import bits
from planner.checkpoint.chunks.source import Source


def tiles(rng, box):
    """Cut a box in two, again and again, so that the parts form no grid."""
    wide = [dim for dim, (low, high) in enumerate(box) if high - low > 1]
    if not wide or rng.random() < 0.25:
        return [box]
    low, high = box[dim := rng.choice(wide)]
    cut = rng.randrange(low + 1, high)
    halves = [(*box[:dim], run, *box[dim + 1 :]) for run in ((low, cut), (cut, high))]
    return [tile for half in halves for tile in tiles(rng, half)]


def stored(tmp_path, rng, whole, boxes):
    """Put each box in one file, as a window of a larger array with its dims in any order."""
    data, chunks = b"", []
    for box in boxes:
        part = whole[(*(slice(*run) for run in box), ...)]
        order, step = rng.sample(range(part.ndim), part.ndim), rng.choice([1, 1, 2])
        room = np.zeros([part.shape[dim] * step + rng.choice([0, 0, 1]) for dim in order], "i4")
        view = room.transpose(np.argsort(order))[
            (*(slice(0, n * step, step) for n in part.shape), ...)
        ]
        view[...] = part
        chunks.append(
            (len(data), [low for low, _ in box], part.shape, [s // 4 for s in view.strides])
        )
        data += room.tobytes()
    (path := tmp_path / "data").write_bytes(data)
    contents = Contents(Budget())
    contents.add_tensor("w", "I32", whole.shape)
    for chunk in chunks:
        contents.add_box("w", contents.add_file(str(path)), *chunk)
    return contents


def random_tensor(rng):
    shape = [rng.randint(1, 7) for _ in range(rng.randint(0, 3))]
    whole = np.arange(1, 1 + np.prod(shape, dtype=int), dtype="i4").reshape(shape)
    return whole, tiles(rng, tuple((0, length) for length in shape))


def test_any_region_is_read_from_any_chunks(tmp_path):
    for rng in map(random.Random, range(150)):
        whole, boxes = random_tensor(rng)
        check_complete(contents := stored(tmp_path, rng, whole, boxes + boxes[:2]))
        source = Source(contents)
        source.buffers = Buffers(rng.choice([16, 64, 2**20]), rng.choice([1, 12, 512]))
        picks = [sorted(rng.sample(range(n), rng.randint(1, n))) for n in whole.shape]
        region = tuple(tuple((at, at + 1) for at in on_dim) for on_dim in picks)
        for wanted, expected in (
            (region, whole[np.ix_(*picks)]),
            (tuple(((0, n),) for n in whole.shape), whole),
        ):
            source.reader("w", rng.randrange(3)).read(wanted, bits(out := np.empty_like(expected)))
            assert np.array_equal(out, expected)
        source.reader("w").finish(untouched=True)  # the copies agree, whatever their strides
        source.inputs.close()


def test_the_first_element_that_is_not_held_once_is_named(tmp_path):
    verdicts = set()
    for rng in map(random.Random, range(200)):
        whole, boxes = random_tensor(rng)
        others = tiles(rng, tuple((0, length) for length in whole.shape))
        boxes = (
            rng.sample(boxes, max(len(boxes) - rng.randint(0, 1), 1)) + others[: rng.randint(0, 1)]
        )
        counts = np.zeros(whole.shape, int)
        for box in set(boxes):
            counts[(*(slice(*run) for run in box), ...)] += 1
        wrong = [at for at in itertools.product(*map(range, whole.shape)) if counts[at] != 1]
        found = faults(stored(tmp_path, rng, whole, boxes))
        verdicts.add(verdict := ("overlap" if counts[wrong[0]] else "gap") if wrong else "")
        assert len(found) == bool(wrong)
        assert not wrong or (verdict in found[0] and f"element {list(wrong[0])}" in found[0])
    assert verdicts == {"", "gap", "overlap"}


@pytest.mark.parametrize(
    ("start", "offset", "strides", "words"),
    [
        ((2, 0), 36, None, "truncated"),
        ((2, 0), -4, None, "negative"),
        ((2, 0), 32, (5, 1), "truncated"),
        ((2, 0), 32, (-4, 1), "negative"),
        ((3, 0), 32, None, "outside"),
        ((2**63 - 1, 0), 32, None, "outside"),
    ],
)
def test_a_chunk_must_lie_in_its_file_and_its_tensor(tmp_path, start, offset, strides, words):
    (path := tmp_path / "data").write_bytes(bytes(64))
    contents = Contents(Budget())
    contents.add_tensor("w", "I32", (4, 4))
    contents.add_box("w", file := contents.add_file(str(path)), 0, (0, 0), (2, 4))
    contents.add_box("w", file, offset, start, (2, 4), strides)
    with pytest.raises(CheckpointError, match=words):
        check_complete(contents)


def test_copies_are_compared_in_whatever_order_they_are_read(tmp_path):
    whole, box = np.arange(12, dtype="i4").reshape(3, 4), ((0, 3), (0, 4))
    source = Source(stored(tmp_path, random.Random(0), whole, [box, box]))
    with open(tmp_path / "data", "r+b") as file:
        os.pwrite(file.fileno(), b"\xff", 0)
    reader = source.reader("w")
    reader.read((((0, 3),), ((2, 4),)), np.empty((3, 2), "u4"))
    with pytest.raises(CheckpointError, match="replicas of tensor 'w' disagree"):
        reader.finish()
    source.inputs.close()
