"""A compiled kernel's machine code (SASS), as a list of instructions with their control flow."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_LABEL = re.compile(r"\.L_\w+")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<name>\S+)\s*(?P<operands>.*?)\s*;")
_WRITE_NOTHING = ("ST", "BRA", "BAR", "RED.", "LDGSTS", "WARPSYNC", "EXIT", "NANOSLEEP", "RET", "CALL")
_PREDICATE_FIRST = ("SHFL", "LOP3", "ULOP3", "R2UR", "ATOM", "IMNMX")  # their register is the operand after that


class Instruction(NamedTuple):
    name: str  # with its modifiers, as in "LDG.E.128"
    operands: tuple[str, ...]
    following: tuple[int, ...]  # where control may go next

    @property
    def written(self) -> list[str]:
        """The general ("R7") and uniform ("UR7") registers."""
        operands = self.operands
        if self.name.startswith(_PREDICATE_FIRST):
            operands = tuple(x for x in operands if not re.fullmatch(r"U?P[\dT]", x))
        if self.name.startswith(_WRITE_NOTHING) or not operands:
            return []
        return registers(operands[0], _result_width(self.name))


def registers(operand: str, count: int) -> list[str]:
    """`count` registers from the one that `operand` names, or none if it is no register."""
    first = re.fullmatch(r"(U?R)(\d+)(\.reuse)?", operand)
    return [f"{first[1]}{int(first[2]) + i}" for i in range(count)] if first else []


def _result_width(name: str) -> int:
    if shape := re.match(r"HGMMA\.64x(\d+)x", name):
        return int(shape[1]) // 2
    if re.search(r"\.128|^LDSM.*\.4|^HMMA.*F32", name):
        return 4
    return 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2|^CS2R$", name) else 1


def disassemble(cubin: bytes) -> list[Instruction]:
    return parse(run_on(cubin, triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf"))


def run_on(cubin: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([*command, file.name], check=True, capture_output=True, text=True).stdout


def parse(listing: str) -> list[Instruction]:
    lines: list[re.Match[str]] = []
    labels: dict[str, int] = {}
    for text in listing.splitlines():
        if label := _LABEL.match(text):
            labels[label[0]] = len(lines)
        elif found := _INSTRUCTION.match(text):
            lines.append(found)

    code = []
    for place, line in enumerate(lines):
        name, operands = line["name"], tuple(filter(None, map(str.strip, line["operands"].split(","))))
        conditional = line["guard"] or re.search(r"\bU?P\d|\bUR\d", line["operands"])
        following = [place + 1] if conditional or not name.startswith(("BRA", "EXIT", "RET")) else []
        if name.startswith("BRA") and (label := _LABEL.search(line["operands"])):
            following.append(labels[label[0]])
        code.append(Instruction(name, operands, tuple(x for x in following if x < len(lines))))
    return code
