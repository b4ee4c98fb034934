"""Calls a backend's operators, and says what each does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import has_saved_tensor_hooks
from .arguments import KERNEL_DTYPES, REDUCTIONS, Inputs, Options, Results, dtype_code
from .backends import BACKENDS
from .library import Operator
from .schemas import FAKES

# One operator for every backend. A checkpoint's replay must meet the operators that it recorded,
# and may come after `use_backend` has ended.
_REPLAYABLE_FORWARD = Operator(
    "replayable_forward(str options, Tensor logits, Tensor? target, Tensor? soft_target, "
    "Tensor? weight, Tensor? sample_weight, Tensor? denominator, int reduction, int dtype, "
    "str backend) -> (Tensor, Tensor, Tensor?, Tensor?)",
    run=lambda *arguments: BACKENDS[arguments[-1]].operators.forward(*arguments[:-1]),
    fake=lambda *arguments: FAKES.forward(*arguments[:-1]),
)


def forward(
    backend: str,
    inputs: Inputs,
    options: Options,
    *,
    reduction: str = "none",
    dtype: torch.dtype | None = None,
) -> Results:
    """The value has `dtype` if that is a 16-bit one, and otherwise the statistics' dtype."""
    arguments = (*inputs, REDUCTIONS.index(reduction), dtype_code(dtype))
    if not torch.compiler.is_compiling() and has_saved_tensor_hooks():
        return Results(*_REPLAYABLE_FORWARD(options, *arguments, backend))
    return Results(*BACKENDS[backend].operators.forward(options, *arguments))


def two_pass(
    backend: str,
    inputs: Inputs,
    options: Options,
    *,
    reduction: str,
    guess: float | Tensor,
    dtype: torch.dtype | None = None,
) -> tuple[Results, Tensor]:
    """A reduced cross-entropy with its gradient, and the upstream gradient that this is right for.

    That is `guess`, rounded to the value's dtype as the real one will be. It is a copy, because a
    loss scale changes.
    """
    device = inputs.logits.device
    given: tuple[Tensor | None, float]
    if isinstance(guess, Tensor) and (device.type == "cpu" or not guess.is_cpu):
        wanted = guess.dtype if guess.dtype in KERNEL_DTYPES else torch.float32
        given = guess.to(device, wanted).reshape(()), 0.0
    else:  # a copy to the device would be a launch
        given = None, float(guess)
    operator, code = BACKENDS[backend].operators.two_pass, REDUCTIONS.index(reduction)
    found = operator(options, *inputs, code, dtype_code(dtype), *given)
    value, stats, divisor, gradient, saved_guess = found
    return Results(value, stats, divisor, gradient=gradient), saved_guess


def forward_into(
    backend: str, inputs: Inputs, options: Options, *, upstream: Tensor, gradient: Tensor
) -> Tensor:
    """Returns each position's cross-entropy, and writes `gradient`, which may be the logits."""
    return BACKENDS[backend].operators.forward_into(options, gradient, *inputs, upstream)


def backward(
    backend: str,
    inputs: Inputs,
    options: Options,
    stats: Tensor,
    upstream: Tensor,
    out: Tensor | None = None,
    expected_upstream: Tensor | None = None,
    seen_upstream: Tensor | None = None,
) -> Tensor:
    """The gradient of the logits. `upstream` is 0-d, or shaped like the unreduced value.

    `out` may be the logits. It is left as it is if `upstream` is the one expected. `seen_upstream`
    receives `upstream`, as the guess for the next step.
    """
    kernels = BACKENDS[backend].operators
    if out is not None:
        guesses = (expected_upstream, seen_upstream)
        kernels.backward_into(options, out, *inputs, stats, upstream, *guesses)
        return out
    if torch.compiler.is_compiling():  # Inductor may pad the rows of what has any
        stats, upstream = stats.flatten(), upstream.flatten() if upstream.dim() else upstream
    return kernels.backward(options, *inputs, stats, upstream)


def pack(backend: str, *, stats: Tensor, target: Tensor, header: Sequence[int]) -> Tensor:
    """One rank's message, flat and in the dtype of `stats`, which may be empty.

    It is the words of HEADER and then the statistics. The last word is not given: it is the sum
    of `target[i] * (2 * i + 1) ** 2`, modulo 2 ** 64.
    """
    return BACKENDS[backend].operators.pack(Options(), stats, target, header)


def merge(
    backend: str, inputs: Inputs, options: Options, *, messages: Tensor, reduction: str = "none"
) -> Results:
    """Whole rows' cross-entropy from the ranks' messages, one in each row; reads no logits.

    Messages may be bare statistics. If they have headers, it fails, by an assertion on a GPU,
    unless no rank has an error, all agree on the last three words, and the shards tile the size.
    """
    tensors = (messages, inputs.target, inputs.weight, inputs.sample_weight, inputs.denominator)
    operator = BACKENDS[backend].operators.merge
    return Results(*operator(options, *tensors, REDUCTIONS.index(reduction)))
