"""Ties a library to the source that it was built from. The build runs this file without torch."""

import hashlib
from pathlib import Path


def soname(csrc: Path, library: str) -> str:
    """The name that the linker writes into the "cpu" or "cuda" library built from this source."""
    files = sorted([*csrc.glob("[!.]*"), *csrc.glob(f"{library}/[!.]*")])
    source = b"".join(f.read_bytes() for f in files if f.suffix in (".h", ".cpp", ".cuh", ".cu"))
    return f"fused_ce_{library}_{hashlib.sha256(source).hexdigest()[:16]}"
