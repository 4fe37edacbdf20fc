"""add, sub, mul and div with each chip's promotion and scalar rules, and the RealDiv operator."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Axes
from .._chips.device import Device, checked_device
from .._dtypes import BOOL, F32, F64, I64, Spec, as_operand, is_inexact
from .._errors import ArgumentError, DivisionByZeroError, whole_number
from .._numerics import elementwise
from .._numerics.rounding import Mode
from .._plan.arithmetic import Recipe, div_recipe, linear_recipe, real_div_recipe
from .._plan.plan import Plan, Signature
from .._plan.precision import LOWERED, as_written
from .._plan.promotion import Operand, describe, promote
from .._source import located
from ._call import with_rank
from ._elementwise import cast, tangent_of
from ._kernels import computed_once, engine_mode
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast

_MAX_RANK = 8
_INTEGER_FUNCTIONS = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply}


@dataclasses.dataclass(frozen=True)
class Arithmetic(Op):
    """`name` is "add", "sub", "mul", "div" or "real_div". The last three are its keywords."""

    name: str
    left: Operand
    right: Operand
    rounding_mode: str | None = None
    mode: int | None = None
    is_scalar: bool | None = None

    def check(self, device: Device, operands: Specs) -> Signature:
        recipe = _recipe(self, device)
        return Signature(Spec(broadcast(*(x.shape for x in operands)), recipe.out), recipe.route)

    def retyped(self, dtype: np.dtype) -> Op | None:
        left, right = (
            operand._replace(dtype=dtype) if operand.dtype in LOWERED else operand
            for operand in (self.left, self.right)
        )
        return dataclasses.replace(self, left=left, right=right)

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands])

    def check_values(self, device: Device, operands: Arrays) -> None:
        """With the values at hand, a zero divisor is a Python error, not a failed computation."""
        recipe = _recipe(self, device)
        if recipe.refuses_zero:
            plan = self.plan(device, list(map(Spec.of, operands)))
            divisors = np.asarray(operands[1]).astype(recipe.b)
            if 0 not in plan.output.shape and not divisors.all():
                raise _zero_divisor_error(plan)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        a, b = operands
        recipe = _recipe(self, plan.device)
        mode = engine_mode(plan)
        if recipe.scalar == "reciprocal":
            b = _reciprocal(elementwise.cast(b, F64), F64, Mode())
        a = _prepared(a, self.left, recipe.a, recipe, mode)
        b = _prepared(b, self.right, recipe.b, recipe, mode)
        if recipe.scalar == "float32 reciprocal":
            b = _reciprocal(b, F32, mode)
        if recipe.refuses_zero:
            b = _guarded(b, _zero_divisor_error(plan))
        if is_inexact(recipe.route.out_dtype):
            result = _float_result(recipe, a, b, mode)
            return computed_once(elementwise.cast(result, recipe.out, mode.saturate))
        return elementwise.cast(_integer_result(recipe, a, b), recipe.out)

    def jvp(
        self, context: Context, result: Array, operands: Arrays, tangents: Tangents
    ) -> Array | None:
        if self.rounding_mode:
            return None
        # A scalar that the forward pass keeps in float32 must not be rounded to 16 bits here.
        wide = promote(result.dtype, F32)
        operands = [cast(context, x, wide) for x in operands]
        tangents = [None if x is None else cast(context, x, wide) for x in tangents]
        function = self.name.removeprefix("real_")
        tangent = tangent_of(context, function, cast(context, result, wide), operands, tangents)
        return cast(context, tangent, result.dtype)


@functools.lru_cache(maxsize=4096)
def _recipe(op: Arithmetic, device: Device) -> Recipe:
    if op.name == "real_div":
        return real_div_recipe(op.left.dtype, op.right.dtype, device, op.mode, op.is_scalar)
    if op.name == "div":
        return div_recipe(op.left, op.right, device, op.rounding_mode)
    return linear_recipe(op.name, op.left, op.right, device)


def _zero_divisor_error(plan: Plan) -> DivisionByZeroError:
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

    # Adding the zero that the check gives keeps the compiler from dropping the check.
    zero = lax.cond(jnp.any(divisor == 0), failing, lambda: np.False_)
    return divisor + zero.astype(divisor.dtype)


def _reciprocal(x: Array, dtype: np.dtype, mode: Mode) -> Array:
    return elementwise.apply("div", jnp.ones((), dtype), x, dtype=dtype, mode=mode)


def _prepared(x: Array, operand: Operand, dtype: np.dtype, recipe: Recipe, mode: Mode) -> Array:
    """An operand after its cast and, if it is the scalar, after the chip's scalar rule."""
    value = elementwise.cast(x, dtype, mode.saturate)
    if recipe.scalar == "snap" and operand.is_scalar:
        rounded = elementwise.cast(elementwise.cast(value, recipe.out), F32)
        return jnp.where(abs(rounded - value) <= 2.0**-23, rounded, value)
    return value


def _float_result(recipe: Recipe, a: Array, b: Array, mode: Mode) -> Array:
    dtype = recipe.route.out_dtype
    a, b = (x if is_inexact(x.dtype) else elementwise.cast(x, dtype) for x in (a, b))
    if not recipe.rounding:
        return elementwise.apply(recipe.function, a, b, dtype=dtype, mode=mode)
    # RealDiv's caller truncates a finished quotient; FloorDiv and TruncateDiv round a float32 one.
    inner = dtype if recipe.route.op == "real_div" else promote(dtype, F32)
    quotient = elementwise.apply(recipe.function, a, b, dtype=inner, mode=mode)
    whole = elementwise.round_to_integer(quotient, recipe.rounding)
    return elementwise.cast(whole, dtype, mode.saturate)


def _integer_result(recipe: Recipe, a: Array, b: Array) -> Array:
    if recipe.function != "div":
        return _INTEGER_FUNCTIONS[recipe.function](a, b)
    result = elementwise.integer_divide(a, b, recipe.rounding or "trunc")
    if recipe.route.op == "truncate_div" and a.dtype == I64:
        # For a zero divisor, this kernel sets only the low half of the result.
        return jnp.where((b == 0) & (a >= 0) & (a < 2**63 - 1), 2**32 - 1, result)
    return result


def _tensor(x: Any) -> tuple[Array, Operand]:
    array = as_operand(x)
    return array, Operand(array.dtype, "tensor")


def _tensor_or_scalar(x: Any) -> tuple[Array, Operand]:
    """A scalar keeps all its bits until the chip's rule rounds it."""
    if not isinstance(x, bool | int | float | complex | np.generic):
        array = as_operand(x)
        return array, describe(array)
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        raise ArgumentError(f"The scalar {x} does not fit in int64.")
    return as_operand(np.asarray(x)), describe(x)


def _check_fits(number: object, dtype: np.dtype, name: str, device: Device) -> None:
    if type(number) is not int or dtype.kind not in "iu":
        return
    lowest = -(2 ** (8 * dtype.itemsize - 1))  # As in torch, unsigned ones wrap small negatives.
    if not lowest <= number <= np.iinfo(dtype).max:
        raise ArgumentError(
            f"{name} on {device.soc} casts the scalar {number} to {dtype}, where it does not fit."
        )


def _call(name: str, first: Any, second: Any, device: Device, **options: Any) -> Array:
    with located():
        read = _tensor if name == "real_div" else _tensor_or_scalar
        a, left = read(first)
        b, right = read(second)
        if left.kind == "numpy scalar" and right.is_scalar:
            left = left._replace(kind="0-d")
        context = Context(checked_device(device))
        rank = max(a.ndim, b.ndim)
        if rank > _MAX_RANK:
            raise ArgumentError(
                f"{name} of {Spec.of(a)} and {Spec.of(b)}: the rank may be at most {_MAX_RANK}."
            )
        op = Arithmetic(name, left, right, **options)
        result = op(context, with_rank(a, rank), with_rank(b, rank))
        recipe = _recipe(op, as_written(device))
        _check_fits(first, recipe.a, name, device)
        _check_fits(second, recipe.b, name, device)
        return result


def add(a: ArrayLike, b: ArrayLike, *, device: Device) -> Array:
    """`a + b` with torch's promotion.

    Beside a 16-bit tensor, a scalar is first rounded to that dtype, except on the 950 family, which
    adds in float32.

    Args:
        a, b: tensors or scalars. Python numbers, weakly typed 0-d arrays and NumPy scalars are
            scalars. As an argument of `jit`, a Python float is rounded to float32 and a NumPy
            scalar becomes a tensor.
        device: the chip.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float16([1024])
        >>> [jnpu.ops.add(x, 0.5001, device=jnpu.Device(chip)).item() for chip in ("910b", "950")]
        [1024.0, 1025.0]
    """
    return _call("add", a, b, device)


def sub(a: ArrayLike, b: ArrayLike, *, device: Device) -> Array:
    """`a - b`, with the rules of `add`.

    Args:
        a, b, device: as for `add`.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.sub(np.int32([3]), 0.5, device=jnpu.Device("ascend910b")))
        [2.5]
    """
    return _call("sub", a, b, device)


def mul(a: ArrayLike, b: ArrayLike, *, device: Device) -> Array:
    """`a * b` with torch's promotion. A scalar stays float32, except beside float16 before the 950.

    Args:
        a, b, device: as for `add`.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float16([0.5])
        >>> [jnpu.ops.mul(x, 1e5, device=jnpu.Device(chip)).item() for chip in ("910b", "950")]
        [inf, 49984.0]
    """
    return _call("mul", a, b, device)


def div(a: ArrayLike, b: ArrayLike, *, device: Device, rounding_mode: str | None = None) -> Array:
    """`torch.div` as the chip computes it.

    The 950 family multiplies by the reciprocal of a float scalar, so float32 `5 / 3.0` differs from
    `5 / 3` there. Older chips truncate most integers through float32, which is inexact above 2**24.

    Args:
        a, b, device: as for `add`.
        rounding_mode: None, "trunc" or "floor".

    Example:
        >>> import jnpu, numpy as np
        >>> x, device = np.float32([5]), jnpu.Device("ascend950")
        >>> print(jnpu.ops.div(x, 3, device=device), jnpu.ops.div(x, 3.0, device=device))
        [1.6666666] [1.6666667]
    """
    if rounding_mode not in (None, "trunc", "floor"):
        raise ArgumentError(
            f"rounding_mode={rounding_mode!r} is not defined. Use None, 'trunc' or 'floor'."
        )
    return _call("div", a, b, device, rounding_mode=rounding_mode)


def real_div(
    a: ArrayLike,
    b: ArrayLike,
    *,
    device: Device,
    mode: int | None = None,
    is_scalar: bool | None = None,
) -> Array:
    """The low-level RealDiv operator, which casts nothing.

    The entry point picks only the output dtype: mode 1 does not truncate a float quotient.
    `jnpu.route("real_div", ...)` shows the dtype and the engine.

    Args:
        a, b: tensors.
        device: the chip.
        mode, is_scalar: the entry point. Give one of them, or neither.

    Example:
        >>> import jnpu, numpy as np
        >>> a, b = np.int32([7]), np.int32([2])
        >>> [jnpu.ops.real_div(a, b, device=jnpu.Device(chip)).item() for chip in ("910b", "950")]
        [3.5, 3]
    """
    mode = None if mode is None else whole_number("mode", mode)
    is_scalar = None if is_scalar is None else bool(is_scalar)
    return _call("real_div", a, b, device, mode=mode, is_scalar=is_scalar)
