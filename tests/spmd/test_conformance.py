"""The one conformance suite, on both backends."""

import os

import pytest

import planner.spmd as dist
from tests.spmd import conformance
from tests.support.launch import launch

RANDOM_CASES = int(os.environ.get("RESHARD_TEST_SPMD_CASES", 12))


def digests(output, backend):
    *lines, last = output.splitlines()
    assert last == f"backend {backend}"
    return dict(line.split()[1:] for line in lines)


@pytest.mark.thorough
def test_both_backends_pass_every_case_with_the_same_bits(tmp_path):
    try:
        dist.spawn(conformance.main, [RANDOM_CASES], 4, log_dir=tmp_path)
    except dist.RankError as error:
        pytest.fail(str(error), pytrace=False)
    emulated = digests((tmp_path / "rank-00000.log").read_text(), "emulator")
    assert list(emulated) == list(conformance.CASES)
    assert digests(launch(4, "tests.spmd.conformance", RANDOM_CASES), "mpi") == emulated
