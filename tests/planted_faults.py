"""Plant faults in a copy of the source, and check that the quick suite catches each.

python -m tests.planted_faults
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.data import ROOT

FAULTS = {
    "an off-by-one cut": (
        "placements/split.py",
        "np.minimum(index, length % parts)",
        "np.minimum(index, np.maximum(length % parts - (index < parts), 0))",
    ),
    "a swapped group order": (
        "placements/spans.py",
        "for lo, hi in spans:\n        coord",
        "for lo, hi in list(spans)[::-1]:\n        coord",
    ),
    "a swapped shard order": (
        "placements/reading.py",
        "in sorted(cuts))",
        "in sorted(cuts)[::-1])",
    ),
    "a skipped reduction": (
        "planner/backends/numpy_arrays.py",
        "in operands[1:]:",
        "in operands[1:3]:",
    ),
    "a miscounted step": (
        "planner/search/even/pricing.py",
        "kind.even_traffic(shard, members)",
        "kind.even_traffic(shard, members + 1)",
    ),
    "ops reordered": (
        "placements/reductions.py",
        "return op == earlier or (",
        "return True or (",
    ),
    "a wrong fill": ("planner/program/fills.py", "fill = role.op", "pass"),
    "a floor too high": (
        "planner/cost/floor.py",
        "addends + replicas - 2",
        "addends + replicas - 1",
    ),
    "gate and up swapped in a stack": (
        "planner/model/families/shipped.py",
        "in enumerate(parts)",
        "in enumerate(parts[::-1])",
    ),
    "a chunk read from the wrong place": (
        "planner/checkpoint/chunks/pieces.py",
        "chunk.offset + first * itemsize",
        "chunk.offset + first",
    ),
}
CORE_TESTS = ["tests/algebra", "tests/planning/test_values.py", "tests/planning/test_properties.py"]


def caught_by(file, old, new):
    """Return the first test that fails with the fault in place, or None."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("placements", "planner", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        text = Path(folder, file).read_text()
        assert text.count(old) == 1, f"{file} no longer has one {old!r}"
        Path(folder, file).write_text(text.replace(old, new))
        is_core = not file.startswith(("planner/model", "planner/checkpoint"))
        first = CORE_TESTS if is_core else ["tests/checkpoint/test_every_input.py"]
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *first]
        out = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    return next((line.split()[1] for line in out.splitlines() if line.startswith("FAILED")), None)


if __name__ == "__main__":
    missed = 0
    for fault in sys.argv[1:] or FAULTS:
        test = caught_by(*FAULTS[fault])
        missed += test is None
        print(f"{fault}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(bool(missed))
