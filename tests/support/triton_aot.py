"""Compiles the Triton kernels for a GPU that is not there, from the launches of real calls.

In a process with no TRITON_INTERPRET, `python -m tests.support.triton_aot [CALL ...]`
prints the counts in docs/triton.md. With `--json TARGET` it prints the machine code.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fused_ce._kernels import operators
from fused_ce._kernels import triton as backend
from fused_ce._kernels.arguments import DIVERGENCE, TOKEN_STATS, Inputs, Options
from fused_ce._kernels.triton.problem import Tiling

from . import sass

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
ONE = torch.ones(())


def logits(*shape, dtype=torch.bfloat16, offset=0):
    return torch.empty(torch.Size(shape).numel() + offset, dtype=dtype)[offset:].view(shape)


def planes(images, classes, pixels, **keywords):
    return logits(images, classes, pixels, **keywords).transpose(1, 2)


def step(x, passes="forward backward", soft=None, weighted=False, reduction="mean", **options):
    """Runs the named passes. With `weighted`, every optional input is there."""
    options = Options(**options, one_minus_beta=1 - options.get("beta", 0.0))
    positions = x.shape[:-1].numel()
    indexed = soft is None or options.task == DIVERGENCE
    inputs = Inputs(x, torch.zeros(positions, dtype=torch.int64) if indexed else None, soft)
    if weighted:
        weight, each = torch.ones(x.shape[-1]), torch.ones(positions)
        inputs = inputs._replace(weight=weight, sample_weight=each, denominator=ONE)
    call = ("triton", inputs, options)
    token = options.task == TOKEN_STATS
    upstream = torch.ones(3, positions) if token else ONE.to(x.dtype)
    saved = {"stats": torch.ones(6 if options.task == DIVERGENCE else 4, positions)}
    if "forward" in passes:
        operators.forward(*call, reduction=reduction, dtype=None if token else x.dtype)
    if "backward" in passes:
        operators.backward(*call, **saved, upstream=upstream)
    if "two-pass" in passes:
        operators.two_pass(*call, reduction="mean", guess=ONE if weighted else 1.0, dtype=x.dtype)
    if "expected" in passes:
        guesses = {"expected_upstream": upstream, "seen_upstream": ONE.clone()}
        operators.backward(*call, **saved, upstream=upstream, out=x, **guesses)


ALL, FLOAT, HALF = "forward backward two-pass", torch.float32, torch.float16
ODD, KL = (8, 50257), {"task": DIVERGENCE}
EXTRAS = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 0.1, "weighted": True}
CALLS = {
    "aligned": lambda: step(logits(8, 32000), ALL),
    "odd": lambda: step(logits(*ODD), ALL),
    "misaligned": lambda: step(logits(*ODD, offset=1)),
    "padded": lambda: step(logits(8, 50304)[:, :50257], "backward two-pass"),
    "float32": lambda: step(logits(8, 32000, dtype=FLOAT)[:, :-1]),
    "smoothing": lambda: step(logits(*ODD), ALL, label_smoothing=0.1),
    "soft cap": lambda: step(logits(*ODD), ALL, softcap=30.0),
    "probabilities": lambda: step(logits(*ODD), soft=logits(*ODD, dtype=FLOAT)),
    "token": lambda: step(logits(*ODD), task=TOKEN_STATS),
    "forward KL": lambda: step(logits(*ODD), soft=logits(*ODD), **KL),
    "reverse KL": lambda: step(logits(*ODD), "backward", logits(*ODD), **KL, beta=1.0),
    "Jensen-Shannon": lambda: step(logits(*ODD), soft=logits(*ODD), **KL, beta=0.5),
    "planes": lambda: step(planes(4, 21, 512 * 512)),
    "odd planes": lambda: step(planes(4, 21, 513 * 513)),
    "tiny planes": lambda: step(planes(300, 3, 2)),
    "sliced": lambda: step(logits(1, 50257, dtype=HALF), "forward expected"),
    "sliced KL": lambda: step(
        logits(1, 5003, dtype=HALF),
        "forward",
        logits(1, 5003, offset=1),
        **KL,
        softcap=9.0,
        teacher_softcap=90.0,
    ),
    "extras": lambda: step(logits(64, 1001), "two-pass", **EXTRAS),
    "ten": lambda: step(logits(640, 10, dtype=FLOAT)),
    "one": lambda: step(logits(1, 1), task=TOKEN_STATS, ignore_index=2**40),
}


class Kernel(NamedTuple):
    name: str
    code: str
    registers: int
    spilled: bool
    per_trip: int  # logits that a thread takes in one trip round a loop
    asserts: bool

    def loops(self):
        """The bodies of the loops over a row, in sm_90 code."""
        return [body for body in sass.loops(sass.parse(self.code)) if sass.count(body, "LDG")]

    def instructions_per_element(self):
        """The loops have no branches."""
        return sum(map(len, self.loops())) / self.per_trip


def _describe(compiled, tiling):
    if code := compiled.asm.get("amdgcn"):
        registers, spilled = re.search(r"\.vgpr_count:\s+(\d+)", code), r"vgpr_spill_count:\s+[1-9]"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            code = sass.dump("-sass", "-res-usage", file.name)
        registers, spilled = re.search(r"REG:(\d+)", code), r"\b(STL|LDL)\b"
    threads = compiled.metadata.num_warps * compiled.metadata.warp_size
    per_trip = tiling.positions * tiling.lanes * tiling.vector // threads if tiling else 0
    asserts = "tt.assert" in compiled.asm["ttgir"]
    spilled = bool(re.search(spilled, code))
    return Kernel(compiled.name, code, int(registers[1]), spilled, per_trip, asserts)


def compile_calls(target, names):
    """Only the device is faked: Triton specialises each launch's arguments as it always does."""
    driver = mock.Mock(**{"get_current_target.return_value": target})
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "6.0" if target.backend == "hip" else None
    launch, found = backend._launch, {}

    class WithoutRunning:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            def warm_up(*arguments, **options):
                tiling = next((each for each in arguments if isinstance(each, Tiling)), None)
                compiled = self.kernel.warmup(*arguments, grid=grid, **options)
                found[name].append(_describe(compiled, tiling))

            return warm_up

    backend._launch = lambda kernel, *a, **k: launch(WithoutRunning(kernel), *a, **k)
    for name in names:
        found[name] = []
        CALLS[name]()
    return found


def print_counts(found):
    print(f"Triton {triton.__version__}, sm_90")
    for name, kernels in found.items():
        for kernel in kernels:
            if kernel.name in ("statistics", "gradient", "two_pass"):
                opcodes = [each.opcode for body in kernel.loops() for each in body]
                accesses = [each for each in opcodes if re.match("LDG|STG|BAR|SHFL|LDS", each)]
                print(
                    f"{name:15}{kernel.name:11}{kernel.registers:4} registers",
                    f"{kernel.instructions_per_element():5.1f} per element",
                    *(f" {accesses.count(each)} {each}" for each in sorted(set(accesses))),
                    *["and spills"] * kernel.spilled,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("calls", nargs="*", default=CALLS)
    parser.add_argument("--json", choices=TARGETS)
    arguments = parser.parse_args()
    kernels = compile_calls(TARGETS[arguments.json or "sm_90"], arguments.calls)
    if arguments.json:
        json.dump(kernels, sys.stdout)
    else:
        print_counts(kernels)
