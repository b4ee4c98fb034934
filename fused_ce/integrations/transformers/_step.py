"""One call of a fused model with labels: its options, and whether it reached our loss."""

from typing import Any, NoReturn

from torch import Tensor

from ..._logits.cross_entropy import cross_entropy
from ..._logits.scriptable import current_reduction

KEEP_LOGITS = "Use fuse_loss(model) instead, which keeps the logits"
LEAVE_UNFUSED = "Leave this model unfused"


def refusal(function: str, model_class: type, cause: str, advice: str) -> NotImplementedError:
    name = f"{model_class.__name__} ({model_class.__module__}.{model_class.__qualname__})"
    return NotImplementedError(f"{function} cannot fuse {name}: {cause}. {advice}.")


class Step:
    def __init__(self, function: str, model_class: type, options: dict[str, float]) -> None:
        self.function, self.model_class, self.options = function, model_class, options
        self.reached = False

    def reach(self) -> None:
        self.reached = True

    def refuse(self, cause: str, advice: str) -> NoReturn:
        raise refusal(self.function, self.model_class, cause, advice)

    def merge(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options of the model's own call, with ours. The two may not disagree."""
        merged = dict(options)
        for name, ours in self.options.items():
            theirs = options.get(name, 0.0)
            if ours and theirs and ours != theirs:
                raise ValueError(
                    f"{self.function} was given {name}={ours}, but the loss of "
                    f"{self.model_class.__name__} already has {name}={theirs}. Set only one"
                )
            merged[name] = ours or theirs
        return merged

    def cross_entropy(self, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        self.reach()
        return cross_entropy(logits, target, **self.merge(options))


def bind_loss(
    input: Any,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[Any, Any, dict[str, Any]]:
    """Sorts the arguments of `F.cross_entropy` or `F.nll_loss` into input, target and options."""
    reduction = current_reduction(size_average, reduce, reduction)
    options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    return input, target, {**options, "label_smoothing": label_smoothing}
