"""Plan the jobs on stdin, a line of JSON each, and answer with the CPU seconds and the costs.

`beside_release.py` runs this file once with each version of the packages on its path.
"""

import json
import signal
import sys
import time

from caches import forget  # the file beside this one, whichever tree has the packages

import planner
from placements import parse_layout


def costs(srcs: list, dsts: list, topology: planner.Topology | None) -> list[float]:
    if len(srcs) > 1 and hasattr(planner, "cost_matrix"):
        return planner.cost_matrix(srcs, dsts, topology=topology).ravel().tolist()
    plans = [planner.plan_reshard(src, dst, topology=topology) for src in srcs for dst in dsts]
    figures = [(p.estimated_seconds, p.traffic_bytes, p.floor_bytes) for p in plans]
    return [seconds or traffic for seconds, traffic, _ in figures]


def give_up(*_: object) -> None:
    raise TimeoutError


signal.signal(signal.SIGPROF, give_up)
for line in sys.stdin:
    job = json.loads(line)
    topology = planner.Topology.preset("h100") if job["h100"] else None
    srcs, dsts = (
        [
            parse_layout(text, mesh=job["mesh"], shape=job["shape"], dtype=job["dtype"])
            for text in side
        ]
        for side in (job["srcs"], job["dsts"])
    )
    if job["cold"]:
        forget()
    if patience := job.get("patience"):  # the timer makes the clock coarser, so it is not always on
        signal.setitimer(signal.ITIMER_PROF, patience)
    start = time.process_time()
    try:
        found = costs(srcs, dsts, topology)
        answer = [time.process_time() - start, found]
        signal.setitimer(signal.ITIMER_PROF, 0)
    except TimeoutError:
        answer = [patience, []]
        forget()
    print(json.dumps(answer), flush=True)
