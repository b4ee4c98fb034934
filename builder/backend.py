"""setuptools' build backend, except that it asks for torch only where none is installed.

A fixed requirement would download gigabytes, and hide whether the user's own torch has CUDA.
"""

from setuptools.build_meta import *  # noqa: F403

from .toolchain import TORCH_REQUIREMENT, python_with_torch


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return [] if python_with_torch() else [TORCH_REQUIREMENT]


get_requires_for_build_editable = get_requires_for_build_wheel
