"""The benchmark's entry and results, and the tools that need a checkout."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
