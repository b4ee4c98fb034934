"""The names under which pickles know our functions and classes."""

import sys

from . import _linear, distributed
from ._kernels import choice


def fix_names() -> None:
    """New pickles hold public names. Those of version 0.1 hold private ones, which must resolve."""
    package = sys.modules[__package__]
    for name in package.__all__:
        if callable(member := getattr(package, name)):
            member.__module__ = __package__
    older = {
        "_cross_entropy": package,
        "_token_losses": package,
        "_sharded_loss": distributed,
        "_backends": choice,
    }
    sys.modules.update({f"{__package__}.{name}": module for name, module in older.items()})
    vars(_linear)["linear_cross_entropy"] = package.linear_cross_entropy
