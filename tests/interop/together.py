"""What all the ranks of a test do together."""

import contextlib
import tempfile

import torch.distributed as dist

from planner import PlanError


def refused(make, *words):
    """Check that every rank gets the same error, with these words in it."""
    try:
        make()
        text = "no error"
    except PlanError as error:
        text = str(error)
    dist.all_gather_object(texts := [None] * dist.get_world_size(), text)
    assert texts == [text] * len(texts) and all(word in text for word in words), texts


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        yield folder[0]
        dist.barrier()
