"""Builds, checks, tunes and benchmarks this checkout on a GPU."""

import sys

from fused_ce._bench.gpu_check import main

from . import ROOT

if __name__ == "__main__":
    sys.exit(main(ROOT))
