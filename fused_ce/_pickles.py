"""Private names that pickles of earlier versions hold."""

import sys

from . import _linear, distributed
from ._kernels import choice


def restore_old_names() -> None:
    package = sys.modules[__package__]
    older = {
        "_cross_entropy": package,
        "_token_losses": package,
        "_sharded_loss": distributed,
        "_logits.sharded": distributed,
        "_backends": choice,
    }
    sys.modules.update({f"{__package__}.{name}": module for name, module in older.items()})
    vars(_linear)["linear_cross_entropy"] = package.linear_cross_entropy
