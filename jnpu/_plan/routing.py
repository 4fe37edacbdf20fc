"""Which engine runs an operator, and with which output dtype, read from the chip's tables."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._chips.device import Device, checked_device
from .._chips.soc import AiCoreDtypes, Basis, Soc
from .._dtypes import BF16, BOOL, F16, F32, F64, FLOATS, I32, I64, as_dtype, is_float, is_inexact
from .._errors import ArgumentError, DtypeError, suggestion, whole_number
from .promotion import promote

OPERATORS = (
    *(field.name for field in dataclasses.fields(AiCoreDtypes) if field.name != "other"),
    "cast",
)
_CUBE = ("matmul", "batch_matmul", "conv2d")
_AI_CORE_ONLY = (*_CUBE, "tanh", "gelu", "layer_norm", "relu", "rms_norm")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


@dataclasses.dataclass(frozen=True)
class Route:
    """A dispatch decision.

    Attributes:
        engine: "aicore" or "aicpu".
        strided: whether `real_div` takes non-contiguous input without a copy.
        refusal: why the call fails although it was dispatched, and the cure; None if it runs.
    """

    op: str
    dtypes: tuple[np.dtype, ...]
    out_dtype: np.dtype
    engine: str
    basis: Basis
    strided: bool = False
    refusal: str | None = None

    def required(self) -> "Route":
        """This route, or the error with which the chip refuses it."""
        if self.refusal:
            raise DtypeError(self.refusal)
        return self

    def __str__(self) -> str:
        call = f"{self.op}({', '.join(map(str, self.dtypes))}) -> {self.out_dtype} on {self.engine} ({self.basis})"
        return f"{call}; refused: {self.refusal}" if self.refusal else call


def _refusal(soc: Soc, dtypes: Sequence[np.dtype], engine: str) -> str | None:
    if BF16 in dtypes and not soc.formats.bfloat16:
        return f"{soc} refuses bfloat16 here. Cast to float16 or float32."
    if engine == "aicpu" and not soc.aicpu.present:
        return f"{soc} has no AI CPU to run {dtypes[0]} on. Cast to float16 or float32."
    return None


@functools.cache
def _engine(soc: Soc, op: str, dtype: np.dtype) -> str:
    return "aicore" if dtype.name in getattr(soc.aicore, op) else "aicpu"


def _not_offered(soc: Soc, op: str, dtype: np.dtype, cure: str = "") -> DtypeError:
    accepted = [
        name for name in getattr(soc.aicore, op) if name != "bfloat16" or soc.formats.bfloat16
    ]
    if not accepted:
        return DtypeError(f"{soc} does not offer {op}, in any dtype. Choose another chip.")
    return DtypeError(
        f"{soc} has no {dtype} {op}. {cure or 'Cast to ' + ' or '.join(accepted) + '.'}"
    )


def cube_format(op: str, dtype: np.dtype, device: Device) -> str:
    """What the cube multiplies when given `dtype`: a dtype's name, or "hf32"."""
    soc, conv = device.soc, op == "conv2d"
    on_cube = _engine(soc, op, dtype) == "aicore"
    if dtype != F32:
        if on_cube:
            return dtype.name
        raise _not_offered(soc, op, dtype)
    full = on_cube and (soc.cube.float32_conv or not conv)
    has_hf32 = on_cube and soc.cube.hf32_bits > 0
    wants_hf32 = (
        (not full if device.conv_hf32 is None else device.conv_hf32) if conv else device.hf32
    )
    if has_hf32 and wants_hf32:
        return "hf32"
    if full:
        return "float32"
    if device.allow_fp16 and _engine(soc, op, F16) == "aicore":
        return "float16"
    options = "conv_hf32=True or allow_fp16=True" if has_hf32 else "allow_fp16=True"
    raise _not_offered(soc, op, dtype, f"Set {options} on the Device, or cast to float16.")


def _shape_needs_ai_cpu(soc: Soc, op: str, shape: Sequence[int], axis: int, k: int) -> bool:
    rules, axis = soc.aicpu, axis % len(shape)
    if op == "sort":
        too_long = 0 < rules.sort_above < shape[axis]
        return too_long or (rules.sort_of_one and shape[axis] == 1)
    if op == "topk":
        return 0 < rules.topk_above < math.prod(shape) and k < 8
    allowed = {"any": (axis,), "first or last": (0, len(shape) - 1), "last": (len(shape) - 1,)}
    return op == "scatter_add" and axis not in allowed[rules.scatter_axes]


@functools.lru_cache(maxsize=4096)
def route_op(
    op: str,
    dtype: np.dtype,
    device: Device,
    shape: tuple[int, ...] = (),
    axis: int = -1,
    k: int = 8,
    stable: bool = False,
) -> Route:
    """The route of an operator whose operands are already promoted to `dtype`."""
    soc, given = device.soc, (dtype,)
    basis = soc.basis(f"aicore.{op}")
    if op in _CUBE:
        cube_format(op, dtype, device)
        return Route(op, given, dtype if is_float(dtype) else I32, "aicore", basis)
    if op == "tanh" and not is_inexact(dtype):
        dtype = F32
    engine = _engine(soc, op, dtype)
    if engine == "aicpu" and op in _AI_CORE_ONLY:
        raise _not_offered(soc, op, dtype)
    stable_sort = op == "sort" and stable and soc.aicpu.sort_stable_ascending
    if stable_sort or (shape and _shape_needs_ai_cpu(soc, op, shape, axis, k)):
        engine = "aicpu"
    out_dtype = BOOL if op in _COMPARISONS else I64 if op == "argmax" else dtype
    return Route(op, given, out_dtype, engine, basis, refusal=_refusal(soc, given, engine))


@functools.cache
def route_cast(source: np.dtype, target: np.dtype, soc: Soc) -> Route:
    pair, rules = (source.name, target.name), soc.aicpu
    slow = (
        pair not in rules.float64_casts_on_core if F64 in (source, target) else pair in rules.casts
    )
    engine = "aicpu" if slow and source != target else "aicore"
    refusal = _refusal(soc, (F32,), engine)
    if not rules.float8_casts and any(
        is_float(dtype) and dtype.itemsize < 2 for dtype in (source, target)
    ):
        refusal = f"{soc} has no 8-bit floats. Use float16."
    return Route(
        "cast", (source, target), target, engine, soc.basis("aicpu.casts"), refusal=refusal
    )


def route_real_div(
    a: np.dtype, b: np.dtype, soc: Soc, mode: int | None, is_scalar: bool | None
) -> Route:
    """RealDiv casts nothing. The dividend's dtype picks the engine; the entry point, the output dtype."""
    if mode is not None and is_scalar is not None:
        raise ArgumentError(
            "real_div takes mode or is_scalar, not both: they are different entry points."
        )
    if mode is not None:
        to_float = (mode == 0 and a in (BOOL, I32)) or (mode == 1 and a == BOOL)
    elif is_scalar is not None:
        to_float = a == BOOL or (not is_scalar and a != b)
    else:
        to_float = a == BOOL or (a == b == I32 and soc.promotion.int32_division == "pairs")
    out, engine = F32 if to_float else a, _engine(soc, "real_div", a)
    mixes = soc.promotion.mixed_float_division and a in FLOATS and b in FLOATS
    refusal = _refusal(soc, (a, b), engine)
    if a != b and not mixes:
        refusal = (
            f"The RealDiv kernel refuses unequal dtypes ({a} and {b}). Cast one, or use ops.div."
        )
    elif engine == "aicpu" and a == I32 and out == F32:
        refusal = (
            f"On {soc}, mode 0 sends int32 to the AI CPU with a float32 output. That kernel stores int32 "
            "quotients, so 7 / 2 would read as 4.2e-45. Cast to float32, or use ops.div."
        )
    elif out == BOOL or (engine == "aicpu" and a in (BOOL, BF16)):
        refusal = (
            f"The {engine} RealDiv kernel has no {a} form with a {out} output. Cast to float32."
        )
    strided = soc.promotion.strided_division and engine == "aicore"
    return Route("real_div", (a, b), out, engine, soc.basis("aicore.real_div"), strided, refusal)


def route(
    op: str,
    *dtypes: Any,
    device: Device,
    mode: int | None = None,
    is_scalar: bool | None = None,
    shape: Sequence[int] = (),
    axis: int = -1,
    k: int = 8,
    stable: bool = False,
) -> Route:
    """The engine and output dtype that `device` picks for an operator.

    This is the dispatch decision. If the kernel would then refuse, `.refusal` says why. An operator
    with no AI CPU form raises `DtypeError` for a dtype that the AI Core lacks.

    Args:
        op: an operator's name, such as "real_div", "sort" or "cast".
        dtypes: one, or two to be promoted. For "cast", the source and the target.
        mode, is_scalar: the entry points of "real_div".
        shape, axis, k, stable: what "sort", "topk" and "scatter_add" look at besides the dtype.
            `stable` means a stable ascending sort.
    """
    soc, name, given = (
        checked_device(device).soc,
        str(op).strip().lower(),
        tuple(map(as_dtype, dtypes)),
    )
    if name not in OPERATORS:
        raise ArgumentError(
            f"Unknown operator {op!r}.{suggestion(name, OPERATORS)} Known: {', '.join(OPERATORS)}."
        )
    if len(given) not in ((2,) if name == "cast" else (1, 2)):
        wanted = "a source and a target dtype" if name == "cast" else "one or two dtypes"
        raise ArgumentError(f"{name} takes {wanted}, but got {len(given)}.")
    if name == "real_div":
        return route_real_div(
            given[0],
            given[-1],
            soc,
            None if mode is None else whole_number("mode", mode),
            is_scalar,
        )
    if mode is not None or is_scalar is not None:
        raise ArgumentError(f"mode and is_scalar belong to real_div, not to {name}.")
    if name == "cast":
        return route_cast(given[0], given[1], soc)
    if not isinstance(shape, Sequence) or (shape and not -len(shape) <= axis < len(shape)):
        raise ArgumentError(f"shape={shape!r} must be a sequence of sizes that has an axis {axis}.")
    found = route_op(name, promote(given[0], given[-1]), device, tuple(shape), axis, k, stable)
    return dataclasses.replace(found, dtypes=given)
