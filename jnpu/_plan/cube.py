"""What the cube multiplies, and how many products it adds at once."""

from typing import NamedTuple

import numpy as np

from .._chips.device import Device
from .._chips.soc import Basis, Soc
from .._dtypes import F16, F32, FLOAT8
from .._errors import DtypeError, UnmodelledOpError

CUBE_OPERATORS = ("matmul", "batch_matmul", "conv2d")


class CubeFormat(NamedTuple):
    """What the cube multiplies.

    Attributes:
        name: a dtype's name, "hf32", or that of one of the chip's narrow formats.
        step: how many products enter the accumulator with one rounding.
        basis: how well that step is known.
    """

    name: str
    step: int
    basis: Basis

    @property
    def four_bytes(self) -> bool:
        """Such operands take twice the room, which halves the chip's limits on K."""
        return self.name in ("float32", "hf32")

    @property
    def is_true_float32(self) -> bool:
        return self.name == "float32"


def not_offered(soc: Soc, op: str, dtype: np.dtype, cure: str = "") -> DtypeError:
    listed = getattr(soc.aicore, op)
    accepted = [name for name in listed if name != "bfloat16" or soc.formats.bfloat16]
    if not accepted:
        return DtypeError(f"{soc} does not offer {op}, in any dtype. Choose another chip.")
    cure = cure or f"Cast to {' or '.join(accepted)}."
    return DtypeError(f"{soc} has no {dtype} {op}. {cure}")


def narrow_format(name: str, soc: Soc) -> CubeFormat:
    """One of the chip's formats of 8 bits or fewer. Raises if it lacks that one."""
    for record in soc.cube.formats:
        if record.name == name:
            # Integer sums are exact. Nothing is published of the precision inside a float8 step.
            basis = soc.basis("cube.formats") if name.startswith("int") else "assumed"
            return CubeFormat(name, record.step, basis)
    offered = [record.name for record in soc.cube.formats]
    raise DtypeError(f"{soc} has no {name}. Use {' or '.join(offered or ['float16'])}.")


def cube_format(op: str, dtype: np.dtype, device: Device) -> CubeFormat:
    """What the cube multiplies when given `dtype`."""
    soc = device.soc
    if dtype in FLOAT8:
        narrow = narrow_format(dtype.name, soc)
        if op == "conv2d":
            raise UnmodelledOpError(f"jnpu does not model a {dtype} convolution. Cast to float16.")
        return narrow
    name = _format_name(op, dtype, device)
    if name not in ("float32", "hf32"):
        return CubeFormat(name, soc.cube.step, soc.basis("cube.step"))
    # The only published cube outputs are for these two formats, and they pin down the step.
    basis = soc.basis(f"cube.{name}_step")
    if basis == "documented" and soc.cube.probed:
        basis = "measured"
    return CubeFormat(name, getattr(soc.cube, f"{name}_step"), basis)


def _format_name(op: str, dtype: np.dtype, device: Device) -> str:
    soc = device.soc
    offered = getattr(soc.aicore, op)
    if dtype != F32:
        if dtype.name not in offered:
            raise not_offered(soc, op, dtype)
        return dtype.name

    is_conv = op == "conv2d"
    has_float32 = F32.name in offered and (soc.cube.float32_conv or not is_conv)
    has_hf32 = F32.name in offered and soc.cube.hf32_bits > 0
    has_float16 = F16.name in offered
    prefers_float16 = device.precision is not None
    wants_hf32 = device.conv_hf32 if is_conv else device.hf32
    if wants_hf32 is None:
        wants_hf32 = not has_float32 and not prefers_float16

    if has_hf32 and wants_hf32:
        return "hf32"
    if has_float16 and prefers_float16:
        return "float16"
    if has_float32:
        return "float32"
    if has_float16 and device.allow_fp16:
        return "float16"
    options = "conv_hf32=True or allow_fp16=True" if has_hf32 else "allow_fp16=True"
    raise not_offered(soc, op, dtype, f"Set {options} on the Device, or cast to float16.")


def passes_through_float16(op: str, dtype: np.dtype, device: Device) -> bool:
    """Whether float32 operands become float16, and the bias and the result do too."""
    lowered = dtype == F32 and cube_format(op, dtype, device).name == "float16"
    return lowered and (op == "conv2d" or device.soc.cube.fp16_rounds_result)
