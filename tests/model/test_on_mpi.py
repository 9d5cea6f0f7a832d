import pytest

from tests.support.launch import launch


@pytest.mark.thorough
def test_model_plans_on_four_real_ranks():
    assert launch(4, "tests.model.on_mpi").split() == ["passed", "0", "1", "2", "3"]
