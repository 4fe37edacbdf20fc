"""Casts, arithmetic and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ... import ops
from ...ops._activations import Gelu
from ...ops._elementwise import compute
from .table import Call, aten, is_number, pointwise, wide

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lax.logistic,
    "erfinv": lax.erf_inv,
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: lax.log(wide(x)) * math.log2(math.e),
    "log10": lambda x: lax.log(wide(x)) * math.log10(math.e),
}
# fmt: off
_FUNCTIONS |= {
    name: getattr(lax, name)
    for name in (
        "exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "erf", "erfc", "sin", "cos", "tan",
        "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    )
}
# fmt: on


def _unary(function: Callable[[Array], Array]) -> Callable[[Call, Array], Array]:
    def apply(call: Call, x: Array) -> Array:
        return function(x.astype(call.dtype))

    return apply


for _name, _function in _FUNCTIONS.items():
    pointwise(getattr(aten, _name).default)(_unary(_function))


@pointwise(aten._to_copy.default)
def cast(call: Call, x: Array, **_: Any) -> Array:
    return x.astype(call.dtype)


@pointwise(aten.add.Tensor, aten.add.Scalar)
def add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Array:
    if is_number(alpha, 1):
        return ops.add(a, b, device=call.device)
    return wide(a) + wide(alpha) * wide(b)


@pointwise(aten.sub.Tensor, aten.sub.Scalar)
def sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Array:
    if is_number(alpha, 1):
        return ops.sub(a, b, device=call.device)
    return wide(a) - wide(alpha) * wide(b)


@pointwise(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Array:
    return sub(call, b, a, alpha)


@pointwise(aten.mul.Tensor, aten.mul.Scalar)
def mul(call: Call, a: Any, b: Any) -> Array:
    return ops.mul(a, b, device=call.device)


@pointwise(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    return ops.div(a, b, device=call.device, rounding_mode=rounding_mode)


pointwise(aten.floor_divide.default, aten.floor_divide.Scalar)(
    functools.update_wrapper(functools.partial(div, rounding_mode="floor"), div)
)


@pointwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(call: Call, a: Any, b: Any) -> Array:
    a, b = (wide(jnp.asarray(x).astype(call.dtype)) for x in (a, b))
    return jnp.remainder(a, b)


@pointwise(aten.pow.Tensor_Scalar, fixed_numbers=True)
def power_of_number(call: Call, x: Array, exponent: Any) -> Array:
    x = x.astype(call.dtype)
    if exponent in (0, 1, 2, 3, -1, -2):
        return lax.integer_pow(x if exponent == 2 else wide(x), int(exponent))
    if exponent in (0.5, -0.5):
        return lax.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    return power(call, x, exponent)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(call: Call, base: Any, exponent: Any) -> Array:
    return jnp.power(wide(base), wide(exponent))


@pointwise(aten.atan2.default)
def atan2(call: Call, y: Array, x: Array) -> Array:
    return jnp.arctan2(wide(y), wide(x))


@pointwise(aten.hypot.default)
def hypot(call: Call, a: Array, b: Array) -> Array:
    return jnp.hypot(wide(a), wide(b))


@pointwise(aten.round.decimals, fixed_numbers=True)
def round_to_decimals(call: Call, x: Array, decimals: int) -> Array:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return jnp.round(wide(x) / scale) * scale
    return jnp.round(wide(x) * scale) / scale


@pointwise(aten.addcmul.default)
def addcmul(call: Call, x: Array, a: Array, b: Array, value: Any = 1) -> Array:
    return wide(x) + wide(value) * wide(a) * wide(b)


@pointwise(aten.addcdiv.default)
def addcdiv(call: Call, x: Array, a: Array, b: Array, value: Any = 1) -> Array:
    return wide(x) + wide(value) * wide(a) / wide(b)


@pointwise(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(call: Call, start: Array, end: Array, weight: Any) -> Array:
    return wide(start) + wide(weight) * (wide(end) - wide(start))


@pointwise(aten.silu.default)
def silu(call: Call, x: Array) -> Array:
    x = wide(x)
    return x / (1 + lax.exp(-x))


@pointwise(aten.silu_backward.default)
def silu_backward(call: Call, cotangent: Array, x: Array) -> Array:
    x = wide(x)
    gate = lax.logistic(x)
    return wide(cotangent) * gate * (1 + x * (1 - gate))


def _takes_tanh_form(call: Call, approximate: str) -> bool:
    honours_the_argument = call.compatible or call.device.soc.torch.exact_gelu
    return approximate == "tanh" or not honours_the_argument


@pointwise(aten.gelu.default)
def gelu(call: Call, x: Array, approximate: str = "none") -> Array:
    return Gelu(_takes_tanh_form(call, approximate))(call.context, x)


@pointwise(aten.gelu_backward.default)
def gelu_backward(call: Call, cotangent: Array, x: Array, approximate: str = "none") -> Array:
    do = functools.partial(compute, call.context)
    return wide(cotangent) * Gelu(_takes_tanh_form(call, approximate)).slope(do, 0, wide(x))


@pointwise(aten.tanh_backward.default)
def tanh_backward(call: Call, cotangent: Array, y: Array) -> Array:
    y = wide(y)
    return wide(cotangent) * (1 - y * y)


@pointwise(aten.sigmoid_backward.default)
def sigmoid_backward(call: Call, cotangent: Array, y: Array) -> Array:
    y = wide(y)
    return wide(cotangent) * ((1 - y) * y)
