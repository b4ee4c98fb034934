"""Adds the CPU and CUDA libraries to the package. One that cannot be built leaves a note why."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

from builder.libraries import build_cpu, build_cuda
from builder.toolchain import BuildError, find_torch

BUILDS = {"cpu": build_cpu, "cuda": build_cuda}


class BuildLibraries(build_ext):
    def run(self) -> None:
        super().run()
        # Python started in the checkout imports its fused_ce, not the installed one.
        if not self.inplace:
            self.copy_extensions_to_source()

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".abi3.so"

    def build_extension(self, extension: Extension) -> None:
        name = extension.name.rpartition("_")[2]
        library = Path(self.get_ext_fullpath(extension.name))
        note = library.with_name(f"_{name}.missing")
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)
        note.unlink(missing_ok=True)
        try:
            BUILDS[name](library, find_torch())
        except BuildError as error:
            if os.environ.get(f"FUSED_CE_REQUIRE_{name.upper()}") == "1":
                sys.exit(f"fused_ce: the {name} library is required, but {error}.")
            print(f"fused_ce: going on without the {name} library: {error}.", file=sys.stderr)
            note.write_text(f"{error}, then reinstall fused_ce.")

    def copy_extensions_to_source(self) -> None:
        """Brings the notes along, and clears what an older build left."""
        for extension in self.extensions:
            stem = extension.name.rpartition(".")[2]
            for old in Path("fused_ce").glob(f"{stem}.*"):
                old.unlink()
            for new in Path(self.build_lib, "fused_ce").glob(f"{stem}.*"):
                self.copy_file(str(new), "fused_ce")


class WheelForEveryPython(bdist_wheel):
    """torch loads the libraries, and they call no Python, so they suit a free-threaded one too."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"fused_ce._{name}", [], optional=True) for name in BUILDS],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForEveryPython},
)
