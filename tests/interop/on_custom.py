"""On 4 ranks: custom collectives on TorchBackend."""

import torch
import torch.distributed as dist

from planner.backends import TorchBackend
from tests.interop.torchrun import world
from tests.support.custom import check_on_ranks


def gather(tensor):
    everyone = [None] * 4
    dist.all_gather_object(everyone, tensor.numpy())
    return everyone


with world():
    check_on_ranks(lambda collectives: TorchBackend(collectives=collectives), gather, torch.tensor)
