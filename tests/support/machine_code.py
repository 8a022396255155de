"""Looks in a compiled Triton kernel for a race that the compiler can put there."""

import re
import subprocess
import tempfile


def instructions(kernel):
    """(address, text without its predicate) for each."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    labels = re.findall(r"(\.L_x_\d+):\s+/\*(\w+)\*/", text)
    for label, address in labels:
        text = text.replace(f"`({label})", f"0x{address}")
    return [(int(a, 16), b) for a, b in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?);", text)]


def overwritten_operands(kernel):
    """The instructions of a loop that write a register which an unfinished wgmma reads."""
    if "wgmma" not in kernel.asm["ptx"]:
        return []
    code, found = instructions(kernel), []
    for end, branch in code:
        if (back := re.match(r"BRA.* 0x(\w+)", branch)) and int(back[1], 16) < end:
            found += overwrites_in([text for at, text in code if int(back[1], 16) <= at <= end] * 2)
    return found


def overwrites_in(code):
    committed, pending = [], set()
    for text in code:
        if "GMMA" in text:
            if operand := re.match(r"\S+ R\d+, R(\d+)", text):
                pending |= _registers(operand[1], 4)
            if "gsb0" in text:
                committed, pending = [*committed, pending], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", text):
            committed = committed[max(len(committed) - int(wait[1], 16), 0) :]
        elif (write := re.match(r"(\S+) (?:P\d, )?R(\d+)", text)) and write[1][:2] != "ST":
            width = (
                4
                if re.search(r"\.128|88\.4", write[1])
                else 1 + bool(re.search(r"\.64|WIDE", write[1]))
            )
            if _registers(write[2], width) & pending.union(*committed):
                yield text


def _registers(first, count):
    return set(range(int(first), int(first) + count))
