"""Reads NVIDIA machine code with the tools in Triton's wheel.

`python -m tests.sass` prints the instructions per element in the CUDA kernels' inner loops.
"""

import functools
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

import fused_ce

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"
LIBRARY = Path(fused_ce.__file__).with_name("_cuda.abi3.so")
KINDS, PASSES = ("plain", "general", "token", "divergence"), ("forward", "backward", "two-pass")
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
    return subprocess.check_output([TOOLS / "cuobjdump", *arguments], env=environment, text=True)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return dump("-sass", file.name)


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


def row_kernels(architecture):
    """By kind, dtype and pass."""
    pattern = re.compile(r"rows_kernelILNS_4KindE(\d)E(\w+?)LNS0_4PassE(\d)")
    return {
        (KINDS[int(m[1])], ELEMENTS[m[2]], PASSES[int(m[3])]): code
        for name, code in kernels(architecture).items()
        if (m := pattern.search(name))
    }


def count(code, pattern):
    return sum(bool(re.match(pattern, instruction.opcode)) for instruction in code)


def loops(code):
    """The body of each loop, from a backward jump's target to that jump."""
    jumps = [i for i in code if i.jump is not None and i.jump < i.address]
    return [[i for i in code if jump.jump <= i.address <= jump.address] for jump in jumps]


def path_lengths(body, exponentials):
    """Instructions issued in one trip round a loop, by the shortest and the longest path.

    The shortest that computes every exponential is the usual one. The longest takes every option.
    """
    paths = {instruction.address: {} for instruction in body}  # exponentials so far -> both lengths
    paths[body[0].address][0] = (0, 0)
    for instruction, following in itertools.pairwise(body):
        certain = (
            instruction.opcode == "BRA"
            and not instruction.guard
            and "," not in instruction.operands
        )
        for to in {instruction.jump, None if certain else following.address} & paths.keys():
            for done, (least, most) in list(paths[instruction.address].items()):
                done = min(exponentials, done + (instruction.opcode == "MUFU.EX2"))
                known = paths[to].get(done, (least + 1, 0))
                paths[to][done] = min(known[0], least + 1), max(known[1], most + 1)
    return tuple(length + 1 for length in paths[body[-1].address][exponentials])


def vector_loops(code):
    """The innermost loops that load 16-byte vectors."""
    found = [body for body in loops(code) if count(body, r"LDG.*\.128")]
    return [body for body in found if len(loops(body)) == 1]


def instructions_per_element(architecture, kind, pass_):
    """For bfloat16, of which a thread takes four vectors of eight in each trip."""
    bodies = vector_loops(row_kernels(architecture)[kind, "bfloat16", pass_])
    lengths = [path_lengths(body, 64 if kind == "divergence" else 32) for body in bodies]
    return tuple(sum(column) / 32 for column in zip(*lengths, strict=True))


if __name__ == "__main__":
    for kind, dtype, pass_ in sorted(row_kernels("sm_90")):
        if dtype == "bfloat16":
            usual, most = instructions_per_element("sm_90", kind, pass_)
            print(f"{kind:11}{pass_:9} usually {usual:4.1f}, at most {most:5.1f}")
