"""Checks of the arguments that the random ops and the generator share."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._dtypes import F32, FLOATS, U32, Spec, as_dtype, as_operand
from .._errors import ArgumentError, DtypeError, whole_number

Shape = int | Sequence[int]
_MAX_RANK = 8


def known(*values: Any) -> bool:
    return not any(isinstance(value, jax.core.Tracer) for value in values)


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not known(shape):
        raise ArgumentError("shape must be known while tracing. Under jit, make it static.")
    is_sequence = isinstance(shape, list | tuple) or getattr(shape, "ndim", 0) > 0
    sizes = tuple(shape) if is_sequence else (shape,)
    if len(sizes) > _MAX_RANK:
        raise ArgumentError(f"shape={sizes} has rank {len(sizes)}, but the limit is {_MAX_RANK}.")
    return tuple(whole_number("a size in shape", size, least=0) for size in sizes)


def checked_output(shape: Any, dtype: Any) -> Spec:
    out = Spec(checked_shape(shape), as_dtype(dtype))
    if out.dtype not in FLOATS:
        raise DtypeError(f"The random ops give float32, float16 or bfloat16, not {out.dtype}.")
    return out


def float32(value: Any, name: str, count: int = 1) -> Any:
    """A parameter that holds one value, or `count` of them. Python numbers become float32."""
    if isinstance(value, int | float):
        value = np.asarray(value, F32)
    elif isinstance(value, list | tuple) or getattr(value, "weak_type", False):
        value = as_operand(value).astype(F32)
    dtype = getattr(value, "dtype", type(value).__name__)
    if not isinstance(dtype, np.dtype) or dtype != F32:
        raise DtypeError(f"{name} must be float32, not {dtype}. Cast it.")
    if value.size not in (1, count):
        wanted = "one element"
        if count != 1:
            wanted += f" or {count}, as many as the output; it is not broadcast"
        raise ArgumentError(f"{name} is {Spec.of(value)}, but must hold {wanted}.")
    return value


def unless_standard(first: Any, second: Any) -> tuple[Any, Any]:
    """None for parameters known to be +0 and 1, whose multiply-add costs as much as the draw."""
    if not known(first, second) or first.ndim or second.ndim:
        return first, second
    if np.asarray(first).view(U32) == 0 and float(second) == 1:
        return None, None
    return first, second


def check_philox(alg: Any) -> None:
    if not known(alg) or np.size(alg) != 1 or np.ravel(alg)[0] not in (1, 3):
        raise ArgumentError(
            f"alg={alg!r} is not supported. Only Philox is: use 1, or 3 for auto-select."
        )
