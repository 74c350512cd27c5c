"""exp, log and the like from float64 arithmetic alone, because every libm rounds them its own way.

They run as plain Python (in schedules) and inside kernels, to the same bits.
"""

import math

import numpy as np
from numba.extending import register_jitable

from mnistlab.numerics.runtime.lanes import double_square_root

LN2 = 0.6931471805599453
ROUNDER = 6755399441055744.0  # 1.5 * 2^52: adding it rounds to a whole number, held in the low bits

# Taylor coefficients, highest power first.
EXP = tuple(1 / math.factorial(n) for n in range(11, -1, -1))
ATANH = tuple(1 / n for n in range(17, 0, -2))
COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(14, -1, -1))
# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(14, -1, -1))
ATAN = tuple((-1) ** n / (2 * n + 1) for n in range(20, -1, -1))
ERF = tuple((-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10, -1, -1))
PI_HIGH, PI_LOW = 3.1415926218032837, 3.178650954705639e-08  # the first has 26 bits, so multiples are exact
# Giles, "Approximating the erfinv function": to float32's precision, in the middle and in the tails.
ERFINV = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
ERFINV_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


@register_jitable
def polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@register_jitable
def exp(x: float) -> float:
    """Saturates beyond +-700, far outside the range of float32."""
    x = -700.0 if x < -700.0 else 700.0 if x > 700.0 else x
    shifted = x * (1 / LN2) + ROUNDER
    power_of_two = np.int64(((np.float64(shifted).view(np.int64) + 1023) & 2047) << 52).view(np.float64)
    return polynomial(EXP, x - (shifted - ROUNDER) * LN2) * power_of_two


@register_jitable
def log(x: float) -> float:
    if not 0 < x < math.inf:
        return -math.inf if x == 0 else x if x > 0 else math.nan
    bits = np.float64(x).view(np.int64)
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    return exponent * LN2 + 2 * ratio * polynomial(ATANH, ratio * ratio)


@register_jitable
def cos(x: float) -> float:
    """For x between -pi and pi."""
    return polynomial(COS, x * x)


@register_jitable
def erfc(x: float) -> float:
    tail = polynomial(ERFC, 1 / (1 + 0.3275911 * abs(x))) * exp(-x * x)
    return tail if x >= 0 else 2 - tail


@register_jitable
def sin_and_cos(x: float) -> tuple[float, float]:
    """The error grows past float32's when x does past 1e8."""
    half_turns = (x * (1 / math.pi) + ROUNDER) - ROUNDER
    sign = 1.0 if (half_turns / 2 + ROUNDER) - ROUNDER == half_turns / 2 else -1.0
    x = x - half_turns * PI_HIGH - half_turns * PI_LOW
    return sign * x * polynomial(SIN, x * x), sign * cos(x)


@register_jitable
def atan(x: float) -> float:
    y, base = abs(x), 0.0
    if y > 2.414213562373095:
        y, base = -1 / y, math.pi / 2
    elif y > 0.414213562373095:
        y, base = (y - 1) / (y + 1), math.pi / 4
    angle = base + y * polynomial(ATAN, y * y)
    return -angle if x < 0 else angle


@register_jitable
def erf(x: float) -> float:
    return 1.1283791670955126 * x * polynomial(ERF, x * x) if abs(x) < 1 else 1 - erfc(x)


@register_jitable
def erfinv(x: float) -> float:
    """For kernels only."""
    w = -log((1 - x) * (1 + x))
    if w < 5:
        return x * polynomial(ERFINV, w - 2.5)
    return x * (math.inf if w == math.inf else polynomial(ERFINV_TAILS, double_square_root(w) - 3))


def power(base: float, exponent: int) -> float:
    """By repeated squaring; Python's `**` calls libm."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result
