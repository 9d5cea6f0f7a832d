import pytest

from tests.support.launch import launch


@pytest.mark.thorough
def test_mistakes_neither_hang_nor_damage_anything():
    lines = launch(4, "tests.mpi.guards").splitlines()
    assert len(lines) == 29 and all(line.startswith("ok ") for line in lines)
