"""One elementwise kernel, and helpers for the rules and derivatives that are written in it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._axes import Axes
from .._chips.device import Device
from .._dtypes import F32, FLOATS, Spec, is_inexact
from .._errors import UnmodelledOpError
from .._numerics import elementwise
from .._numerics.rounding import Mode
from .._order.hints import materialize
from .._plan.plan import Plan, Signature
from .._plan.routing import route_cast, route_op
from ._kernels import computed_once, engine_mode
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._tables import tabulated, tabulated_on_the_fly

_SHORT_FUNCTIONS = ("add", "sub", "mul", "fma")
_OWN_OPERATORS = (
    "add",
    "sub",
    "mul",
    "exp",
    "sqrt",
    "cos",
    "log",
    "rsqrt",
    "erf",
    "sin",
    "pow",
    "tanh",
)
_OPERATORS = {"div": "real_div", "logistic": "sigmoid", "fma": "mul"}
_OPERATORS |= {name: name for name in _OWN_OPERATORS}


def _of_one(x: Array, name: str, dtype: np.dtype, mode: Mode) -> Array:
    return elementwise.apply(name, x, dtype=dtype, mode=mode)


@dataclasses.dataclass(frozen=True)
class Elementwise(Op):
    """A function of `_numerics.elementwise`, or "cast".

    Attributes:
        reduction: the name of the sum that a broadcast operand's gradient takes. It may race, which
            is why this op carries a key.
        fused: as in `Context`.
        squares: whether it multiplies an array by itself, which takes fewer steps. `bind` sets it.
    """

    name: str
    dtype: np.dtype
    reduction: str = "sum"
    fused: bool = False
    squares: bool = False

    takes_key = True

    def check(self, device: Device, operands: Specs) -> Signature:
        output = Spec(broadcast(*(x.shape for x in operands)), self.dtype)
        if self.name == "cast":
            return Signature(output, route_cast(operands[0].dtype, self.dtype, device))
        route = route_op(_OPERATORS.get(self.name, "other"), operands[0].dtype, device)
        wide = is_inexact(self.dtype) and self.dtype.itemsize >= 8
        if self.dtype not in FLOATS and not (wide and self.name in elementwise.ARITHMETIC):
            raise UnmodelledOpError(
                f"jnpu models {self.name} in float32, float16 and bfloat16 only. "
                "Cast to one of them."
            )
        return Signature(output, route)

    def retyped(self, dtype: np.dtype) -> Op | None:
        return None if self.name == "cast" else super().retyped(dtype)

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        mode = engine_mode(plan)
        if self.name == "cast":
            return elementwise.cast(operands[0], self.dtype, mode.saturate)
        if self.fused:
            mode = mode._replace(flush=True)
        if self.squares:
            operands = [operands[0]] * 2
        if len(operands) == 1:
            result = tabulated(_of_one, operands[0], self.name, self.dtype, mode)
        elif self.name not in _SHORT_FUNCTIONS and operands[1].size == 1:

            def of_first(x: Array) -> Array:
                return elementwise.apply(self.name, x, operands[1], dtype=self.dtype, mode=mode)

            result = tabulated_on_the_fly(of_first, operands[0])
        else:
            result = elementwise.apply(self.name, *operands, dtype=self.dtype, mode=mode)
        if self.name not in _SHORT_FUNCTIONS:
            return materialize(result)
        # A fused derivative has few steps, and storing each would cost more than repeating it.
        return result if self.fused else computed_once(result)

    def bind(self, context: Context, *operands: Array) -> Array:
        squares = self.name == "mul" and operands[0] is operands[1]
        return Op.bind(dataclasses.replace(self, squares=squares), context, *operands)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        return tangent_of(context._replace(fused=self.fused), self.name, result, operands, tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        from ._sum import unbroadcast  # A sum's derivative is written in this op, and the reverse.

        context = context._replace(fused=self.fused)
        if self.name in ("mul", "div"):
            cotangent = compute(context, self.name, cotangent, operands[1 - position])
        elif self.name == "sub" and position == 1:
            is_summed = cotangent.shape != operands[1].shape
            if self.fused and is_summed and not context.device.saturates:
                # The same bits as a sum of negated terms, whose zero is +0 too. Where negating a
                # term saturates it, they differ.
                total = unbroadcast(context, cotangent, operands[1], self.reduction)
                return compute(context, "sub", 0.0, total)
            cotangent = compute(context, "mul", cotangent, -1)
        return unbroadcast(context, cotangent, operands[position], self.reduction)


def compute(
    context: Context, name: str, *operands: Array | float, dtype: np.dtype | None = None
) -> Array:
    """One elementwise function of operands of equal rank. Numbers take the first array's dtype."""
    like = next(x for x in operands if not isinstance(x, int | float))
    arrays = [
        lax.full((1,) * like.ndim, x, like.dtype) if isinstance(x, int | float) else x
        for x in operands
    ]
    op = Elementwise(name, dtype or like.dtype, fused=context.fused and name != "cast")
    return op(context.without_key(), *arrays)


def cast(context: Context, x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else compute(context, "cast", x, dtype=dtype)


@dataclasses.dataclass(frozen=True)
class Broadcast(Op):
    """Gives its first operand the shape of its second, whose values it ignores."""

    name = "broadcast"

    def check(self, device: Device, operands: Specs) -> Signature:
        dtype = operands[0].dtype
        output = Spec(broadcast(*(x.shape for x in operands)), dtype)
        return Signature(output, route_cast(F32, F32, device))

    def retyped(self, dtype: np.dtype) -> Op | None:
        return None

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        return materialize(operands[0])  # Or else it would be computed for each copy.

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        return self(context, tangents[0], operands[1])

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        from ._sum import unbroadcast  # As above.

        return unbroadcast(context, cotangent, operands[0])


def spread(context: Context, x: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts a tangent. Transposing a plain broadcast would leave a sum to the host."""
    return x if x.shape == shape else Broadcast()(context, x, jnp.zeros(shape, bool))


def add_tangents(context: Context, like: Array, *tangents: Array | None) -> Array:
    """The sum of the tangents that are not None, with the shape and dtype of `like`."""
    terms = [cast(context, tangent, like.dtype) for tangent in tangents if tangent is not None]
    total = functools.reduce(functools.partial(compute, context, "add"), terms)
    return spread(context, total, like.shape)


def product_tangent(
    op: Op, context: Context, result: Array, operands: Arrays, tangents: Tangents
) -> Array:
    """The JVP of an op that multiplies its first two operands and adds the rest."""
    a, b = operands[:2]
    da, db, *added = tangents
    left = None if da is None else op(context, da, b)
    right = None if db is None else op(context, a, db)
    return add_tangents(context, result, left, right, *added)


def tangent_of(
    context: Context, name: str, result: Array, operands: Arrays, tangents: Tangents
) -> Array:
    """The tangent of `result = name(*operands)`, for the functions that ops' derivatives use."""

    def scaled(tangent: Array | None, factor: Array | float) -> Array | None:
        return None if tangent is None else compute(context, "mul", tangent, factor)

    add = functools.partial(add_tangents, context, result)
    match name, operands, tangents:
        case (("add" | "cast"), _, _):
            return add(*tangents)
        case "sub", _, [da, db]:
            return add(da, scaled(db, -1))
        case (("mul" | "fma"), [a, b, *_], [da, db, *added]):
            return add(scaled(da, b), scaled(db, a), *added)
        case "div", [_, b], [da, db]:
            numerator = add(da, scaled(db, jnp.negative(result)))
            return compute(context, "div", numerator, b, dtype=result.dtype)
        case "exp", _, [da]:
            return add(scaled(da, result))
        case "rsqrt", [a], [da]:
            slope = compute(context, "mul", compute(context, "div", result, a), -0.5)
            return add(scaled(da, slope))
    raise UnmodelledOpError(
        f"{name} has no derivative here. Differentiate inside emulate: emulate(jax.grad(f))."
    )
