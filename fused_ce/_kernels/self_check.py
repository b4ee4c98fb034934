"""Holds a backend to float64 on a few rows, before it takes a user's first call.

Its kernels come from the user's own compiler, and may never have met this hardware.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .._device import policy_for
from .arguments import REDUCTIONS, Inputs, Options
from .library import encode
from .schemas import Operators

# (copies of three rows, classes, dtype). Each dtype has machine code of its own. Short rows share
# a warp, a long one has a block, and a few long ones are split over blocks.
CASES = (
    (100, 10, torch.float32),
    (1, 26_651, torch.float32),
    (20, 1003, torch.bfloat16),
    (32, 53_303, torch.bfloat16),
    (100, 24, torch.float16),
    (1, 53_303, torch.float16),
)
_SUM = REDUCTIONS.index("sum")


class Capturing(RuntimeError):
    """The check has to wait, so no answer may be remembered."""


def why_wrong(name: str, operators: Operators, device: torch.device) -> str | None:
    """None if the backend is right on this device, else the cause and the cure."""
    if policy_for(device).is_capturing():
        raise Capturing(
            f"the {name} backend cannot check itself while a graph is being captured. "
            "Call the loss once before the capture."
        )
    # No mode, hook, autocast or tracer of the caller's follows into another thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_check, name, operators, device).result()


def _wait_for(device: torch.device) -> None:
    torch.ones((), device=device).item()


def _check(name: str, operators: Operators, device: torch.device) -> str | None:
    _wait_for(device)  # so that an earlier fault is not taken for ours
    try:
        for copies, classes, dtype in CASES:
            if what := _mismatch(operators, device, copies, classes, dtype):
                return (
                    f"it gave a wrong {what} for {3 * copies}×{classes} logits in {dtype}. "
                    "Please report that, with the output of `fused-ce check`."
                )
    except torch.OutOfMemoryError:
        raise  # it may pass, and an answer is kept for good
    except Exception as error:
        try:
            _wait_for(device)
        except RuntimeError:
            raise RuntimeError(
                f"fused_ce: the {name} backend crashed {device} while it checked itself. "
                "Start again with FUSED_CE_BACKEND=torch, and please report it."
            ) from error
        return f"it cannot run a kernel here ({error}). Check its requirements."
    return None


def _mismatch(
    operators: Operators, device: torch.device, copies: int, classes: int, dtype: torch.dtype
) -> str | None:
    # Multiples of the golden ratio fill [-6, 6) evenly, with no random numbers.
    spread = torch.arange(3 * classes, dtype=torch.float64) * 0.6180339887 % 1
    rows, target = (12 * spread - 6).view(3, classes).to(dtype), [0, -100, classes - 1]
    log_p, corners = rows.double().log_softmax(1), ([0, 2], [0, classes - 1])
    loss, gradient = -copies * log_p[corners].sum(), log_p.exp()
    gradient[corners] -= 1
    gradient[1] = 0

    # The operators are called bare, since `is_compiling()` is true in every thread or in none.
    logits = rows.to(device).expand(copies, 3, classes)
    call = encode(*Options()), *Inputs(logits, torch.tensor(target * copies, device=device))
    value, stats, *_ = operators.forward.default(*call, _SUM, 0)
    found = operators.backward.default(*call, stats, stats.new_ones(()))
    two_pass_value, _, _, two_pass_found, _ = operators.two_pass.default(*call, _SUM, 0, None, 1.0)
    results = {
        "loss": (value, loss),
        "gradient": (found, gradient),
        "two-pass loss": (two_pass_value, loss),
        "two-pass gradient": (two_pass_found, gradient),
    }
    return next((what for what, pair in results.items() if not _is_close(*pair)), None)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Each element is held to its own size, since zeros would pass any absolute bound."""
    info, found = torch.finfo(found.dtype), found.cpu()
    bound = (1e-4 + info.eps) * expected.abs() + info.eps * info.tiny
    extremes = found.aminmax(dim=0) if found.dim() else [found]  # of the copies
    return all(((each - expected).abs() <= bound).all() for each in extremes)
