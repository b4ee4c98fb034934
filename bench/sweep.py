"""Refills the CUDA kernels' built-in launch table from measurements."""

import sys

from fused_ce._cli.sweep import main

from . import ROOT

if __name__ == "__main__":
    sys.exit(main(ROOT / "csrc/cuda/launch_table.h"))
