"""What the checks and the kernels of several ops share."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import F16, FLOATS, I32, U32, Spec, is_inexact
from .._errors import DtypeError, UnmodelledOpError
from .._numerics.elementwise import fused
from .._numerics.rounding import Mode, narrow, round_hf32, to_float32, widen_flushed
from .._order.additions import Load
from .._order.hints import materialize
from .._plan.cube import CubeFormat, passes_through_float16
from .._plan.plan import Plan
from .._plan.routing import Route

_WORTH_A_KERNEL = 2**14


def require_modelled(dtype: np.dtype, integers: bool = False) -> None:
    """The AI CPU sums float64 and complex values in an order that is not published."""
    if is_inexact(dtype) and dtype not in FLOATS:
        raise UnmodelledOpError(f"jnpu has no order of additions for {dtype}. Cast to float32.")
    if not is_inexact(dtype) and not integers:
        raise DtypeError(f"This op needs floats, not {dtype}. Cast to float32.")


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """Booleans and narrow integers are counted in 32 bits, as in JAX."""
    if is_inexact(dtype) or dtype.itemsize >= 4:
        return dtype
    return U32 if dtype.kind == "u" else I32


def rows_beside(x: Spec, axis: int) -> int:
    """How many separate rows run along `axis`."""
    others = list(x.shape)
    del others[axis]
    return math.prod(others)


def lie_last(axes: Sequence[int]) -> bool:
    """Whether these negative axes are the last ones, so that their elements stand side by side."""
    return sorted(axes) == list(range(-len(axes), 0))


def engine_mode(plan: Plan) -> Mode:
    """The AI CPU computes as IEEE 754 says; the AI Core, as the chip does."""
    if plan.engine != "aicore":
        return Mode()
    formats = plan.device.soc.formats
    exempt = plan.op == "sqrt" and formats.sqrt_keeps_subnormals
    return Mode(
        flush=formats.subnormals == "flushed" and not exempt, saturate=plan.device.saturates
    )


def finish(plan: Plan, result: Array) -> Array:
    """Rounds a kernel's float32 result to the output dtype, once."""
    return stored_as(plan, result, plan.output.dtype)


def stored_as(plan: Plan, x: Array, dtype: np.dtype) -> Array:
    """Rounds float32 as the plan's engine does."""
    return narrow(x, dtype, engine_mode(plan).saturate)


def computed_once(x: Array) -> Array:
    """XLA would copy what leads to `x` into each of its readers, which only a small `x` repays."""
    return x if x.size < _WORTH_A_KERNEL else materialize(x)


def scale_by_count(total: Array, count: int) -> Array:
    """A mean multiplies by the rounded reciprocal; it does not divide."""
    return fused("mul", total, 1 / count if count else math.nan)


def cube_load(device: Device, operand_format: CubeFormat, dtype: np.dtype) -> Load:
    """How operands, promoted to `dtype`, become the values that the cube multiplies."""
    cube = device.soc.cube
    if operand_format.name == "hf32":
        return lambda x: round_hf32(widen_flushed(x), cube.hf32_bits, cube.hf32_ties)
    if operand_format.name == "float16" and dtype != F16:
        return functools.partial(_through_float16, device)
    return widen_flushed


def cube_store(device: Device, operator: str, dtype: np.dtype) -> Load:
    """What the bias and the float32 result pass through, given operands of `dtype`."""
    if passes_through_float16(operator, dtype, device):
        return functools.partial(_through_float16, device)
    return lambda x: x


def _through_float16(device: Device, x: Array) -> Array:
    return to_float32(narrow(to_float32(x), F16, device.saturates))


def each_launch(
    kernel: Callable[..., Array], operands: Sequence[Array], ranks: Sequence[int]
) -> Array:
    """Runs a kernel whose operands have these `ranks` over their leading axes, which broadcast."""
    leading = np.broadcast_shapes(*(x.shape[:-rank] for x, rank in zip(operands, ranks)))
    if not leading:
        return kernel(*operands)
    stacks = [
        jnp.broadcast_to(x, leading + x.shape[-rank:]).reshape(math.prod(leading), *x.shape[-rank:])
        for x, rank in zip(operands, ranks)
    ]
    results = lax.map(lambda items: kernel(*items), stacks)
    return results.reshape(leading + results.shape[1:])


def offered_route(op: str, listed_as: str, dtype: np.dtype, device: Device) -> Route:
    """The route of one of the kernels that a chip lists under `[fused]`."""
    require_modelled(dtype)
    soc = device.soc
    offered = getattr(soc.fused, listed_as)
    if dtype.name not in offered:
        cure = f"Cast to {' or '.join(offered)}." if offered else "Write it in ordinary ops."
        raise DtypeError(f"{soc} has no fused {op} for {dtype}. {cure}")
    return Route(op, (dtype,), dtype, "aicore", soc.basis(f"fused.{listed_as}"))
