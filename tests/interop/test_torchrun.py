import importlib.util

import pytest

from tests.interop.torchrun import torchrun
from tests.support.conformance import plans

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def passed(printed):
    return {line.split()[1] for line in printed.splitlines() if line.startswith("ok ")}


def test_the_backend_matches_the_oracle_and_the_emulators_bits():
    from tests.interop.on_backend import EDGES

    expected = {name for name, _ in plans(8, 24)} | {edge.__name__ for edge in EDGES}
    assert passed(torchrun(8, "tests.interop.on_backend", 24)) == expected


def test_redistribute_matches_dtensors_values_and_gradients():
    from tests.interop.on_dtensor import CHECKS

    assert passed(torchrun(4, "tests.interop.on_dtensor")) == {c.__name__ for c in CHECKS}


def test_what_fully_shard_and_parallelize_module_make():
    from tests.interop.on_fsdp import CHECKS

    assert passed(torchrun(6, "tests.interop.on_fsdp")) == {c.__name__ for c in CHECKS}
