"""Count the kernel launches and the memory traffic of a compiled GPU program, from its HLO text."""

import math
import re
from collections import Counter
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(?:, |$)(.*)")
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # with the index of the operand of new values


class Instruction(NamedTuple):
    result_bytes: int
    opcode: str
    operands: list[str]
    attributes: str


type Computation = dict[str, Instruction]


class Loop(NamedTuple):
    """One iteration of a loop. The counts exclude `inner_loops`, and every branch counts as taken."""

    launch_count: int
    moved_bytes: float
    trip_count: int | None  # None if it depends on the data
    inner_loops: list["Loop"]

    def compute_totals(self) -> tuple[int, float]:
        """Return the launches and bytes with the inner loops. An unknown `trip_count` counts as 1."""
        launch_count, moved_bytes = self.launch_count, self.moved_bytes
        for loop in self.inner_loops:
            inner_launch_count, inner_bytes = loop.compute_totals()
            launch_count += (loop.trip_count or 1) * inner_launch_count
            moved_bytes += (loop.trip_count or 1) * inner_bytes
        return launch_count, moved_bytes

    def get_largest_inner_loop(self) -> "Loop":
        return max(self.inner_loops, key=Loop.compute_totals)


def parse_program(text: str) -> Loop:
    """Return the whole program as a loop of one iteration."""
    return _build_loop(_parse_computations(text), "ENTRY", 1)


def _parse_computations(text: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body = computations["ENTRY" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            # The byte buffer in the result of a library call is scratch space.
            shape = re.sub(r"[su]8\[\d+\]", "", shape) if opcode == "custom-call" else shape
            body[name] = Instruction(_count_bytes(shape), opcode, _parse_names(operands), attributes)
    return computations


def _parse_names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _count_bytes(shape: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays)


def _build_loop(computations: dict[str, Computation], name: str, trip_count: int | None) -> Loop:
    body, launch_count, moved_bytes, inner_loops = computations[name], 0, 0.0, []
    for result_bytes, opcode, operands, attributes in body.values():
        callees = _parse_names(attributes.partition("metadata=")[0].partition("control-predecessors")[0])
        if opcode == "while":
            match = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            inner_loops.append(_build_loop(computations, callees[-1], int(match[1]) if match else None))
        elif opcode in ("conditional", "call"):
            inner_loops += [_build_loop(computations, branch, 1) for branch in callees]
        elif opcode not in _NO_LAUNCH and not opcode.endswith("-done"):
            launch_count += 1
            if opcode.startswith("fusion"):
                moved_bytes += _count_fusion_bytes(computations[callees[0]])
            else:
                moved_bytes += result_bytes + sum(body[operand].result_bytes for operand in operands)
    return Loop(launch_count, moved_bytes, trip_count, inner_loops)


def _count_fusion_bytes(fusion: Computation) -> float:
    """Return the bytes that `fusion` reads and writes. Of a sliced or updated array only that part counts."""
    root = next(reversed(fusion))
    moved_bytes, read_fractions = float(fusion[root].result_bytes), Counter({root: 1.0})
    for name, (result_bytes, opcode, operands, _) in reversed(fusion.items()):
        fraction = min(read_fractions[name], 1)
        if opcode == "parameter":
            moved_bytes += fraction * result_bytes
        elif opcode in _SLICES:
            read_fractions[operands[0]] += fraction * result_bytes / max(fusion[operands[0]].result_bytes, 1)
            operands = operands[1:]
        elif opcode in _UPDATES:
            moved_bytes -= result_bytes - fusion[operands[_UPDATES[opcode]]].result_bytes
            operands = operands[1:]
        read_fractions.update(dict.fromkeys(operands, fraction))
    return max(moved_bytes, 0)
