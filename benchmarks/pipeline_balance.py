"""Choose pipeline segments by cost, beside dealing the layers evenly.

python -m benchmarks.pipeline_balance
"""

import random
import time

from planner.pipeline import plan_pipeline
from planner.units import table_text


def cases():
    """Yield a name, each layer's cost, pp and vpp."""
    for pp, vpp in ((4, 2), (8, 4), (16, 2)):
        yield "61 layers, heavy ends", [13, 7, 7, *[10] * 57, 26], pp, vpp
    yield "126 layers, heavy ends", [12, *[10] * 124, 22], 16, 4
    rng = random.Random(0)
    for pp, vpp in ((8, 1), (4, 2), (8, 4)):
        yield "80 random costs", [rng.randint(500, 1500) for _ in range(80)], pp, vpp


def main():
    rows = [["model", "pp", "vpp", "seconds", "proven", "to floor", "even split to floor"]]
    for name, costs, pp, vpp in cases():
        began = time.perf_counter()
        best = plan_pipeline(costs=costs, pp=pp, vpp=vpp)
        seconds = time.perf_counter() - began
        even = plan_pipeline([len(costs[stage::pp]) for stage in range(pp)], vpp=vpp).chunks
        loads = [sum(sum(costs[slice(*c.layers)]) for c in even[s::pp]) for s in range(pp)]
        ratios = [f"{max(each) / best.floor_cost:.3f}x" for each in (best.stage_costs, loads)]
        proven = "yes" if best.optimal else "no"
        rows.append([name, str(pp), str(vpp), f"{seconds:.2f}", proven, *ratios])
    print(table_text(rows))


if __name__ == "__main__":
    main()
