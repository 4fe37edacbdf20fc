"""Prints the fitted coefficients that `jnpu/_numerics` holds. Needs SciPy."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special


def show(name: str, fn: Callable[[np.ndarray], np.ndarray], degree: int) -> None:
    """Interpolates `fn` at the Chebyshev points of [-1, 1]."""
    coefficients = chebyshev.cheb2poly(chebyshev.chebinterpolate(fn, degree))
    x = np.linspace(-1, 1, 20_001)[1:-1]
    fitted = np.polyval(coefficients[::-1], x)
    error = np.abs(fitted / fn(x) - 1).max()
    rounded = tuple(float(f"{coefficient:.13g}") for coefficient in coefficients)
    print(f"# relative error {error:.1e}")
    print(f"{name} = {rounded}")


def scaled_erfc(t: np.ndarray) -> np.ndarray:
    """erfc(x) exp(x^2) (x + 3), where t = 1.5 - 7.5 / (x + 3) maps [0, 12] onto [-1, 1]."""
    x = 7.5 / (1.5 - t) - 3
    return special.erfcx(x) * (x + 3)


def inverse_erf_ratio(w: np.ndarray) -> np.ndarray:
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    x = np.sqrt(-np.expm1(-w))
    return special.erfcinv(np.exp(-w) / (1 + x)) / x


def show_exp() -> None:
    """Fits (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2."""
    half = np.log(2) / 2
    fit = chebyshev.Chebyshev.interpolate(lambda r: (np.expm1(r) - r) / r**2, 5, [-half, half])
    coefficients = fit.convert(kind=np.polynomial.Polynomial).coef
    rounded = coefficients.astype(np.float32)  # So that their products are exact in float64.
    print(f"_EXP_TAIL = {tuple(rounded.tolist())}")


if __name__ == "__main__":
    show_exp()
    show("_SCALED_ERFC", scaled_erfc, 12)
    show("_ERF_INV_CENTRE", lambda t: inverse_erf_ratio(2 * (t + 1)), 10)
    show("_ERF_INV_TAIL", lambda t: inverse_erf_ratio((t + 3) ** 2), 14)
