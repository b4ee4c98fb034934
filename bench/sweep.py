import sys

from fused_ce._bench.sweep import main

if __name__ == "__main__":
    sys.exit(main())
