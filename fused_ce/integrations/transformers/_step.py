"""What a fused model was asked for, and the state of one call of it with labels."""

import dataclasses
import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat import may_be_in_backward, running_node
from ..._logits.cross_entropy import cross_entropy
from ..._logits.token_stats import TokenStats, token_stats
from ._arguments import instances
from ._warnings import NO_FORWARD, OTHER_LOSS, Reporter

LOSS_OPTIONS = ("label_smoothing", "z_loss")
_HEAD_OPTIONS = ("chunk_size", "logits_dtype", "low_memory")
_STEP_KEY = "fused_ce.step"
_thread = threading.local()
_thread.fusion = _thread.step = None  # or a compiled model would be compiled again when they appear


@dataclasses.dataclass(frozen=True)
class Settings:
    function: str
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    evaluation: bool = False
    metrics: bool = False
    chunk_size: int | None = None
    logits_dtype: torch.dtype | None = None
    low_memory: bool = False

    def head_options(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: getattr(self, name) for name in _HEAD_OPTIONS if getattr(self, name)}

    def loss_options(self) -> dict[str, float]:
        """Those that are set."""
        return {name: float(getattr(self, name)) for name in LOSS_OPTIONS if getattr(self, name)}

    def describe(self) -> str:
        given = {name: value for name, value in vars(self).items() if name != "function" and value}
        return f"{self.function}({', '.join(f'{name}={value}' for name, value in given.items())})"


class Fusion:
    """All that a fused model holds of ours. It is also the forward hook of its backbone."""

    def __init__(self, settings: Settings, model_name: str) -> None:
        self.settings, self.model_name = settings, model_name
        self.reporter = Reporter(settings.function, model_name)
        self.has_loss = False  # some call has reached a cross-entropy against the labels
        self.used_logits_after_loss = False  # in the latest step

    def __call__(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        fusion, step = thread_state()
        if step is not None and fusion is self:
            self.reporter.watch(output, OTHER_LOSS)
        elif fusion is None and (backbone.training or not torch.compiler.is_compiling()):
            self.reporter.watch(output, NO_FORWARD)


class Measured(NamedTuple):
    """The statistics of one loss, and which label each of its targets stands for."""

    stats: TokenStats
    origins: Tensor


class Step:
    """A step that keeps the logits. Its labels, and its stand-ins if it has any, point to it."""

    def __init__(self, fusion: Fusion, foreign: bool, wants_metrics: bool = False) -> None:
        self.fusion, self.foreign, self.wants_metrics = fusion, foreign, wants_metrics
        self.compiled, self.grad_enabled = torch.compiler.is_compiling(), torch.is_grad_enabled()
        self.reached = False  # a cross-entropy against the labels
        self.reached_other = False  # one of the head's logits against other targets
        self.measured: list[Measured] = []
        self.returned = False

    def is_over(self) -> bool:
        """Labels that the model has kept or returned are then plain ones, except in a replay."""
        return self.returned and not torch.compiler.is_compiling() and not may_be_in_backward()

    def merge(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options of the model's own call, with ours. The two may not disagree."""
        settings = self.fusion.settings
        for name, ours in settings.loss_options().items():
            if options.get(name) and options[name] != ours:
                raise ValueError(
                    f"{settings.function} was given {name}={ours}, but the loss of "
                    f"{self.fusion.model_name} already has {name}={options[name]}. Set only one"
                )
        return {**options, **settings.loss_options()}

    def note_loss(self, loss: Tensor, stats: TokenStats | None, origins: Tensor | None) -> None:
        self.reached = True
        if self.grad_enabled:
            self.fusion.reporter.note_loss(loss)
        if stats is not None and origins is not None:
            self.measured.append(Measured(stats, origins))

    def cross_entropy(
        self, logits: Tensor, target: Tensor, origins: Tensor | None, **options: Any
    ) -> Tensor:
        """The fused loss of computed logits against the labels."""
        # torch's loss does not need its input in backward, so a user's code is free to change it.
        copies = self.foreign and logits.requires_grad and torch.is_grad_enabled()
        loss = cross_entropy(logits.clone() if copies else logits, target, **self.merge(options))
        self.note_loss(loss, self._stats(logits, target, options), origins)
        return loss

    def nll_loss(
        self, log_probs: Tensor, target: Tensor, origins: Tensor | None, **options: Any
    ) -> Tensor:
        """What a fused head comes to, if the model has taken the log_softmax of real logits."""
        if self.fusion.settings.z_loss:
            raise ValueError(
                f"z_loss needs the logits, but {self.fusion.model_name} gives its loss only their "
                "log_softmax whenever they are computed. Leave z_loss out"
            )
        if self.fusion.settings.label_smoothing:  # log-probabilities are their own logits
            return self.cross_entropy(log_probs, target, origins, **options)
        del options["label_smoothing"]
        loss = F.nll_loss(log_probs, target, **options)
        self.note_loss(loss, self._stats(log_probs, target, options), origins)
        return loss

    def _stats(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> TokenStats | None:
        if not self.wants_metrics or target.is_floating_point():
            return None
        dim, ignore_index = options.get("dim", min(1, logits.dim() - 1)), options["ignore_index"]
        stats = token_stats(logits.detach(), target, dim=dim, ignore_index=ignore_index)
        prediction = torch.where(target == ignore_index, -1, stats.prediction)
        return TokenStats(stats.log_prob, stats.entropy, stats.logsumexp, prediction)


def thread_state() -> tuple[Fusion | None, Step | None]:
    """The fused model whose forward this thread is in, and its step if it has labels."""
    return getattr(_thread, "fusion", None), getattr(_thread, "step", None)


def set_thread_state(fusion: Fusion | None, step: Step | None) -> None:
    _thread.fusion, _thread.step = fusion, step


def current_step() -> Step | None:
    """The step that this thread is running, or of which backward is replaying a part."""
    fusion, step = thread_state()
    if fusion is None and (node := running_node()) is not None:
        return node.metadata.get(_STEP_KEY)
    return step


def keep_for_replay(step: Step, inputs: Any, output: Any) -> None:
    """Leaves the step on its autograd nodes: any of them may start a replay, in any thread."""
    seen = {tensor.grad_fn for tensor in instances(Tensor, inputs)} | {None}
    nodes = [tensor.grad_fn for tensor in instances(Tensor, output)]
    while nodes:
        node = nodes.pop()
        # A leaf's node has no inputs, and outlives the step.
        if node not in seen and node.next_functions:
            seen.add(node)
            node.metadata.setdefault(_STEP_KEY, step)
            nodes += [earlier for earlier, _ in node.next_functions]
