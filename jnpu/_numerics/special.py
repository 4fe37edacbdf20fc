"""The error function and its relatives, on the terms of `elementary.py`."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .elementary import exp, log1p, polynomial, reciprocal, sqrt, times
from .rounding import choose

_TWO_OVER_SQRT_PI = 1.1283791670955126
_ERF_SERIES = [_TWO_OVER_SQRT_PI * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(8)]

# From tools/fit_polynomials.py, which defines each variable.
# fmt: off
_SCALED_ERFC = (
    1.276978381553, -0.9286221088882, 0.5166663841969, -0.2132215483319,
    0.05928101922194, -0.007418945419345, -0.001535490237111, 0.0007184315576488,
    1.537770872075e-05, -5.252678960547e-05, 1.02355972566e-06, 3.35555120342e-06,
    -3.838780001317e-08,
)
_ERF_INV_CENTRE = (
    1.377215211515, 0.4995361431993, -0.007872574753485, -0.01353729647064,
    0.003455016469786, 0.0002432280366777, -0.0003120340962578, 3.913128907323e-05,
    1.784307196508e-05, -5.113031947572e-06, -4.432230815093e-07,
)
_ERF_INV_TAIL = (
    2.832976798728, 1.001675277913, 0.009445521928677, -0.007643851315755,
    0.005685185645822, -0.003558294591334, 0.001483699357587, -0.0001513214911256,
    -0.0002829166587286, 0.0002116240879635, -4.708208141698e-05, -3.128157720009e-05,
    2.302240415399e-05, 1.893992399952e-07, -2.774406311801e-06,
)
# fmt: on


def erfc(x: Array) -> Array:
    size = choose(lax.abs(x) > 12.0, 12.0, lax.abs(x))  # erfc(12) is 0 in float32.
    inverse = reciprocal(size + 3.0)
    envelope = times(exp(-times(size, size)), inverse)
    t = 1.5 - times(inverse, 7.5)  # Maps [0, 12] onto [-1, 1].
    tail = times(envelope, polynomial(t, _SCALED_ERFC))
    return choose(x < 0, 2.0 - tail, tail)


def erf(x: Array) -> Array:
    size = lax.abs(x)
    small = size < 0.5  # Where 1 - erfc would cancel.
    series = times(size, polynomial(times(x, x), _ERF_SERIES))
    magnitude = choose(small, series, 1.0 - erfc(size))
    return jnp.copysign(magnitude, x)


def erf_inv(x: Array) -> Array:
    w = -log1p(-times(x, x))
    centre = polynomial(times(w, 0.5) - 1.0, _ERF_INV_CENTRE)
    tail = polynomial(sqrt(w) - 3.0, _ERF_INV_TAIL)
    ratio = choose(w < 4.0, centre, tail)  # erf_inv(x) / x
    ratio = choose(w == np.inf, np.inf, ratio)
    return times(x, ratio)
