"""Read what nccl-tests prints: for each run, where its ranks were and how long each size took.

#  Rank  0 Group  0 Pid   1887 on   worker-1 device  0 [0x8d] NVIDIA H100 80GB HBM3
#       size    count    type   redop    root     time   algbw   busbw #wrong     time ...
     1048576   262144   float     sum      -1    58.14   18.04   31.56      0    57.87 ...
"""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from planner.errors import PlanError

_RANK = re.compile(
    r"#\s+Rank\s+([0-9]{1,7})\s.{0,60}?\bon\s+(\S+)\s+device\s+(\S+(?:\s+\[\S+\])?)(.*)"
)
_OTHER_GROUP = re.compile(r"\sGroup\s+[1-9]")
_NAME = re.compile(r"\b([a-z_]{4,20})_perf")
_ROW = re.compile(r"\s*([0-9]{1,15})\s+([0-9]{1,15})\s+([a-z][a-z0-9]*)\s+(.*)")
_TIME = re.compile(r"[0-9]{1,12}(\.[0-9]{1,9})?(e\+[0-9]{2})?")
_KINDS = {
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "alltoall": "all_to_all",
}

Seat = tuple[str, str]  # a rank's host and its device


class Timings(NamedTuple):
    """One run of one collective. A size is as nccl-tests prints it: that of the larger buffer."""

    kind: str
    per_host: tuple[int, ...]  # the number of ranks on each host
    rows: list[tuple[int, float]]  # (bytes, seconds out of place)
    gpu: str = ""


def is_nccl_output(text: str) -> bool:
    """Tell whether a text has the heading of a table of nccl-tests."""
    return "busbw" in text and "out-of-place" in text


def read_timings(text: str) -> list[Timings]:
    """Return the runs of the four collectives in a text. It may have other lines between them."""
    found: list[Timings] = []
    hosts: dict[int, Seat] = {}
    rows: list[list[str]] = []
    name = gpu = ""
    for line in [*text.splitlines(), "# Using devices"]:
        line = line[:400]
        named, rank = _NAME.search(line), _RANK.search(line)
        if rows and (named or rank or "Using devices" in line):
            found += _run(name, hosts, rows, gpu)
            hosts, rows, name = {}, [], ""
        if rank:
            if _OTHER_GROUP.search(line):
                raise PlanError(
                    "a run has several groups, whose times do not say what one link can do; "
                    "run it without NCCL_TESTS_SPLIT"
                )
            hosts[int(rank[1])], gpu = (rank[2], rank[3]), rank[4].strip()
        elif named and "concluded" not in line:
            name = named[1]
        elif row := _ROW.fullmatch(line):
            rows.append([*row.groups()[:3], *row[4].split()])
    if not found:
        raise PlanError(
            "there is no table of all_reduce_perf, all_gather_perf, reduce_scatter_perf or "
            "alltoall_perf on two or more GPUs"
        )
    return found


def _run(name: str, hosts: dict[int, Seat], rows: list[list[str]], gpu: str) -> list[Timings]:
    if not hosts or len(hosts) != max(hosts) + 1:
        raise PlanError(
            "a table of nccl-tests lacks some of the '#  Rank' lines above it, which say where it "
            "ran; give the whole output"
        )
    # The last 8 columns are time, algbw, busbw and errors, out of place and then in place.
    rows = [row for row in rows if len(row) >= 11 and int(row[0]) and _TIME.fullmatch(row[-8])]
    times = [(int(row[0]), seconds) for row in rows if 0 < (seconds := float(row[-8]) / 1e6) < 1e5]
    if not times or len(hosts) < 2:
        return []
    kind = _KINDS.get(name) if name else _kind_from_columns(rows[-1], len(hosts))
    per_host = tuple(Counter(host for host, _ in hosts.values()).values())
    # A launcher that shows each rank one GPU can make them all look alike. That is no fault.
    for (host, device), count in Counter(hosts.values()).items():
        if count > 1 and any(at == host and other != device for at, other in hosts.values()):
            raise PlanError(
                f"{count} ranks ran on device {device} of {host}; if several nodes have that "
                "name, give each its own in the '#  Rank' lines"
            )
    return [] if kind is None else [Timings(kind, per_host, times, gpu)]


def _kind_from_columns(row: list[str], ranks: int) -> str | None:
    """Tell the collective of an older nccl-tests, which does not print its name.

    Only an all_reduce counts its whole buffer, only the reductions have an op, and alltoall does
    not check its result in place. Collectives with a root, and sendrecv, are left out.
    """
    size, count, dtype, *labels = row[:-8]
    if any(label.isdigit() for label in labels):
        return None
    bits = re.search("[0-9]{1,3}", dtype)
    itemsize = int(bits[0]) // 8 if bits else {"half": 2, "double": 8}.get(dtype, 4)
    is_whole = int(size) == int(count) * itemsize
    if any(label not in ("none", "-1") for label in labels):
        return "all_reduce" if is_whole else "reduce_scatter"
    if is_whole:
        return None
    if row[-5] == "N/A":
        raise PlanError(
            f"a table on {ranks} ranks could be of all_gather_perf or of alltoall_perf, as it was "
            "run without checks; put the program's name on a line above its output"
        )
    return "all_to_all" if row[-1] == "N/A" else "all_gather"
