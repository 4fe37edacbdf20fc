"""SwiGLU, GELU and the rotary embedding: kernels that work in float32 and round once."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Axes
from .._chips.device import Device
from .._dtypes import F32, Spec
from .._errors import ArgumentError, DtypeError
from .._numerics.elementwise import decay, fused
from .._order.hints import materialize
from .._order.row_blocks import in_row_blocks
from .._plan.plan import Plan, Signature
from .._plan.routing import Route, route_op
from ._call import call_op, checked_axis, with_rank
from ._elementwise import add_tangents, cast, compute
from ._kernels import finish, offered_route, require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._tables import tabulated

Arithmetic = Callable[..., Array]
"""`do(name, *operands)`: one rounded float32 operation, inside a kernel or as an op of its own."""

_GELU_SLOPE = 1.595769121
_GELU_CUBE = 0.044715


class Pointwise(Op):
    """A formula of float32 operations, rounded to the first operand's dtype at the end."""

    fused_derivative = True

    @abc.abstractmethod
    def route(self, device: Device, x: Spec) -> Route: ...

    @abc.abstractmethod
    def formula(self, plan: Plan, *operands: Array) -> Array: ...

    @abc.abstractmethod
    def slope(self, do: Arithmetic, position: int, *operands: Array) -> Array:
        """The derivative by the operand at `position`."""

    def check(self, device: Device, operands: Specs) -> Signature:
        output = Spec(broadcast(*(x.shape for x in operands)), operands[0].dtype)
        return Signature(output, self.route(device, operands[0]))

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        return materialize(finish(plan, self.formula(plan, *operands)))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        do = functools.partial(compute, context)
        wide = [cast(context, x, F32) for x in operands]
        terms = [
            do("mul", cast(context, tangent, F32), self.slope(do, position, *wide))
            for position, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return add_tangents(context, result, functools.reduce(functools.partial(do, "add"), terms))


def one_plus_decay(x: Array) -> Array:
    """`1 + exp(-x)`, by which a sigmoid divides."""
    return fused("add", 1.0, decay(jnp.zeros((), F32), x))


def _silu(x: Array, by_sigmoid: bool) -> Array:
    if by_sigmoid:
        return fused("mul", fused("div", 1.0, one_plus_decay(x)), x)
    return fused("div", x, one_plus_decay(x))


@dataclasses.dataclass(frozen=True)
class SwiGlu(Pointwise):
    """Takes the two halves."""

    name = "swiglu"

    def route(self, device: Device, x: Spec) -> Route:
        return offered_route(self.name, self.name, x.dtype, device)

    def formula(self, plan: Plan, *operands: Array) -> Array:
        gate, value = operands
        by_sigmoid = gate.dtype == F32 and plan.device.soc.fused.swiglu_float32_by_sigmoid
        # A table is read one element at a time, which must not hold up the product.
        return fused("mul", materialize(tabulated(_silu, gate, by_sigmoid)), value)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        return in_row_blocks(
            lambda *rows: finish(plan, self.formula(plan, *rows)), operands, plan.output
        )

    def slope(self, do: Arithmetic, position: int, *operands: Array) -> Array:
        gate, value = operands
        sigmoid = do("logistic", gate)
        activated = do("mul", gate, sigmoid)
        if position == 1:
            return activated
        return do("mul", do("add", sigmoid, do("mul", activated, do("sub", 1, sigmoid))), value)


@dataclasses.dataclass(frozen=True)
class Gelu(Pointwise):
    approximate: bool

    name = "gelu"

    def route(self, device: Device, x: Spec) -> Route:
        require_modelled(x.dtype)
        return route_op(self.name, x.dtype, device)

    def _argument(self, do: Arithmetic, x: Array) -> Array:
        """Of the sigmoid in the tanh form, or of `erfc` in the exact one."""
        if not self.approximate:
            return do("mul", x, -math.sqrt(0.5))
        cube = do("mul", do("mul", x, x), x)
        return do("mul", do("add", x, do("mul", cube, _GELU_CUBE)), _GELU_SLOPE)

    def formula(self, plan: Plan, *operands: Array) -> Array:
        return tabulated(self._of, operands[0])

    def _of(self, x: Array) -> Array:
        argument = self._argument(fused, x)
        if self.approximate:
            return fused("div", x, one_plus_decay(argument))
        return fused("mul", fused("mul", x, 0.5), materialize(fused("erfc", argument)))

    def slope(self, do: Arithmetic, position: int, *operands: Array) -> Array:
        (x,) = operands
        square = do("mul", x, x)
        if self.approximate:
            gate = do("logistic", self._argument(do, x))
            inner = do("add", do("mul", square, 3 * _GELU_CUBE * _GELU_SLOPE), _GELU_SLOPE)
            density = do("mul", do("mul", gate, do("sub", 1, gate)), inner)
        else:
            gate = do("mul", do("erfc", self._argument(do, x)), 0.5)
            density = do("mul", do("exp", do("mul", square, -0.5)), (2 * math.pi) ** -0.5)
        return do("add", gate, do("mul", x, density))


@dataclasses.dataclass(frozen=True)
class Rotary(Pointwise):
    """Takes `x`, the cosines, `x` turned by a quarter, and the sines."""

    name = "rotary"

    def route(self, device: Device, x: Spec) -> Route:
        return offered_route(self.name, self.name, x.dtype, device)

    def formula(self, plan: Plan, *operands: Array) -> Array:
        x, cos, turned, sin = operands
        return fused("add", fused("mul", x, cos), fused("mul", turned, sin))

    def slope(self, do: Arithmetic, position: int, *operands: Array) -> Array:
        return operands[position ^ 1]  # The other factor of its product.


def _swiglu(context: Context, x: Array, *, axis: int) -> Array:
    axis = checked_axis(axis, x.ndim)
    if x.shape[axis] % 2:
        raise ArgumentError(f"swiglu halves axis {axis} of {Spec.of(x)}, whose size must be even.")
    return SwiGlu()(context, *jnp.split(x, 2, axis))


def swiglu(x: ArrayLike, axis: int = -1, *, device: Device) -> Array:
    """`silu(a) * b` for the two halves of an axis, with one rounding where those ops have two.

    Args:
        x: floats.
        axis: its first half is `a`.
        device: the chip.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.swiglu(np.float16([20, 0, 3, 3]), device=jnpu.Device("910b")))
        [60.  0.]
    """
    return call_op(_swiglu, device, None, x, axis=axis)


def _gelu(context: Context, x: Array, *, approximate: bool) -> Array:
    return Gelu(approximate)(context, x)


def gelu(x: ArrayLike, *, device: Device, approximate: bool = False) -> Array:
    """`x` times the normal distribution function of `x`.

    Args:
        x: floats.
        device: the chip.
        approximate: take the tanh form. Before the 950, `torch.nn.functional.gelu` always does.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.gelu(np.float16([0, 1]), device=jnpu.Device("950")))
        [0.     0.8413]
    """
    if not isinstance(approximate, bool):
        raise ArgumentError(f"approximate={approximate!r} must be True or False.")
    return call_op(_gelu, device, None, x, approximate=approximate)


def _turned(x: Array, mode: str) -> Array:
    if mode == "half":
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([-second, first], -1)
    even, odd = jnp.split(lax.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2)), 2, -1)
    return lax.reshape(jnp.concatenate([-odd, even], -1), x.shape)


def _rotary(context: Context, x: Array, cos: Array, sin: Array, *, mode: str) -> Array:
    if mode not in ("half", "interleave"):
        raise ArgumentError(f"mode={mode!r} is not defined. Use 'half' or 'interleave'.")
    width = x.shape[checked_axis(-1, x.ndim)]
    for table in (cos, sin):
        fits = table is not None and table.shape[-1:] == (width,) and width % 2 == 0
        if not fits or broadcast(x.shape, table.shape) != x.shape:
            raise ArgumentError(
                f"rotary of {Spec.of(x)} needs an even last axis, and cos and sin that are as wide "
                "and broadcast to it."
            )
    soc = context.device.soc
    only_width = soc.fused.rotary_only_half_of
    if only_width and (mode, width) != ("half", only_width):
        raise DtypeError(
            f"{soc} has a fused rotary only for mode 'half' and a width of {only_width}."
        )
    require_modelled(x.dtype)
    cos, sin = (with_rank(cast(context, table, x.dtype), x.ndim) for table in (cos, sin))
    return Rotary()(context, x, cos, _turned(x, mode), sin)


def rotary(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    device: Device,
    mode: Literal["half", "interleave"] = "half",
) -> Array:
    """The rotary position embedding, `x * cos + turned(x) * sin`.

    Args:
        x: floats, whose last axis has an even size.
        cos, sin: as wide as `x`, and broadcast to it. They are first rounded to its dtype.
        device: the chip.
        mode: whether an element's partner is half the axis away, or its neighbour.

    Example:
        >>> import jnpu, numpy as np
        >>> x, cos, sin = np.float16([1, 2, 3, 4]), np.zeros(4, "f4"), np.ones(4, "f4")
        >>> print(jnpu.ops.rotary(x, cos, sin, device=jnpu.Device("910b")))
        [-3. -4.  1.  2.]
    """
    return call_op(_rotary, device, None, x, cos, sin, mode=mode)
