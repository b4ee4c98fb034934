"""Entry points for a checkout, and stored results. The code is in fused_ce."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
