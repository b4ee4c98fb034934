"""Compiles in parallel, and only what has changed."""

import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .toolchain import ROOT, Command, run

OBJECTS = ROOT / "build/objects"


def _included(file: Path, found: dict[Path, bytes]) -> dict[Path, bytes]:
    """The file, and the project's headers that it includes at any depth."""
    found[file] = file.read_bytes()
    for name in re.findall(r'^\s*#\s*include "(.+?)"', found[file].decode(), re.MULTILINE):
        for header in ((folder / name).resolve() for folder in (file.parent, ROOT / "csrc")):
            if header.is_file() and header not in found:
                _included(header, found)
    return found


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _compile(command: Command, versions: str) -> Path:
    """The command ends with its source. Changes are told by content, not by date."""
    source = ROOT / command[-1]
    recipe = f"{source.parent.name}-{source.stem}-{_digest(command)}"
    compiler = run([command[0], "--version"], quiet=True)
    built = OBJECTS / f"{recipe}-{_digest(compiler, versions, *_included(source, {}).values())}.o"
    if not built.exists():
        for outdated in OBJECTS.glob(f"{recipe}-*.o"):
            outdated.unlink()
        unfinished = built.with_suffix(f".{os.getpid()}.part")
        run([*command, "-c", "-o", str(unfinished)])
        unfinished.replace(built)
    return built


def compile_all(commands: list[Command], versions: str) -> list[str]:
    """Returns the objects. `versions` stands for the headers outside the project."""
    OBJECTS.mkdir(parents=True, exist_ok=True)
    limit = os.environ.get("MAX_JOBS", "")
    jobs = int(limit) if limit.isdecimal() else 0
    with ThreadPoolExecutor(jobs or len(commands)) as pool:
        return [str(path) for path in pool.map(lambda c: _compile(c, versions), commands)]
