"""Times the fused losses against torch and its peers, and writes a table, JSON and a plot."""

import argparse
from pathlib import Path

import torch
from tqdm import tqdm

from . import parallel, report
from .cases import SUITES
from .measure import copy_bandwidth, run_case


def main() -> None:
    suites = [*SUITES, "parallel"]
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=suites, help="default: all but quick")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument(
        "--match", default="", help="only cases whose name holds this, such as 1024x50257"
    )
    parser.add_argument("--contender", nargs="+", help="only these, such as fused eager")
    parser.add_argument("--rounds", type=int, default=9, help="samples of each contender")
    parser.add_argument(
        "--out", type=Path, default=Path("out/bench.json"), help="the plot goes beside it"
    )
    parser.add_argument("--show", type=Path, help="print a saved run's table, and measure nothing")
    options = parser.parse_args()
    if options.show:
        try:
            return print(report.table(report.load(options.show)))
        except (OSError, ValueError) as error:
            parser.error(str(error))
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    filtered = options.match or options.contender
    chosen = options.suite or (
        suites[1:] if device.type == "cpu" and not filtered else suites[1:-1]
    )
    cases = [case for name in chosen if name in SUITES for case in SUITES[name](device)]
    cases = [
        case for case in cases if options.match.replace("x", "×") in case.name.replace("x", "×")
    ]
    for case in cases if options.contender else []:
        case.contenders = {k: v for k, v in case.contenders.items() if k in options.contender}
    if not any(case.contenders for case in cases) and "parallel" not in chosen:
        parser.error("no case and contender match")

    run = {
        "environment": report.environment(device),
        "copy_bytes_per_second": copy_bandwidth(device),
    }
    results: list[report.Run] = []
    run["cases"] = results
    try:
        for case in (progress := tqdm(cases, unit="case")):
            progress.set_description(case.name)
            results.append(run_case(case, device, options.rounds))
            report.save(run, options.out)  # so that even a killed run is not lost
        if "parallel" in chosen:
            results.append(parallel.run(options.rounds))
    finally:
        report.save(run, options.out)
        print(report.table(run))
        report.plot(run, options.out.with_suffix(".png"))
        print(f"\nWrote {options.out} and {options.out.with_suffix('.png')}")


if __name__ == "__main__":
    main()
