"""A model's output without its logits, and the metrics that take their place."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..._compat import constant_under_dynamo
from ._arguments import instances, replaced
from ._labels import FIRST_ORIGIN
from ._lazy_logits import LazyLogits, compute
from ._step import HeadStep

# With the value of each where a label is ignored or never predicted.
METRICS = {"prediction": -1, "log_prob": 0.0, "entropy": 0.0}
_LOGITS_FIELDS = ("logits", "prediction_logits")
_classes: dict[tuple[type, tuple[str, ...]], Any] = {}


def finish_output(step: HeadStep, output: Any, labels: Tensor) -> Any:
    """Puts None for the logits that were skipped, and adds the metrics if they are wanted."""
    for logits in instances(LazyLogits, output):
        if not logits.tape.root().has_loss:
            compute(logits, "it returns logits that no cross-entropy has taken")
    given, value = dict(output.items()) if isinstance(output, dict) else {}, lambda x: x.slot.value
    lazy = [key for key, item in given.items() if instances(LazyLogits, item)]
    metrics = _metrics(step, labels) if step.wants_metrics else {}
    # With metrics the output has one shape, whether or not the logits had to be computed.
    fields = {key: replaced(LazyLogits, value, item) for key, item in given.items()}
    skipped = [key for key in fields if fields[key] is None]
    if metrics:
        skipped += [k for k in fields if k not in skipped and (k in _LOGITS_FIELDS or k in lazy)]
    kept = {key: item for key, item in fields.items() if key not in skipped}
    if isinstance(output, dict) and hasattr(output, "to_tuple") and (skipped or metrics):
        rebuilt = _rebuild(type(output), tuple(skipped), kept | metrics)
        for name, item in vars(output).items() if step.foreign else ():  # it may have set some
            if name not in fields and item is not None:
                setattr(rebuilt, name, item)
        return rebuilt
    if isinstance(output, dict) and metrics:
        return type(output)(**kept, **metrics)
    output = replaced(LazyLogits, value, output)
    if metrics and type(output) in (tuple, list):
        return (*output, *metrics.values())
    if metrics:
        step.fusion.reporter.warn(
            f"fuse_lm_head has no place for the metrics in the {type(output).__name__} that "
            f"{step.fusion.model_name} returns. Return a ModelOutput, a dict or a plain tuple."
        )
    return output


def _metrics(step: HeadStep, labels: Tensor) -> dict[str, Tensor]:
    """Each label's statistics, from the first position that had it as its target."""
    count, device = labels.numel(), labels.device
    if not step.measured or any(origins is None for *_, origins in step.measured):
        step.fusion.reporter.warn(
            f"fuse_lm_head cannot tell which label each target of {step.fusion.model_name} stands "
            "for, so its output has no prediction, log_prob or entropy."
        )
        return {}
    stats, targets, places = zip(*step.measured, strict=True)

    def joined(parts: Any, missing: float) -> Tensor:
        """A last entry holds the value for a label that has none."""
        flat = [part.reshape(-1).to(device) for part in parts]
        return torch.cat([*flat, flat[0].new_full((1,), missing)])

    rows = {k: joined([getattr(each, k) for each in stats], x) for k, x in METRICS.items()}
    origins, own = joined(places, 0) - FIRST_ORIGIN, labels.reshape(-1)
    origins = torch.where((origins >= 0) & (rows["prediction"] >= 0), origins, count)
    last = origins.shape[0] - 1
    first = origins.new_full((count + 1,), last)
    first = first.scatter_reduce(0, origins, torch.arange(last + 1, device=device), "amin")
    # A model may have put another class in place of a label, as to mask that loss afterwards.
    first = torch.where(joined(targets, 0)[first[:count]] == own, first[:count], last)
    return {name: values[first].view(labels.shape) for name, values in rows.items()}


def _rebuild(base: type, skipped: tuple[str, ...], items: dict[str, Any]) -> Any:
    """Pickles name this function."""
    _make_class(base, skipped)
    kind = _classes[base, skipped]
    given = {**{key: None for key in skipped}, **items}  # the logits may have no default
    output = kind(**{key: item for key, item in given.items() if key in kind.__dataclass_fields__})
    for key, item in items.items():
        if key not in kind.__dataclass_fields__:
            output[key] = item
    return output


@constant_under_dynamo
def _make_class(base: Any, skipped: tuple[str, ...]) -> bool:
    """A subclass of a `ModelOutput`, since accelerate and DDP rebuild outputs from their class.

    By key, which is how `Trainer` reads it, the metrics come straight after the loss. By number,
    every field keeps its place: the logits are None, and the metrics come last.
    """
    if (base, skipped) in _classes:
        return True
    names = [field.name for field in dataclasses.fields(base)]

    # torch 2.11 cannot trace these lookups.
    stock_post_init, stock_getitem = base.__post_init__, base.__getitem__

    def post_init(self: Any) -> None:
        stock_post_init(self)
        for name in (*METRICS, *names) if "prediction" in self else ():
            if name in self and name != "loss":
                self.move_to_end(name)

    def to_tuple(self: Any) -> tuple[Any, ...]:
        known = [name for name in names if name in skipped or name in self]
        others = [key for key in self if key not in names and key not in METRICS]
        return tuple(self.get(key) for key in (*known, *others, *(m for m in METRICS if m in self)))

    def getitem(self: Any, key: Any) -> Any:
        is_skipped = isinstance(key, str) and key in skipped
        return self.get(key) if is_skipped else stock_getitem(self, key)

    members = {
        "__module__": __name__,
        "__getitem__": getitem,
        "__post_init__": post_init,
        "__reduce__": lambda self: (_rebuild, (base, skipped, dict(self))),
        "to_tuple": to_tuple,
    }
    added = [(name, Any, dataclasses.field(default=None)) for name in METRICS if name not in names]
    kind: Any = dataclasses.make_dataclass(base.__name__, added, bases=(base,), namespace=members)
    _classes[base, skipped] = kind
    return True
