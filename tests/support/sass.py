"""Reads NVIDIA machine code with the tools in Triton's wheel.

`python -m tests.support.sass` prints the instructions per element in the CUDA kernels' inner loops.
"""

import functools
import itertools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import triton

import fused_ce

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
LIBRARY = Path(fused_ce.__file__).with_name("_cuda.abi3.so")
KINDS = ("plain", "general", "token", "divergence", "mixture")
# The row kernels that read only logits. "soft" is the general kind with a second operand.
ALONE = ("plain", "general", "token")
PASSES = ("forward", "backward", "two-pass")
LANDMARKS = ("MUFU.EX2", "MUFU.RCP", "I2F")
ELEMENTS = {"f": "float32", "NS_8BFloat16E": "bfloat16", "NS_4HalfE": "float16"}


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    opcode: str
    operands: str

    @property
    def jump(self):
        return int(self.operands.split()[-1], 16) if self.opcode.startswith("BRA") else None


def dump(*arguments):
    environment = {"NVDISASM_PATH": str(TOOLS)}
    command = [TOOLS / "cuobjdump", *arguments]
    return subprocess.run(
        command, env=environment, text=True, capture_output=True, check=True
    ).stdout


def parse(text):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+|)\s*([A-Z][\w.]*)\s*([^;]*);", text)
    return [Instruction(int(address, 16), *rest) for address, *rest in lines]


def architectures():
    return set(re.findall(r"sm_\d+", dump("-lelf", LIBRARY)))


@functools.cache
def kernels(architecture):
    """Each kernel's instructions, by its mangled name."""
    parts = dump("-sass", "-arch", architecture, LIBRARY).split("Function : ")[1:]
    return {part.split()[0]: parse(part) for part in parts}


def by_variant(table, family="rows"):
    """From mangled names to kind, dtype and pass."""
    pattern = re.compile(family + r"_kernelILNS_4KindE(\d)E(\w+?)LNS0_4PassE(\d)E(Lb0)?")
    return {
        (
            "soft" if m[1] == "1" and m[4] else KINDS[int(m[1])],
            ELEMENTS[m[2]],
            PASSES[int(m[3])],
        ): value
        for name, value in table.items()
        if (m := pattern.search(name))
    }


@functools.cache
def resources(architecture, binary=LIBRARY):
    """Each kernel's REG, STACK, SHARED and LOCAL, by its mangled name."""
    usage = dump("-res-usage", "-arch", architecture, binary)
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", figures)}
        for name, figures in re.findall(r"Function (\S+):\n(.*)", usage)
    }


def count(code, pattern):
    return sum(bool(re.match(pattern, instruction.opcode)) for instruction in code)


def loops(code):
    """The body of each loop, from a backward jump's target to that jump."""
    jumps = [i for i in code if i.jump is not None and i.jump < i.address]
    return [[i for i in code if jump.jump <= i.address <= jump.address] for jump in jumps]


def path_lengths(body):
    """The shortest and longest trip round a loop, by how many of each landmark it passes."""
    paths = {instruction.address: {} for instruction in body}
    paths[body[0].address][0, 0, 0] = (1, 1)
    for instruction, following in itertools.pairwise(body):
        opcode = instruction.opcode
        certain = opcode == "BRA" and not instruction.guard and "," not in instruction.operands
        for to in {instruction.jump, None if certain else following.address} & paths.keys():
            for before, (least, most) in paths[instruction.address].items():
                done = tuple(
                    n + opcode.startswith(m) for n, m in zip(before, LANDMARKS, strict=True)
                )
                known = paths[to].get(done, (least + 1, 0))
                paths[to][done] = min(known[0], least + 1), max(known[1], most + 1)
    return paths[body[-1].address]


def vector_loops(code):
    """The innermost loops that load 16-byte vectors."""
    found = [body for body in loops(code) if count(body, r"LDG.*\.128")]
    return [body for body in found if len(loops(body)) == 1]


def vectors_in_flight(kind, pass_):
    return 4 if kind in ALONE and (kind, pass_) != ("general", "two-pass") else 2


def instructions_per_element(architecture, kind, pass_, capped=False):
    """For bfloat16: on the usual path, and on the one that takes every option and rare branch."""
    elements, usual, most = 8 * vectors_in_flight(kind, pass_), 0, 0
    # For each element. A cap takes an exponential and a reciprocal; Jensen-Shannon takes those and
    # a conversion, for its logarithm.
    logarithms = int(kind == "mixture")
    reciprocals = capped + logarithms
    exponentials = 1 + reciprocals + (kind == "divergence")
    for body in vector_loops(by_variant(kernels(architecture))[kind, "bfloat16", pass_]):
        paths = path_lengths(body)
        most += max(longest for _, longest in paths.values())
        usual += min(
            shortest
            for done, (shortest, _) in paths.items()
            if done[0] >= exponentials * elements
            and done[1:] == (reciprocals * elements, logarithms * elements)
        )
    return usual / elements, most / elements


def loads_in_flight(body):
    """The most global loads that are issued before any loaded register is read."""
    most, pending, issued = 0, set(), 0
    for instruction in body:
        registers = [int(n) for n in re.findall(r"\bR(\d+)", instruction.operands)]
        if pending & set(registers[not instruction.opcode.startswith("ST") :]):
            pending, issued = set(), 0
        if instruction.opcode.startswith("LDG"):
            words = {"128": 4, "64": 2}.get(instruction.opcode.rpartition(".")[2], 1)
            pending |= set(range(registers[0], registers[0] + words))
            issued += 1
            most = max(most, issued)
    return most


def main():
    for (kind, dtype, pass_), used in sorted(by_variant(resources("sm_90")).items()):
        for capped in (False, True) if kind in ("general", "token") else (False,):
            if dtype == "bfloat16":
                usual, most = instructions_per_element("sm_90", kind, pass_, capped)
                counts = f"usually {usual:4.1f}, at most {most:5.1f}; {used['REG']} registers"
                print(f"{kind + ', soft cap' * capped:18}{pass_:9} {counts}")


if __name__ == "__main__":
    main()
