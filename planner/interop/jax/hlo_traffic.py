"""The bytes that a rank sends in a compiled module, priced as fairly to XLA as we know how.

XLA's CPU compiler lacks passes that its accelerator compilers have, so its text overstates what
they would move. Three things are therefore allowed for:

- an all-reduce whose result is only sliced counts as a reduce-scatter;
- all-reduces whose results are only added together count as one;
- a 16-bit or 8-bit collective that the CPU widens to float32 counts at its own width.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from planner.errors import PlanError
from planner.graph.prices import shards_sent
from planner.interop.jax.hlo_module import HloOp, Module, Scope
from planner.interop.jax.places import Place, innermost

_KINDS = {
    "all-gather": "all_gather",
    "all-reduce": "all_reduce",
    "all-to-all": "all_to_all",
    "reduce-scatter": "reduce_scatter",
    "collective-permute": "permute",
}
_REARRANGING = ("bitcast", "copy", "reshape", "transpose")
_ARITHMETIC = """abs add and clamp compare convert divide maximum minimum multiply negate not or
    remainder select shift-left shift-right-arithmetic shift-right-logical subtract xor"""
_ONE_FLOP_EACH = frozenset(_ARITHMETIC.split())


class Collective(NamedTuple):
    """One array's part in a collective. `nbytes` is what a rank sends, over all its repeats."""

    kind: str
    members: int
    tensor: str
    nbytes: float
    place: Place | None


class Flow(NamedTuple):
    """A loop of unknown length with the Work of one trip, or a `cond` with that of each branch."""

    is_loop: bool
    place: Place | None
    bodies: tuple[Work, ...]


class Work(NamedTuple):
    """What a rank always does in some code, and the `flows` there, which depend on the data."""

    traffic_bytes: int = 0
    matmul_flops: int = 0
    flops: int = 0
    flows: tuple[Flow, ...] = ()


class Traffic:
    """The collectives of a module's text, and its arithmetic on one rank.

    The totals count one trip of a loop of unknown length, and every branch of a `cond`.
    """

    def __init__(self, text: str) -> None:
        self._module = module = Module(text)
        self._sums: set[tuple[HloOp, str]] = set()
        self._sent = {op: self._priced(op) for op in module.instructions if op.opcode in _KINDS}
        self.collectives = list(self._sent.values())
        self.nbytes = round(sum(collective.nbytes for collective in self.collectives))
        self.matmul_flops = sum(op.repeats * _matmul_flops(op) for op in module.instructions)
        # What loops do after their first trip, which XLA's own count of flops leaves out.
        self.repeated_flops = sum(
            (op.repeats - 1) * _flops(op) for op in module.instructions if op.repeats > 1
        )

    def work(self) -> Work:
        """Return the figures apart for each loop of unknown length and each branch."""
        return self._work_in(self._module.entry)

    def _work_in(self, scope: Scope) -> Work:
        ops = scope.instructions
        return Work(
            round(sum(self._sent[op].nbytes for op in ops if op in self._sent)),
            sum(op.repeats * _matmul_flops(op) for op in ops),
            sum(op.repeats * _flops(op) for op in ops),
            tuple(
                Flow(op.opcode == "while", self._place(op), tuple(map(self._work_in, bodies)))
                for op, bodies in scope.flows
            ),
        )

    def _place(self, op: HloOp) -> Place | None:
        frames = [Place(*frame) for frame in self._module.frames(op)]
        return None if (at := innermost(frame.file for frame in frames)) is None else frames[at]

    def _priced(self, op: HloOp) -> Collective:
        kind, members = _KINDS[op.opcode], self._members(op)
        shard = float(op.operands[0].elements) * op.repeats * _bits_as_written(op) / 8
        nbytes = shard * shards_sent(kind, members) if members > 1 else 0.0
        if kind == "all_reduce":
            key = (_sum_it_ends_in(op), _groups(op))
            if key in self._sums:
                nbytes = 0.0
            elif _is_only_sliced(op):
                kind, nbytes = "reduce_scatter", nbytes / 2
            self._sums.add(key)
        return Collective(kind, members, f"{op.dtype}{list(op.shape)}", nbytes, self._place(op))

    def _members(self, op: HloOp) -> int:
        """Return the size of a group. For a permute it is 2, or 1 if every rank keeps its own."""
        if op.opcode == "collective-permute":
            pairs = re.findall(r"\{(\d+),(\d+)\}", op.attributes)
            return 2 if any(sender != receiver for sender, receiver in pairs) else 1
        groups = _groups(op)
        if match := re.match(r"\[\d+,(\d+)\]<=", groups):
            return int(match[1])
        if match := re.match(r"\{\{([\d,]+)\}", groups):
            return match[1].count(",") + 1
        if match := re.match(r"mesh\[(.*?)\].*\{(.*?)\}$", groups):
            sizes = dict(re.findall(r"'(.*?)'=(\d+)", match[1]))
            parts = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", match[2])
            return math.prod(int(part or sizes[axis]) for axis, part in parts)
        if groups == "{}":
            return self._module.ranks
        raise PlanError(f"cannot read the groups of XLA's {op.opcode}{op.attributes[:200]}")


def _groups(op: HloOp) -> str:
    found = re.search(r"replica_groups=(mesh\[.*?\}|\S+?(?=, |$))", op.attributes)
    return found[1] if found else ""


def _real_users(op: HloOp) -> Iterator[HloOp]:
    for user in dict.fromkeys(op.users):
        if user.opcode in (*_REARRANGING, "convert"):
            yield from _real_users(user)
        else:
            yield user


def _is_only_sliced(op: HloOp) -> bool:
    users = list(_real_users(op))
    return bool(users) and all(
        user.opcode == "dynamic-slice" and user.elements < op.elements for user in users
    )


def _sum_it_ends_in(op: HloOp) -> HloOp:
    """Follow a value for as long as its only use is to be sliced, or added to something."""
    total = op
    while len(users := list(_real_users(op))) == 1 and users[0].opcode in ("add", "dynamic-slice"):
        op = users[0]
        total = op if op.opcode == "add" else total
    return total


def _bits_as_written(op: HloOp) -> int:
    """Return an element's bits, before the CPU put a conversion on each side of the collective."""
    source = op.operands[0]
    while source.opcode in (*_REARRANGING, "slice"):
        source = source.operands[0]
    if source.opcode == "convert" and op.dtype == "f32" and "f" in source.operands[0].dtype:
        return min(op.bits, source.operands[0].bits)
    return op.bits


def _matmul_flops(op: HloOp) -> int:
    if op.opcode == "dot":
        summed = [op.operands[0].shape[at] for at in op.numbers("lhs_contracting_dims")]
    elif op.opcode == "convolution" and (labels := re.search(r"_(\w+)->", op.attributes)):
        summed = [length for length, own in zip(op.operands[1].shape, labels[1]) if own != "o"]
    else:
        return 0
    return 2 * op.elements * math.prod(summed)


def _flops(op: HloOp) -> int:
    if op.opcode in ("dot", "convolution"):
        return _matmul_flops(op)
    if op.opcode in ("reduce", "reduce-window"):
        return op.operands[0].elements
    return op.elements if op.opcode in _ONE_FLOP_EACH else 0
