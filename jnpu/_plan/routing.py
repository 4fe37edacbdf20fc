"""Which engine runs an operator, and with which output dtype, read from the chip's tables."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from .._chips.device import Device
from .._chips.soc import Basis, Soc
from .._dtypes import BF16, BOOL, F32, F64, FLOATS, I32, I64, is_float, is_inexact
from .._errors import ArgumentError, DtypeError
from .cube import CUBE_OPERATORS, cube_format, not_offered
from .size_rules import Sizes, leaves_ai_core

_AI_CORE_ONLY = ("tanh", "gelu", "layer_norm", "relu", "rms_norm")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_OUT_DTYPES = {"argmax": I64} | dict.fromkeys(_COMPARISONS, BOOL)
_ANY_SIZES = Sizes()


@dataclasses.dataclass(frozen=True)
class Route:
    """A dispatch decision.

    Attributes:
        op: the chip's operator.
        dtypes, out_dtype: of its operands and its result.
        engine: "aicore" or "aicpu".
        basis: how well the decision is known.
        strided: whether `real_div` takes non-contiguous input without a copy.
        refusal: why the call fails although it was dispatched, and the cure; None if it runs.

    Example:
        >>> import jnpu
        >>> print(jnpu.route("sort", "int32", device=jnpu.Device("ascend910b")))
        sort(int32) -> int32 on aicpu (documented)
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
        operands = ", ".join(map(str, self.dtypes))
        call = f"{self.op}({operands}) -> {self.out_dtype} on {self.engine} ({self.basis})"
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


@functools.lru_cache(maxsize=4096)
def route_op(op: str, dtype: np.dtype, device: Device, sizes: Sizes = _ANY_SIZES) -> Route:
    """The route of an operator whose operands are already promoted to `dtype`."""
    soc = device.soc
    given = (dtype,)
    basis = soc.basis(f"aicore.{op}")
    if op in CUBE_OPERATORS:
        cube_format(op, dtype, device)  # Raises for a dtype that the cube lacks.
        return Route(op, given, dtype if is_float(dtype) else I32, "aicore", basis)
    if op == "tanh" and not is_inexact(dtype):
        dtype = F32
    engine = _engine(soc, op, dtype)
    if engine == "aicpu" and op in _AI_CORE_ONLY:
        raise not_offered(soc, op, dtype)
    if leaves_ai_core(op, dtype, sizes, soc.aicpu):
        engine = "aicpu"
    out_dtype = _OUT_DTYPES.get(op, dtype)
    return Route(op, given, out_dtype, engine, basis, refusal=_refusal(soc, given, engine))


def _cast_engine(source: np.dtype, target: np.dtype, soc: Soc) -> str:
    pair = (source.name, target.name)
    if source == target:
        return "aicore"
    if F64 in (source, target):
        return "aicore" if pair in soc.aicpu.float64_casts_on_core else "aicpu"
    return "aicpu" if pair in soc.aicpu.casts else "aicore"


@functools.lru_cache(maxsize=4096)
def route_cast(source: np.dtype, target: np.dtype, device: Device) -> Route:
    soc = device.soc
    dtypes = (source, target)
    engine = _cast_engine(source, target, soc)
    has_float8 = any(is_float(dtype) and dtype.itemsize < 2 for dtype in dtypes)
    if has_float8 and not soc.aicpu.float8_casts:
        refusal: str | None = f"{soc} has no 8-bit floats. Use float16."
    elif BF16 in dtypes and not soc.formats.bfloat16 and device.precision is None:
        # Under a precision mode, the graph's compiler makes such casts itself.
        refusal = f"{soc} refuses casts from and to bfloat16. Convert the arrays on the host."
    else:
        refusal = _refusal(soc, (F32,), engine)
    return Route("cast", dtypes, target, engine, soc.basis("aicpu.casts"), refusal=refusal)


def _real_div_gives_float32(
    a: np.dtype, b: np.dtype, soc: Soc, mode: int | None, is_scalar: bool | None
) -> bool:
    """Each of RealDiv's three entry points has its own rule."""
    if mode is not None and is_scalar is not None:
        raise ArgumentError(
            "real_div takes mode or is_scalar, not both: they are different entry points."
        )
    if mode is not None:
        return (mode == 0 and a in (BOOL, I32)) or (mode == 1 and a == BOOL)
    if is_scalar is not None:
        return a == BOOL or (not is_scalar and a != b)
    return a == BOOL or (a == b == I32 and soc.promotion.int32_division == "pairs")


def _real_div_refusal(a: np.dtype, b: np.dtype, out: np.dtype, engine: str, soc: Soc) -> str | None:
    mixes = soc.promotion.mixed_float_division and a in FLOATS and b in FLOATS
    if a != b and not mixes:
        return f"The RealDiv kernel refuses unequal dtypes ({a} and {b}). Cast one, or use ops.div."
    if engine == "aicpu" and a == I32 and out == F32:
        return (
            f"On {soc}, mode 0 sends int32 to the AI CPU with a float32 output. That kernel stores "
            "int32 quotients, so 7 / 2 would read as 4.2e-45. Cast to float32, or use ops.div."
        )
    if out == BOOL or (engine == "aicpu" and a in (BOOL, BF16)):
        return f"The {engine} RealDiv kernel has no {a} form with a {out} output. Cast to float32."
    return _refusal(soc, (a, b), engine)


def route_real_div(
    a: np.dtype, b: np.dtype, soc: Soc, mode: int | None, is_scalar: bool | None
) -> Route:
    """RealDiv casts nothing. The dividend's dtype picks the engine."""
    out = F32 if _real_div_gives_float32(a, b, soc, mode, is_scalar) else a
    engine = _engine(soc, "real_div", a)
    strided = soc.promotion.strided_division and engine == "aicore"
    refusal = _real_div_refusal(a, b, out, engine, soc)
    return Route("real_div", (a, b), out, engine, soc.basis("aicore.real_div"), strided, refusal)
