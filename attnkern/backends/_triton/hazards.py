"""Read a kernel's machine code (SASS), and find where Hopper's asynchronous products (`HGMMA`) were miscompiled.

Triton 3.6 and its assembler have three ways of that. Each gives a wrong result without any error, and the first only
when the timing is unlucky.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton.runtime.cache import get_cache_manager

from attnkern.backends.select import Miscompiled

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


_FIRST_SOUND_VERSION = (3, 9)
_MOST_GROUPS = 12  # of products in flight that are told apart


def require_sound(kernel: Any) -> None:
    """Any variant can be hit, so each is read once before it runs. The verdict stays beside it in Triton's cache."""
    version = tuple(int(number) for number in re.findall(r"\d+", triton.__version__)[:2])
    if version >= _FIRST_SOUND_VERSION or "wgmma" not in kernel.asm["ptx"]:
        return
    cache, name = get_cache_manager(kernel.hash), "attnkern-sound-1"
    if cache.has_file(name):
        return
    if races := overwritten_in_flight(disassemble(kernel.asm["cubin"])):
        raise Miscompiled(
            f"Triton {triton.__version__} compiled {kernel.name} with a register race ({races[0].name}); "
            "install Triton 3.9 or newer"
        )
    cache.put("", name, binary=False)


def find_hazards(code: Sequence[Instruction]) -> dict[str, list[Instruction]]:
    found = {
        "overwrites a register that a product is still using": overwritten_in_flight(code),
        "reads a uniform register that was never set": unset_uniforms(code),
        "builds a product's descriptor from a stale register": stale_descriptors(code),
    }
    return {what: where for what, where in found.items() if where}


def overwritten_in_flight(code: Sequence[Instruction]) -> list[Instruction]:
    """Writes to the left factor or the sum of a product that has not been waited for (triton-lang/triton#9433).

    A state lists the registers of each group of products in flight, oldest first. The last group is still open.
    """
    written = [frozenset(instruction.written) for instruction in code]
    start: tuple[int, tuple[frozenset[str], ...]] = (0, (frozenset(),))
    seen, pending, found = {start}, [start], set()
    while pending:
        place, groups = pending.pop()
        name, operands, following = code[place]
        if name.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | written[place] | frozenset(registers(operands[1], 4)))
            if "gsb0" in operands:  # which closes the group
                groups = (*groups, frozenset())[-_MOST_GROUPS:]
        elif name.startswith("WARPGROUP.DEPBAR"):  # waits until at most so many closed groups are left
            groups = groups[-1 - int(operands[1], 16) :]
        elif any(written[place] & group for group in groups):
            found.add(place)
        states = {(after, groups) for after in following} - seen
        seen |= states
        pending += states
    return [code[place] for place in sorted(found)]


def unset_uniforms(code: Sequence[Instruction]) -> list[Instruction]:
    """Reads of a uniform register that no path from the entry has written."""
    maybe_set: dict[int, frozenset[str]] = {0: frozenset()}
    pending = [0]
    while pending:
        place = pending.pop()
        known = maybe_set[place].union(name for name in code[place].written if name.startswith("U"))
        for after in code[place].following:
            if after not in maybe_set or not known <= maybe_set[after]:
                maybe_set[after] = known | maybe_set.get(after, frozenset())
                pending.append(after)
    return [code[place] for place in sorted(maybe_set) if not maybe_set[place].issuperset(_uniforms_read(code[place]))]


def _uniforms_read(instruction: Instruction) -> list[str]:
    named = re.findall(r"\bUR\d+", " ".join(instruction.operands))
    if instruction.name.startswith("HGMMA"):
        # Two descriptors of two registers each. A left factor in registers leaves the first unused.
        return registers(named[0], 4)[2 if registers(instruction.operands[1], 1) else 0 :]
    return named[1:] if any(name.startswith("U") for name in instruction.written) else named


def stale_descriptors(code: Sequence[Instruction]) -> list[Instruction]:
    """The high half of a descriptor is a constant added to zero. Finds where that zero may be something else."""
    before: list[list[int]] = [[] for _ in code]
    for place, instruction in enumerate(code):
        for after in instruction.following:
            before[after].append(place)

    def is_zero(register: str, place: int) -> bool:
        seen, pending = set(before[place]), list(before[place])
        while pending:
            earlier = pending.pop()
            if register in code[earlier].written:
                if (code[earlier].name, code[earlier].operands[-1]) != ("UMOV", "URZ"):
                    return False
            elif earlier == 0:
                return False
            else:
                pending += set(before[earlier]) - seen
                seen.update(before[earlier])
        return True

    high_half = re.compile(r"(0x400000|-0x7fffff|-0x3fffff)\w\w")  # one for each way of swizzling shared memory
    return [
        x
        for place, x in enumerate(code)
        if x.name == "UIADD3.X"
        and high_half.fullmatch(x.operands[2])
        and registers(x.operands[1], 1)
        and not is_zero(x.operands[1], place)
    ]
