"""Writes a library's ninja file, and runs it."""

import hashlib
import os
import shlex
import shutil
import sysconfig
from pathlib import Path

from .toolchain import ROOT, BuildError, Command, run

_RULES = """\
rule compile
  command = $compiler $in -c -o $out -MMD -MF $out.d
  depfile = $out.d
  deps = gcc
rule link
  command = $linker -shared $in -o $out $libraries
"""


def _quoted(command: Command) -> str:
    return shlex.join(command).replace("$", "$$")


def _ninja() -> Command:
    """A virtual environment's own ninja counts even if that environment is not activated."""
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not (program := shutil.which("ninja", path=folders)):
        raise BuildError("ninja was not found. Run `pip install ninja`")
    jobs = os.environ.get("MAX_JOBS", "")
    return [program, "-v", *(["-j", jobs] if jobs.isdecimal() and int(jobs) else [])]


def build(
    name: str, objects: dict[str, Command], linker: Command, libraries: list[str], versions: str
) -> Path:
    """Returns the library. Each object's command ends with its source, relative to the checkout.

    `versions` stands for the compilers and the headers outside the project. Each configuration has
    a folder of its own, so that going back to an earlier one compiles nothing.
    """
    configuration = hashlib.sha256(repr((objects, versions)).encode()).hexdigest()[:12]
    folder = f"build/ninja/{name}-{configuration}"
    lines = [f"builddir = {folder}", _RULES]
    for stem, (*compiler, source) in objects.items():
        lines += [f"build {folder}/{stem}.o: compile {source}", f"  compiler = {_quoted(compiler)}"]
    lines += [
        f"build {folder}/{name}.so: link {' '.join(f'{folder}/{stem}.o' for stem in objects)}",
        f"  linker = {_quoted(linker)}",
        f"  libraries = {_quoted(libraries)}",
    ]
    (ROOT / folder).mkdir(parents=True, exist_ok=True)
    (ROOT / folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    run([*_ninja(), "-f", f"{folder}/build.ninja"])
    return ROOT / folder / f"{name}.so"
