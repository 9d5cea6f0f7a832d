"""The conformance suite: one script for both backends, on 4 ranks, checked against numpy.

Rank 0 prints a line for each case, with a digest of the bits that every rank got.
Arguments: [RANDOM_CASES].
"""

import hashlib
import sys

import numpy as np

import planner.spmd as dist
from tests.spmd import (
    cases_collectives,
    cases_custom,
    cases_errors,
    cases_groups,
    cases_ops,
    cases_tensors,
)
from tests.spmd.kit import SETTINGS

MODULES = (cases_groups, cases_collectives, cases_tensors, cases_ops, cases_custom, cases_errors)
CASES = {
    name[5:]: case
    for module in MODULES
    for name, case in vars(module).items()
    if name.startswith("case_")
}


def main(random_cases=20):
    SETTINGS["random_cases"] = random_cases
    rank = dist.get_rank()
    assert not dist.is_initialized()
    dist.init_parallel_env()
    for name, case in CASES.items():
        digest = hashlib.sha256()
        for result in case(rank) or ():
            if isinstance(result, np.ndarray) and result.dtype.char in "gG":
                result = result.astype(complex)  # long doubles have padding bytes
            digest.update(result.tobytes() if hasattr(result, "tobytes") else str(result).encode())
        digests = []
        dist.gather(np.frombuffer(digest.digest()[:6], np.uint8), digests)
        if rank == 0:
            print("ok", name, np.concatenate(digests).tobytes().hex())
    if rank == 0:
        print("backend", dist.get_backend())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
