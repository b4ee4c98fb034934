"""Entry points for a checkout, and stored results. The code is in fused_ce."""

import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Last, so that it serves a bare checkout and hides no installed package.
sys.path.append(str(ROOT / "src"))
