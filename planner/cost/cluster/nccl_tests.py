"""Read what nccl-tests prints: for each run, where its ranks were and how long each size took.

#  Rank  0 Group  0 Pid   1887 on   worker-1 device  0 [0x8d] NVIDIA H100 80GB HBM3
#       size    count    type   redop    root     time   algbw   busbw #wrong     time ...
     1048576   262144   float     sum      -1    58.14   18.04   31.56      0    57.87 ...
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from placements.errors import brief
from placements.limits import MAX_RANKS
from planner.cost.cluster.hosts import RankLine, ranks_on_hosts
from planner.errors import PlanError

# A launcher may put anything before a line, and pasting into Markdown can lose the leading #.
_RANK = re.compile(
    r"(?:(?:#|^)\s{0,20}|(?=Rank\s+[0-9]+\s+(?:Group|Pid)\s))Rank\s+(?P<rank>[0-9]{1,7})\s.{0,60}?"
    r"\bon\s+(?P<host>\S+)\s+device\s+(?P<device>[0-9]{1,9})(?:\s+(?P<bus>\[\S+\]))?(?P<gpu>.*)"
)
_LEFT_OUT = re.compile(
    r"\.\s?\.|[\u2026\u22ee\u3002]|snip|omit|trunc|elid|skip|\b(?:more|cut|etc)\b", re.IGNORECASE
)
_OTHER_GROUP = re.compile(r"\sGroup\s+[1-9]")
_STATED = re.compile(r"Collective test starting: (\S+)")
_PROGRAM = re.compile(
    r"(all_gather|reduce_scatter|all_reduce|alltoallv?|sendrecv|hypercube|broadcast|reduce"
    r"|scatter|gather)_perf"
)
_ROW = re.compile(
    r"(?<![\w.,])([0-9]{1,15})\s++([0-9]{1,15})\s++"
    r"(half|float|double|char|int|(?:u?int|b?float|bf|fp?)[0-9]\w*)\b(.*)"
)
# NCCL's own lines begin host:pid:thread [gpu]
_LOG = re.compile(r":[0-9]+:[0-9]+ \[[0-9]+\] (?=(?:\S+ ){0,2}NCCL )")
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]{1,9})?(e\+[0-9]{2})?")
# A later part of a row: a time and two bandwidths, which have two places, and then the errors.
_TIMES = re.compile(rf"(?<!\S){_NUMBER.pattern}(?:\s++[0-9]++\.[0-9]{{2}}){{2}}\s++(?![0-9]++\.).*")
_RANK_LABEL = re.compile(r"\[[0-9,]+\]:?")  # mpiexec -l labels each part of a row
_ROUNDING = 0.00501  # the most that a printed bandwidth is off by
_KINDS = {
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_reduce": "all_reduce",
    "alltoall": "all_to_all",
}


class Timings(NamedTuple):
    """One run of one collective. A size is as nccl-tests prints it: that of the larger buffer."""

    kind: str
    per_host: tuple[int, ...]  # the number of ranks on each host
    rows: list[tuple[int, float]]  # (bytes, seconds out of place)
    gpu: str = ""


class _Row(NamedTuple):
    size: int
    counted: int  # the bytes of the count column: those of the whole buffer, or of one rank's part
    reduces: bool
    root: str  # empty in older versions, if the collective has none
    cells: list[str]  # time, algbw, busbw and errors, out of place and then in place

    @property
    def microseconds(self) -> float:
        return float(self.cells[0])

    @property
    def algbw(self) -> float:
        return float(self.cells[1])

    @property
    def busbw(self) -> float:
        return float(self.cells[2])

    @property
    def is_whole(self) -> bool:
        """Whether the count is that of the whole buffer."""
        return self.counted == self.size


@dataclass
class _Run:
    """What one run printed."""

    stated: str = ""  # the program's name, as newer versions print it
    mentioned: str = ""  # the last name above the table, perhaps in a command line
    rank_lines: dict[int, RankLine] = field(default_factory=dict)
    ends_in_dots: bool = False  # whether a mark such as "..." follows the last Rank line
    gpu: str = ""
    columns: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


def is_nccl_output(text: str) -> bool:
    """Tell whether a text has the heading of a table of nccl-tests."""
    return "busbw" in text and "out-of-place" in text


def read_timings(text: str, gpus: int | None = None) -> list[Timings]:
    """Return the runs of the four collectives in a text. It may have other lines between them.

    `gpus` is the number of GPUs in a host, if that is known.
    """
    found, unused = [], set()
    for run in _runs(text):
        if not (rows := _rows(run)):
            unused.add("a run with no times")
        elif not any(row.busbw for row in rows) and list(run.rank_lines) == [0]:
            unused.add("a run on one GPU")
        elif (program := run.stated or _program(run, rows)) not in _KINDS:
            unused.add(f"a run of {program}")
        else:
            per_host = ranks_on_hosts(
                run.rank_lines, _counts(program, rows), run.ends_in_dots, gpus
            )
            times = [(row.size, row.microseconds / 1e6) for row in rows]
            if per_host == (1,):
                unused.add("a run on one GPU")
            else:
                found.append(Timings(_KINDS[program], per_host, times, run.gpu))
    others = ", ".join(sorted(unused))
    if not found:
        raise PlanError(
            "there is no table of all_reduce_perf, all_gather_perf, reduce_scatter_perf or "
            f"alltoall_perf on two or more GPUs{f', only {others}' if others else ''}"
        )
    if others:
        warnings.warn(f"left out of the fit: {others}", stacklevel=2)
    return found


def _runs(text: str) -> Iterator[_Run]:
    """Cut a text into runs. One that failed before its table leaves nothing to the next."""
    run = _Run()
    stated = mentioned = ""  # the names of programs seen since the last heading; see `_Run`
    begun = ""  # the first part of a row that NCCL's log broke into
    for whole in text.splitlines():
        line = whole[:1000]
        log = _LOG.search(line)
        if log:
            line = _without_host(line[: log.start()], run)
        if begun and (times := _TIMES.search(line)):
            line, begun = f"{begun} {times[0]}", ""
        if log:
            # A row is printed in three parts, and NCCL's log can land between them:
            #   "8 2 float sum -1node-0:7:7 [0] NCCL INFO ..." and then "45.46 0.00 ..."
            if (row := _row(line, run.columns)) and len(row.cells) >= 8:
                run.lines.append(line)
            elif _ROW.search(line):
                begun = line
            continue
        if begun and line.strip():  # the rest of that row never came
            run.lines.append(begun)
            begun = ""
        rank = _RANK.search(line)
        if "Using devices" in line or (rank and run.lines):
            if run.lines:
                yield run
            run, stated, mentioned = _Run(stated, mentioned), "", ""
        if rank:
            _add_rank(run, rank)
        elif name := _STATED.search(line):
            stated = known[1] if (known := _PROGRAM.search(name[1])) else name[1]
        elif (name := _PROGRAM.search(line)) and "concluded" not in line:
            mentioned = name[1]
        elif "algbw" in line and "busbw" in line:
            if run.lines:  # a further table, with no ranks above it
                yield run
                run = _Run()
            run.columns = line.split()
            run.stated, run.mentioned = run.stated or stated, run.mentioned or mentioned
            stated = mentioned = ""
        elif run.columns and _ROW.search(line):
            run.lines.append(line)
        elif not run.columns and _LEFT_OUT.search(line[-40:]):
            run.ends_in_dots = True
    if run.lines:
        yield run


def _without_host(start: str, run: _Run) -> str:
    """Cut the name of a host, with which a line of NCCL's log begins, off the end of a text."""
    if not _ROW.search(start) and not _TIMES.search(start):
        return ""
    hosts = [line.host for line in run.rank_lines.values() if start.endswith(line.host)]
    if hosts:
        return start.removesuffix(max(hosts, key=len))
    return re.sub(r"(?:(?<=N/A)|(?<=[0-9 ])(?!N/A|e[+-][0-9]))[A-Za-z]\S*$", "", start)


def _add_rank(run: _Run, rank: re.Match[str]) -> None:
    if _OTHER_GROUP.search(rank[0]):
        raise PlanError(
            "a run has several groups, whose times do not say what one link can do; "
            "run it without NCCL_TESTS_SPLIT"
        )
    if int(rank["rank"]) in run.rank_lines:
        raise PlanError(
            f"a run has rank {rank['rank']} twice, so each process ran a test of its own; build "
            "nccl-tests with MPI=1, against the MPI that launches it"
        )
    run.rank_lines[int(rank["rank"])] = RankLine(
        rank["host"], int(rank["device"]), rank["bus"] or ""
    )
    run.gpu, run.ends_in_dots = rank["gpu"].strip(), False


def _counts(program: str, rows: list[_Row]) -> range:
    """Return the numbers of ranks that a table's figures allow.

    An all_reduce's busbw is its algbw times 2(n - 1)/n, and both are rounded to two places. The
    other programs count one rank's part of the size.
    """
    unknown = range(1, MAX_RANKS + 1)
    if program != "all_reduce":
        row = max(rows, key=lambda row: row.size)
        if row.is_whole or not row.counted:
            return unknown
        ranks = round(row.size / row.counted)
        return range(ranks, ranks + 1)
    rates = [(row.algbw, row.busbw) for row in rows]
    low = max((bus - _ROUNDING) / (own + _ROUNDING) for own, bus in rates)
    high = min(((bus + _ROUNDING) / (own - _ROUNDING) for own, bus in rates if own), default=2)
    if low >= 2 or high < max(low, 0):
        return unknown
    most = math.floor(2 / (2 - high)) if high < 2 else MAX_RANKS
    return range(math.ceil(2 / (2 - low)), most + 1) or unknown


def _rows(run: _Run) -> list[_Row]:
    """Return the rows that moved any bytes."""
    if "cputime" in run.columns:
        raise PlanError("a table has the CPU's time to launch each call; run it without -C 1")
    if "res" in run.columns:
        raise PlanError("a table is from a version of 2018, with times in ms; run a later one")
    rows = [_row(line, run.columns) for line in run.lines]
    if damaged := [" ".join(line.split()) for line, row in zip(run.lines, rows) if row is None]:
        warnings.warn(
            f"{len(damaged)} of a table's {len(rows)} rows cannot be read and are left out, such "
            f"as {brief(damaged[0])}",
            stacklevel=2,
        )
    return [row for row in rows if row and row.size and 0 < row.microseconds < 1e11]


def _row(line: str, columns: list[str]) -> _Row | None:
    """Read from the left, since options add columns on the right, such as a timestamp."""
    if not (found := _ROW.search(line)):
        return None
    size, count, dtype = int(found[1]), int(found[2]), found[3]
    cells = _RANK_LABEL.sub(" ", found[4]).split()
    op = cells.pop(0) if cells and cells[0].isalpha() else "none"
    root = cells.pop(0) if cells and "root" in columns else ""
    if len(cells) < 4 or not all(_NUMBER.fullmatch(cell) for cell in cells[:3]):
        return None
    bits = re.search("[0-9]{1,3}", dtype)
    itemsize = int(bits[0]) // 8 if bits else {"half": 2, "double": 8}.get(dtype, 4)
    return _Row(size, count * itemsize, op != "none", root, cells)


def _program(run: _Run, rows: list[_Row]) -> str:
    """Tell the program of an older nccl-tests, which does not print its name.

                        counts the whole buffer    has an op           checks in place
        all_reduce      yes                        yes                 yes
        sendrecv        yes                        in later versions   no
        reduce_scatter  no                         yes                 yes
        all_gather      no                         no                  yes
        alltoall        no                         no                  no

    A name above the table may be left from another run, so it only settles what these leave open.
    """
    row = max(rows, key=lambda row: (len(row.cells) >= 8, row.size))
    if row.root.isdigit():
        return "a collective with a root"
    if row.is_whole and not row.reduces:
        return "sendrecv"
    if not row.is_whole and row.reduces:
        return "reduce_scatter"
    if not row.is_whole and run.mentioned in ("hypercube", "alltoallv"):
        return run.mentioned
    both, once = ("all_reduce", "sendrecv") if row.is_whole else ("all_gather", "alltoall")
    if row.cells[3] != "N/A" and len(row.cells) >= 8:
        return once if "N/A" in row.cells[4:] else both
    if row.is_whole and (not row.root or row.cells[1] != row.cells[2]):
        return both  # a sendrecv with an op has a root too, and its busbw is its algbw
    if run.mentioned in (both, once):
        return run.mentioned
    raise PlanError(
        f"a table could be of {both}_perf or of {once}_perf, as it was run without checks; "
        "put the program's name on a line above its output"
    )
