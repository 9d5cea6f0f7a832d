"""Peak memory and time of `reshard explain` on a small and a large log, beside `grep -c`.

python -m benchmarks.explain [MEGABYTES]
"""

import os
import subprocess
import sys
import time

WARNING = (
    b"W0101 spmd_partitioner.cc:656] [SPMD] Involuntary full rematerialization. The compiler "
    b"cannot go from sharding {devices=[2,1,4]<=[4,2]T(1,0)} to {devices=[1,8,1]<=[8]} efficiently "
    b"for HLO operation %p = f32[8,16,4]{2,1,0} parameter(0). As the last resort, SPMD will "
    b"replicate the tensor and then partition it.\n"
)
BLOCK = ((WARNING + b"I0101 train.py:88] step 1000 loss 2.3456\n" * 240) * 101)[: 10**6]


def measure(command, block, megabytes):
    """Pipe a log in, and return the seconds, the peak MiB and the last line of output."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for _ in range(megabytes):
        process.stdin.write(block)
    process.stdin.close()
    last = process.stdout.read().decode().splitlines()[-1]
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - start, usage.ru_maxrss / 1024, last


def main(large):
    ours = [sys.executable, "-m", "planner", "explain"]
    for name, command, block, size in [
        ("explain", ours, BLOCK, 10),
        ("explain", ours, BLOCK, large),
        ("explain, no line breaks", ours, BLOCK.replace(b"\n", b" "), large),
        ("grep -c", ["grep", "-c", "Involuntary full"], BLOCK, large),
    ]:
        seconds, peak, last = measure(command, block, size)
        print(f"{name:24} {size:5} MB  {seconds:5.1f} s  {peak:4.0f} MiB  {last}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
