"""Opens the models that version 0.1 pickled, which name its private modules."""

import sys

from . import _bypass, _deferred, _tracing


def register_old_modules() -> None:
    """Unpickling imports the parent package first, and then finds these already there."""
    for module in (_bypass, _deferred, _tracing):
        sys.modules[module.__name__.replace(".transformers.", ".")] = module
