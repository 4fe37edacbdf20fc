"""add, sub, mul and div with each chip's promotion and scalar rules, and the RealDiv operator."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device, checked_device
from .._dtypes import BOOL, F32, F64, I64, Spec, as_operand, is_inexact
from .._errors import ArgumentError, DivisionByZeroError, whole_number
from .._numerics import elementwise
from .._numerics.rounding import Mode
from .._plan.arithmetic import Recipe, div_recipe, linear_recipe, real_div_recipe
from .._plan.plan import Plan, Signature
from .._plan.promotion import Operand, describe, promote
from .._source import located
from ._call import with_rank
from ._elementwise import cast, engine_mode
from ._elementwise_grad import tangent_of
from ._primitive import Launch, Op, broadcast

if TYPE_CHECKING:
    import chex

_MAX_RANK = 8


@functools.lru_cache(maxsize=4096)
def _recipe(device: Device, *, name: str, kinds: tuple[Operand, Operand], entry: Any) -> Recipe:
    a, b = kinds
    if name == "real_div":
        return real_div_recipe(a.dtype, b.dtype, device, *entry)
    return div_recipe(a, b, device, entry) if name == "div" else linear_recipe(name, a, b, device)


def _check(device: Device, a: Spec, b: Spec, **options: Any) -> Signature:
    recipe = _recipe(device, **options)
    return Signature(Spec(broadcast(a.shape, b.shape), recipe.out), recipe.route)


def _zero_divisor_error(plan: Plan, recipe: Recipe) -> DivisionByZeroError | None:
    """The error for a zero divisor, where the operator checks for one."""
    if recipe.function != "div" or plan.engine != "aicpu" or is_inexact(recipe.b):
        return None
    return DivisionByZeroError(
        f"{plan.op} of {', '.join(map(str, plan.inputs))} on {plan.device.soc}: a divisor is zero, "
        "and the AI CPU fails the whole call for that. Mask the zeros, or cast to float32."
    )


def _guarded(divisor: Array, error: Exception) -> Array:
    """`divisor`, or a runtime error if it holds a zero. The host is called only then."""

    def fail() -> np.ndarray:
        raise error

    def failing() -> Array:
        return jax.pure_callback(fail, jax.ShapeDtypeStruct((), BOOL))

    return divisor + lax.cond(jnp.any(divisor == 0), failing, lambda: np.False_).astype(
        divisor.dtype
    )


def _integer_result(recipe: Recipe, a: Array, b: Array) -> Array:
    if recipe.function != "div":
        return {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply}[recipe.function](a, b)
    result = elementwise.integer_divide(a, b, recipe.rounding or "trunc")
    if recipe.route.op == "truncate_div" and a.dtype == I64:
        return jnp.where((b == 0) & (a >= 0) & (a < 2**63 - 1), 2**32 - 1, result)
    return result


def _prepared(x: Array, operand: Operand, dtype: np.dtype, recipe: Recipe, mode: Mode) -> Array:
    """An operand after its cast and, if it is the scalar, after the chip's scalar rule."""
    value = elementwise.cast(x, dtype, mode.saturate)
    if recipe.scalar == "snap" and operand.kind.endswith("scalar"):
        rounded = elementwise.cast(elementwise.cast(value, recipe.out), F32)
        return jnp.where(abs(rounded - value) <= 2.0**-23, rounded, value)
    return value


def _kernel(plan: Plan, a: Array, b: Array, **options: Any) -> Array:
    recipe, mode = _recipe(plan.device, **options), engine_mode(plan, plan.op)
    if recipe.scalar == "reciprocal":
        b = elementwise.apply(
            "div", jnp.ones((), F64), elementwise.cast(b, F64), dtype=F64, mode=Mode()
        )
    a, b = (
        _prepared(*each, recipe, mode)
        for each in zip((a, b), options["kinds"], (recipe.a, recipe.b))
    )
    if recipe.scalar == "float32 reciprocal":
        b = elementwise.apply("div", jnp.ones((), F32), b, dtype=F32, mode=mode)
    dtype = recipe.route.out_dtype
    if error := _zero_divisor_error(plan, recipe):
        b = _guarded(b, error)
    if not is_inexact(dtype):
        return elementwise.cast(_integer_result(recipe, a, b), recipe.out)
    a, b = (x if is_inexact(x.dtype) else elementwise.cast(x, dtype) for x in (a, b))
    # RealDiv's caller truncates a finished quotient; FloorDiv and TruncateDiv round their float32 one.
    inner = promote(dtype, F32) if recipe.rounding and recipe.route.op != "real_div" else dtype
    result = elementwise.apply(recipe.function, a, b, dtype=inner, mode=mode)
    if recipe.rounding:
        result = elementwise.cast(
            elementwise.round_to_integer(result, recipe.rounding), dtype, mode.saturate
        )
    return elementwise.cast(result, recipe.out, mode.saturate)


arithmetic_p = Op("arithmetic", check=_check, kernel=_kernel)


@arithmetic_p.def_impl
def _run_eagerly(a: Array, b: Array, **params: Any) -> Array:
    """With the values at hand, a zero divisor can be a Python error instead of a failed computation."""
    recipe = _recipe(params["device"], **dict(params["options"]))
    if recipe.route.engine == "aicpu":
        plan = arithmetic_p.plan((a, b), params)
        error = _zero_divisor_error(plan, recipe)
        if error and 0 not in plan.output.shape and not np.asarray(b).astype(recipe.b).all():
            raise error
    return arithmetic_p.run_compiled(a, b, **params)


@arithmetic_p.define_jvp
def _jvp(
    launch: Launch, result: Array, operands: Any, tangents: Any, **options: Any
) -> Array | None:
    if _recipe(launch.device, **options).rounding:
        return None
    # A scalar that the forward pass keeps in float32 must not be rounded to 16 bits here.
    wide = promote(result.dtype, F32)
    operands, tangents = (
        [None if x is None else cast(launch, x, wide) for x in xs] for xs in (operands, tangents)
    )
    tangent = tangent_of(
        launch,
        options["name"].removeprefix("real_"),
        cast(launch, result, wide),
        operands,
        tangents,
    )
    return cast(launch, tangent, result.dtype)


def _operand(x: Any, scalars: bool) -> tuple[Array, Operand]:
    """The array and its description. A scalar keeps all its bits until the chip's rule rounds it."""
    if not (scalars and isinstance(x, bool | int | float | complex | np.generic)):
        array = as_operand(x)
        return array, describe(array) if scalars else Operand(array.dtype, "tensor")
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        raise ArgumentError(f"The scalar {x} does not fit in int64.")
    return as_operand(np.asarray(x)), describe(x)


def _call(name: str, a: Any, b: Any, device: Device, entry: Any = None) -> Array:
    with located():
        numbers = a, b
        (a, left), (b, right) = (_operand(x, scalars=name != "real_div") for x in numbers)
        if left.kind == "numpy scalar" and right.kind.endswith("scalar"):
            left = left._replace(kind="0-d")
        launch, rank = Launch(checked_device(device)), max(a.ndim, b.ndim)
        if rank > _MAX_RANK:
            raise ArgumentError(
                f"{name} of {Spec.of(a)} and {Spec.of(b)}: the rank may be at most {_MAX_RANK}."
            )
        a, b = with_rank(a, rank), with_rank(b, rank)
        options = {"name": name, "kinds": (left, right), "entry": entry}
        result, recipe = arithmetic_p(launch, a, b, **options), _recipe(device, **options)
        for number, dtype in zip(numbers, (recipe.a, recipe.b)):
            if (
                type(number) is int
                and dtype.kind in "iu"
                and not -(2 ** (8 * dtype.itemsize - 1)) <= number <= np.iinfo(dtype).max
            ):
                raise ArgumentError(
                    f"{name} on {device.soc} casts the scalar {number} to {dtype}, where it does not fit."
                )
        return result


def add(a: chex.Numeric, b: chex.Numeric, *, device: Device) -> Array:
    """`a + b` with torch's promotion.

    Beside a 16-bit tensor, a scalar is first rounded to that dtype, except on the 950 family, which
    adds in float32. Python numbers, weakly typed 0-d arrays and NumPy scalars are scalars. As an
    argument of `jit`, a Python float is rounded to float32 and a NumPy scalar becomes a tensor.
    """
    return _call("add", a, b, device)


def sub(a: chex.Numeric, b: chex.Numeric, *, device: Device) -> Array:
    """`a - b`, with the rules of `add`."""
    return _call("sub", a, b, device)


def mul(a: chex.Numeric, b: chex.Numeric, *, device: Device) -> Array:
    """`a * b` with torch's promotion. A scalar stays float32, except beside float16 on chips before the 950."""
    return _call("mul", a, b, device)


def div(
    a: chex.Numeric, b: chex.Numeric, *, device: Device, rounding_mode: str | None = None
) -> Array:
    """`torch.div` as the chip computes it. `rounding_mode` is None, "trunc" or "floor".

    The 950 family multiplies by the reciprocal of a float scalar, so float32 `5 / 3.0` differs from
    `5 / 3` there. Older chips truncate most integers through float32, which is inexact above 2**24.
    """
    if rounding_mode not in (None, "trunc", "floor"):
        raise ArgumentError(
            f"rounding_mode={rounding_mode!r} is not defined. Use None, 'trunc' or 'floor'."
        )
    return _call("div", a, b, device, rounding_mode)


def real_div(
    a: chex.Numeric,
    b: chex.Numeric,
    *,
    device: Device,
    mode: int | None = None,
    is_scalar: bool | None = None,
) -> Array:
    """The low-level RealDiv operator, which casts nothing. Give `mode`, `is_scalar` or neither.

    The entry point picks only the output dtype: mode 1 does not truncate a float quotient.
    `jnpu.route("real_div", ...)` shows the dtype and the engine.
    """
    entry = (
        None if mode is None else whole_number("mode", mode),
        None if is_scalar is None else bool(is_scalar),
    )
    return _call("real_div", a, b, device, entry)
