"""Tunes the launches for bfloat16, and writes them as the source's built-in table."""

import argparse
import re
import sys
from pathlib import Path

from fused_ce._cli import tune
from fused_ce._kernels import tuning

from . import ROOT

_ROW = re.compile(r"^    \{ *(\w+),.*\},$", re.MULTILINE)


def refill(source: str, table: tuning.Table, hardware: str) -> str:
    if len(_ROW.findall(source)) != len(table):
        raise ValueError("the library was built from another table: rebuild it first")
    rows = iter(table)

    def line(old: re.Match[str]) -> str:
        _, *launch = next(rows).values()
        return f"    {{{old[1]:>9},{','.join(f'{number:5}' for number in launch)}}},"

    return re.sub("Measured on: .*", f"Measured on: {hardware}.", _ROW.sub(line, source))


def main(header: Path, arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"replace {header.name}")
    tune.add_measuring_arguments(parser)
    options = parser.parse_args(arguments)
    backend = tune.tunable_backend(options, parser)
    try:
        table = tune.measure(backend, "bfloat16", options)
        source = refill(header.read_text(), table, tuning.gpu_model(backend.device))
    except (tune.NoRightLaunch, ValueError) as error:
        parser.exit(1, f"Nothing was written: {error}.\n")
    if options.write:
        header.write_text(source)
    print(f"Wrote {header}; now rebuild." if options.write else source)
    return 0


if __name__ == "__main__":
    sys.exit(main(ROOT / "csrc/cuda/launch_table.h"))
