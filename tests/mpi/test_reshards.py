from tests.support import data
from tests.support.launch import launch


def test_field_cases_and_random_reshards_match_the_oracle_and_the_emulators_bits():
    passed = {line.split()[1] for line in launch(8, "tests.mpi.reshards", 60).splitlines()}
    small = {
        case["id"]
        for case in data.load("field_cases")["cases"]
        if all(max(layout.mesh.process_ids) < 8 for layout in data.field_pair(case))
    }
    assert len(small) > 25
    assert passed == small | {f"seed-{seed}" for seed in range(60)}
