"""Elementary functions. Those of libdevice differ by vendor, and the interpreter lacks them."""

import triton
import triton.language as tl

from .problem import LARGE_CAP, T, Tuple

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def decay(d: T, gain: T) -> T:
    return tl.exp2(d * (gain * LOG2E))


@triton.jit
def tanh(x: T, scale: T, CAP: tl.constexpr) -> T:
    """Of scale * x. The fmas are explicit, so that every kernel rounds one logit alike."""
    e = tl.exp2(tl.abs(x) * (scale * (-2 * LOG2E)))
    # Triton's division guards a range that 1 + e cannot reach. This and a Newton step cost less.
    total = 1 + e
    reciprocal = tl.rsqrt(total * total)
    reciprocal = tl.fma(reciprocal, tl.fma(-total, reciprocal, 1.0), reciprocal)
    size = tl.fma(-e, reciprocal, reciprocal).to(tl.int32, bitcast=True)
    u = (size | (x.to(tl.int32, bitcast=True) & -0x80000000)).to(tl.float32, bitcast=True)
    if CAP == LARGE_CAP:  # that errs by 1e-7 even near 0, and the cap multiplies the error
        y = x * scale
        y2 = y * y
        series = -0.33332598 + y2 * (0.13313116 + y2 * (-0.052211806 + y2 * 0.015612634))
        u = tl.where(y2 < 0.36, tl.fma(y * y2, series, y), u)
    return u


@triton.jit
def expm1_small(x: T) -> T:
    """For |x| < 1/4."""
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    return x + x * x * (0.5 + x * (1 / 6 + x * tail))


@triton.jit
def log1p_parts(w: T, one_plus_w: T) -> Tuple:
    """log(1 + w) as `coarse - deficit`, where coarse is w itself if |w| < 1/3.

    So w - log(1 + w) does not cancel either. `one_plus_w` must be a positive normal number.
    """
    bits = one_plus_w.to(tl.int32, bitcast=True)
    exponent = (bits - 0x3F2AAAAB) & -0x800000  # of the power of 2 that leaves from 2/3 to 4/3
    f = tl.where(exponent == 0, w, (bits - exponent).to(tl.float32, bitcast=True) - 1)
    tail = 0.16482425 + f * (-0.14145663 + f * (0.1504627 + f * -0.13287693))
    series = 0.49999985 + f * (-0.3333334 + f * (0.25004157 + f * (-0.20002238 + f * tail)))
    return f + exponent.to(tl.float32) * (LN2 / 0x800000), f * f * series


@triton.jit
def log_of_sum(excess: T) -> T:
    """Of 1 + excess. A row of only -inf has a sum of 0, and no distribution."""
    coarse, deficit = log1p_parts(excess, 1 + excess)
    return tl.where(excess > -1, coarse - deficit, float("nan"))


@triton.jit
def log_of_ratio(numerator: T, denominator: T, difference: T) -> T:
    """Of two sums, whose difference is known better than they are. Exactly 0 if that is."""
    coarse, deficit = log1p_parts(difference / denominator, numerator / denominator)
    return tl.where((numerator > 0) & (denominator > 0), coarse - deficit, float("nan"))
