import sys

from fused_ce._bench.gpu_check import main

if __name__ == "__main__":
    sys.exit(main())
