"""The same as `fused-ce bench`."""

import sys

from fused_ce._cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
