"""Read the text of a compiled HLO module as one list of instructions, with fusions opened up."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# XLA copies such a cheap op into each fusion that reads it. Here the copies are one op again.
_COPIED = ("add", "bitcast", "convert", "copy", "dynamic-slice", "reshape", "transpose")


@dataclass(eq=False)
class HloOp:
    """An op with one array as its result. A collective of several arrays is one for each."""

    opcode: str
    dtype: str
    bits: int
    shape: tuple[int, ...]
    operands: list[HloOp]
    attributes: str
    repeats: int  # the trips of the loops around it, where XLA knows them
    users: list[HloOp] = field(default_factory=list)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def numbers(self, name: str) -> list[int]:
        """Return an attribute that is a list, such as `dimensions={0,2}`."""
        found = re.search(rf"\b{name}=\{{([\d,]*)\}}", self.attributes)
        return [int(number) for number in found[1].split(",") if number] if found else []


@dataclass
class Scope:
    """Instructions that run whenever any of them does: a module, a branch, or a trip of a loop.

    `flows` has each `conditional` in it with a Scope for each branch, and each `while` whose trips
    XLA cannot count with the Scope of one trip. A loop of known length is part of its Scope.
    """

    instructions: list[HloOp] = field(default_factory=list)
    flows: list[tuple[HloOp, list[Scope]]] = field(default_factory=list)


class Module:
    """The instructions of a module, and where each came from in the user's source."""

    def __init__(self, text: str) -> None:
        self.instructions: list[HloOp] = []
        self.entry = Scope()
        self._scopes = [self.entry]  # those that the instructions now being read belong to
        self._bodies: dict[str, list[re.Match[str]]] = {}
        self._known: dict[tuple[object, ...], HloOp] = {}
        self._tables: dict[str, dict[int, str]] = {}
        found = re.search(r"num_partitions=(\d+)", text)
        self.ranks = int(found[1]) if found else 1
        entry, body, table = "", [], {}
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                body.append(match)
            elif match := _COMPUTATION.match(line):
                body = self._bodies[match[2]] = []
                entry = match[2] if match[1] else entry
            elif line.isalpha():  # the title of a table of files, lines or stack frames
                table = self._tables[line] = {}
            elif match := re.match(r"(\d+) (.*)", line):
                table[int(match[1])] = match[2]
        self._use("output", self._read(entry, None, 1), 1)

    def _use(self, opcode: str, operands: list[HloOp], repeats: int) -> None:
        self._add(HloOp(opcode, "", 0, (), operands, "", repeats))

    def _add(self, instruction: HloOp) -> HloOp:
        if instruction.opcode in _COPIED:
            # Each copy of a slice works out its offsets anew, so those are not compared.
            read = instruction.operands[: 1 if instruction.opcode == "dynamic-slice" else None]
            key = (instruction.opcode, instruction.dtype, instruction.shape, *read)
            first = self._known.setdefault((*key, *instruction.numbers("dimensions")), instruction)
            if first is not instruction:
                return first
        for operand in instruction.operands:
            operand.users.append(instruction)
        self.instructions.append(instruction)
        for scope in self._scopes:
            scope.instructions.append(instruction)
        return instruction

    def _read(
        self, computation: str, arguments: list[list[HloOp]] | None, repeats: int
    ) -> list[HloOp]:
        """Add a computation's instructions, and return the arrays of its result."""
        values: dict[str, list[HloOp]] = {}
        result: list[HloOp] = []
        for match in self._bodies[computation]:
            name, types, opcode, listed, attributes = match.groups("")
            given = [values[own] for own in re.findall(r"%([\w.-]+)", listed) if own in values]
            flat = [array for arrays in given for array in arrays]
            called = re.search(r"(?:calls|to_apply)=%([\w.-]+)", attributes)
            arrays = _ARRAY.findall(types)
            if opcode.endswith("-start"):
                # For an accelerator a collective is begun and ended apart, and the type of the
                # start also lists its operands. The operands alone decide its price.
                opcode = opcode.removesuffix("-start")
                arrays = [(own.dtype, own.bits, ",".join(map(str, own.shape))) for own in flat]
            if opcode == "parameter" and arguments is not None:
                made = arguments[int(listed)]
            elif opcode in ("fusion", "call", "async") and called:
                made = self._read(called[1], given, repeats)
            elif opcode == "tuple":
                made = flat
            elif opcode == "get-tuple-element" and len(arrays) == 1:
                at = int(re.findall(r"index=(\d+)", attributes)[0])
                made = flat[at : at + 1]
            else:
                self._read_control_flow(opcode, attributes, repeats)
                one_each = len(arrays) == len(flat) and opcode != "while"
                made = [
                    self._add(
                        HloOp(
                            opcode,
                            dtype,
                            int(bits or 8),
                            tuple(int(length) for length in lengths.split(",") if length),
                            flat[at : at + 1] if one_each else flat,
                            attributes,
                            repeats,
                        )
                    )
                    for at, (dtype, bits, lengths) in enumerate(arrays)
                ]
            values[name] = made
            if match[0].lstrip().startswith("ROOT"):
                result = made
        return result

    def _read_control_flow(self, opcode: str, attributes: str, repeats: int) -> None:
        if opcode not in ("while", "conditional"):
            return
        listed = re.findall(r"%([\w.-]+)", attributes.partition("metadata=")[0])
        names, outer = [name for name in listed if name in self._bodies], self._scopes
        inner: list[Scope] = []
        if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
            repeats *= int(trips[1])
            belongs_to = [outer] * len(names)
        elif opcode == "while":
            inner = [Scope()]
            belongs_to = [outer + inner, inner]  # the condition runs once more than the body
        else:
            inner = [Scope() for _ in names]
            belongs_to = [[branch] for branch in inner]
        for name, scopes in zip(names, belongs_to, strict=True):
            self._scopes = scopes
            self._use("output", self._read(name, None, repeats), repeats)
        self._scopes = outer
        if inner:
            for scope in outer:
                scope.flows.append((HloOp(opcode, "", 0, (), [], attributes, repeats), inner))

    def frames(self, instruction: HloOp) -> list[tuple[str, int, int, int, int]]:
        """Return the file, line, column, end line and end column of each call, innermost first."""

        def fields(table: str, number: int) -> dict[str, int]:
            return {k: int(n) for k, n in re.findall(r"(\w+)=(\d+)", self._tables[table][number])}

        found = []
        start = re.search(r"stack_frame_id=(\d+)", instruction.attributes)
        number = int(start[1]) if start else 0
        while number in self._tables.get("StackFrames", ()):
            frame = fields("StackFrames", number)
            at = fields("FileLocations", frame["file_location_id"])
            file = self._tables["FileNames"][at["file_name_id"]].strip('"')
            found.append((file, at["line"], at["column"], at["end_line"], at["end_column"]))
            # XLA prints a parent's number one too high. A parent always comes before its child.
            number = min(frame["parent_frame_id"], number) - 1
        return found
