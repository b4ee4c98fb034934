"""Builds, checks, tunes and benchmarks this checkout on a GPU."""

import sys

from . import ROOT

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "src"))  # whatever version is installed
    from fused_ce._bench.gpu_check import main

    sys.exit(main(ROOT))
