"""Ties a library to the source that it was built from. The build runs this file without torch."""

import hashlib
from pathlib import Path


def soname(csrc: Path, library: str) -> str:
    """The name that the linker writes into the "cpu" or "cuda" library built from this source."""
    files = sorted([*csrc.glob("[!.]*"), *csrc.glob(f"{library}/[!.]*")])
    source = b"".join(f.read_bytes() for f in files if f.suffix in (".h", ".cpp", ".cuh", ".cu"))
    return f"fused_ce_{library}_{hashlib.sha256(source).hexdigest()[:16]}"


def is_outdated(file: Path, library: str) -> bool:
    """Only a checkout's can be, as after `git pull`. It could load, and give wrong results."""
    root = file.parents[1]
    in_checkout = (root / "builder/libraries.py").exists()
    return in_checkout and soname(root / "csrc", library).encode() not in file.read_bytes()
