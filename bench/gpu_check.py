"""Builds, checks, tunes and benchmarks this checkout on a GPU."""

import sys

from . import ROOT

if __name__ == "__main__":
    from fused_ce._bench.gpu_check import main

    sys.exit(main(ROOT))
