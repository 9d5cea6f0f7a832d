"""Plans on 4 ranks under limits on scratch, and a measure of what they allocate."""

import math
import tracemalloc

import numpy as np

from placements import parse_layout
from planner import plan_reshard

SHAPE = (1024, 4096)
INDEX_BYTES = 128 * 1024  # one rank's Python objects, and the interpreter's free lists of them
ROUTING_BYTES = 8 * 1024  # the small arrays, with an entry for each rank, that say who sends what

PAIRS = [  # mesh, source, target mesh, target, dtype, and whether to go down to 1/64 of a shard
    ("x=4", "S0", "x=4", "S1", "float32", True),
    ("x=4", "P", "x=4", "R", "int8", False),
    ("x=2", "P", "x=2", "S0", "float32", True),
    ("x=2,y=2", "S0,P", "x=2,y=2", "R,S1", "bfloat16", False),
    ("x=4", "P(max)", "x=4", "S1", "int16", False),
    ("x=2,y=2", "S0,S1", "x=2,y=2", "P,_S(0,3)", "float32", False),
    ("x=3", "S1", "x=2@2,3", "S0", "float32", False),
]


def plans():
    """Yield (name, plan) with no limit, and with limits that are a fraction of a shard."""
    for mesh, src, to, dst, dtype, finest in PAIRS:
        ends = [
            parse_layout(text, mesh=on, shape=SHAPE, dtype=dtype)
            for text, on in ((src, mesh), (dst, to))
        ]
        yield f"{src} to {dst}", plan_reshard(*ends)
        shard = math.prod(ends[0].local_shape(0)) * ends[0].dtype.itemsize
        fraction = 64 if finest else 4
        plan = plan_reshard(*ends, max_scratch=shard // fraction)
        assert plan.scratch_bytes <= shard // fraction and plan.rounds > 1
        yield f"{src} to {dst} in 1/{fraction}", plan


class Peak:
    """After the `with`: `bytes` is the most allocated at once, and `arrays` what arrays kept."""

    def __enter__(self):
        tracemalloc.start()
        return self

    def __exit__(self, *error):
        self.bytes = tracemalloc.get_traced_memory()[1]
        traces = tracemalloc.take_snapshot().traces
        self.arrays = sum(t.size for t in traces if t.domain == np.lib.tracemalloc_domain)
        tracemalloc.stop()
