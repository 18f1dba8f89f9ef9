"""Reads a kernel's Hopper machine code: its main loop, and writes that race with a `wgmma`."""

import re
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^;]*);")
_JUMP = re.compile(r"(?:BRA|CALL)\b.* 0x(\w+)$")
# The second operand is the first of four registers, unless it is a descriptor of shared memory.
_WGMMA_FROM_REGISTERS = re.compile(r"\wGMMA\S* R\w+, -?R(\d+)")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)")
_WRITE = re.compile(r"(?!\wGMMA|BAR|R2|RET|WARPSYNC|FCHK|BRX)\S+ (?:P\w, )?R(\d+)")
_SIZE = 16  # bytes of an instruction


class Instruction(NamedTuple):
    text: str
    predicated: bool


def parse(listing):
    """The instructions of cuobjdump's listing, by address."""
    return {
        int(address, 16): Instruction("NOP" if guard == "@!PT " else text.strip(), bool(guard))
        for address, guard, text in _LINE.findall(listing)
    }


def texts(code, first=0, last=float("inf")):
    return [text for at, (text, _) in code.items() if first <= at <= last and text != "NOP"]


def main_loop(code):
    """The instructions of the tightest loop with the most work for the tensor cores."""
    jumps = [(at, m) for at, (text, _) in code.items() if (m := _JUMP.match(text))]
    loops = [texts(code, int(m[1], 16), at) for at, m in jumps]

    def merit(loop):
        return sum("MMA." in text for text in loop), -len(loop)

    return max((loop for loop in loops if merit(loop)[0]), key=merit, default=[])


def _next_addresses(at, instruction):
    text, predicated = instruction
    targets = [int(jump[1], 16)] if (jump := _JUMP.match(text)) else []
    conditional = predicated or "," in text  # a branch may also take its condition as an operand
    goes_on = conditional or not text.startswith(("BRA", "EXIT", "RET"))
    return [*targets, at + _SIZE] if goes_on else targets


def hazards(code):
    """The instructions that may overwrite the left operand of a `wgmma` that is still running.

    From each `wgmma`, every path is followed until a wait is sure to have seen it finish. A wait
    leaves the newest groups running, so the walk counts the groups that were committed on the way.
    """
    found = set()
    for start, (wgmma, _) in code.items():
        if not (operand := _WGMMA_FROM_REGISTERS.match(wgmma)):
            continue
        registers = range(int(operand[1]), int(operand[1]) + 4)
        fewest_groups, paths = {}, [(start, 0)]
        while paths:
            at, groups = paths.pop()
            if at not in code or fewest_groups.get(at, groups + 1) <= groups:
                continue
            fewest_groups[at] = groups
            text, predicated = code[at]
            if (write := _WRITE.match(text)) and int(write[1]) in registers:
                found.add(at)
            if not predicated:
                if (wait := _WAIT.match(text)) and groups > int(wait[1], 16):
                    continue
                groups += "GMMA" in text and "gsb0" in text
            paths += [(following, groups) for following in _next_addresses(at, code[at])]
    return [f"{at:#06x}: {code[at].text}" for at in sorted(found)]
