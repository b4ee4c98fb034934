"""What a fused model was asked for, and the state of one call of it with labels."""

import dataclasses
import threading
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._autograd import needs_gradient
from ..._compat import may_be_in_backward, running_node, saved_tensor_hooks
from ..._device import policy_for
from ..._logits.cross_entropy import cross_entropy
from ..._logits.token_stats import TokenStats, token_stats
from . import _sharding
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
    metrics: bool | str = False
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
        self.used_logits_after_loss = False  # in the latest step

    def __call__(self, backbone: nn.Module, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        fusion, step = thread_state()
        if step is not None and fusion is self:
            self.reporter.watch(output, OTHER_LOSS)
        elif fusion is None and (backbone.training or not torch.compiler.is_compiling()):
            self.reporter.watch(output, NO_FORWARD)


class Step:
    """A step that keeps the logits. Its labels, and its stand-ins if it has any, point to it."""

    def __init__(self, fusion: Fusion, foreign: bool, wants_metrics: bool = False) -> None:
        self.fusion, self.foreign, self.wants_metrics = fusion, foreign, wants_metrics
        self.compiled, self.grad_enabled = torch.compiler.is_compiling(), torch.is_grad_enabled()
        self.reached = False  # a cross-entropy against the labels
        self.reached_other = False  # one of the head's logits against other targets
        # For each loss: its statistics, its targets, and which label each of those stands for.
        self.measured: list[tuple[TokenStats, Tensor, Tensor | None]] = []
        self.trains_metrics = wants_metrics and fusion.settings.metrics == "differentiable"
        self.lost: list[Tensor] = []  # origins whose labels have been overwritten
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

    def note_loss(
        self, loss: Tensor, stats: TokenStats | None, target: Tensor, origins: Tensor | None
    ) -> None:
        self.reached = True
        # Training on the metrics alone would leave out an option.
        is_enough = not self.fusion.settings.loss_options()
        if self.grad_enabled:
            self.fusion.reporter.note_loss(loss, *(stats[:2] if stats and is_enough else ()))
        if stats is not None:
            self.measured.append((stats, target, origins))

    def cross_entropy(
        self, logits: Tensor, target: Tensor, origins: Tensor | None, **options: Any
    ) -> Tensor:
        """The fused loss of computed logits against the labels."""
        # torch's loss does not need its input in backward, so a user's code is free to change it.
        if (
            self.foreign
            and needs_gradient(logits)
            and not policy_for(logits.device).copies_on_write
        ):
            logits = logits.clone()
        loss = cross_entropy(logits, target, **self.merge(options))
        self.note_loss(loss, self._stats(logits, target, options), target, origins)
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
        self.note_loss(loss, self._stats(log_probs, target, options), target, origins)
        return loss

    def _stats(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> TokenStats | None:
        if not self.wants_metrics or target.is_floating_point():
            return None
        dim, ignore_index = options.get("dim", min(1, logits.dim() - 1)), options["ignore_index"]
        stats = token_stats(
            logits if self.trains_metrics else logits.detach(),
            target,
            dim=dim,
            ignore_index=ignore_index,
        )
        prediction = torch.where(target == ignore_index, -1, stats.prediction)
        return TokenStats(stats.log_prob, stats.entropy, stats.logsumexp, prediction)


class HeadStep(Step):
    """A step that skips the logits, if it can. `holders` are the modules around and in the head."""

    def __init__(self, model: Any, foreign: bool, classes: int, holders: list[nn.Module]) -> None:
        fusion = model._fused_ce
        super().__init__(fusion, foreign, bool(fusion.settings.metrics) or not model.training)
        self.classes, self.saved_hooks = classes, saved_tensor_hooks()
        self.in_fsdp_unit = any(_sharding.is_fsdp_unit(module) for module in holders)
        self.in_zero_3 = "ds_id" in vars(model)
        self.expects_use_after_loss = not self.compiled and fusion.used_logits_after_loss
        self.is_alone = not self.compiled and not fusion.reporter.awaits_backward()
        self.heads: list[Any] = []
        self.compiler_cause: str | None = None  # why compiled code may not be given a stand-in
        self.stand_ins: list[weakref.ref[Any]] = []
        self.mode: Any = None  # while a head is running
        self.deferred = self.fell_back = self.used_logits_after_loss = self.checkpointed = False

    def fall_back(self, cause: str) -> None:
        """Says why the logits are computed after all."""
        if self.fell_back:
            return
        self.fell_back = True
        unused = " and ".join(self.fusion.settings.head_options())
        self.fusion.reporter.warn(
            f"fuse_lm_head computes the logits of {self.fusion.model_name}, because {cause}. The "
            "results are the same, but such a step holds the logits and their gradient in memory, "
            "as with fuse_loss." + (f" It does not apply {unused}." if unused else "")
        )

    def take_first_loss(self) -> bool:
        """Whether no other loss waits for backward. A checkpoint's replay could not tell."""
        is_first, self.is_alone = self.is_alone and saved_tensor_hooks() is None, False
        return is_first

    def living_stand_ins(self) -> list[Any]:
        return [logits for each in self.stand_ins if (logits := each()) is not None]

    def gather(self) -> None:
        """ZeRO-3 notices a parameter that is read outside its module. From then on it gathers it
        for the module that is running, in forward and in backward."""
        for module in [m for head in self.heads if self.in_zero_3 for m in head.modules()]:
            for name, _ in module.named_parameters(recurse=False):
                getattr(module, name)

    def leave_mode(self) -> None:
        if self.mode is not None:
            self.mode.__exit__(None, None, None)
            self.mode = None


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
