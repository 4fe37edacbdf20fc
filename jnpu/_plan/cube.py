"""What the cube multiplies, and how many products it adds at once."""

import numpy as np

from .._chips.device import Device
from .._chips.soc import Basis, Soc
from .._dtypes import F16, F32
from .._errors import DtypeError

FOUR_BYTES = ("float32", "hf32")
"""The formats whose operands take twice the room, which halves the chip's limits on K."""

CUBE_OPERATORS = ("matmul", "batch_matmul", "conv2d")


def not_offered(soc: Soc, op: str, dtype: np.dtype, cure: str = "") -> DtypeError:
    listed = getattr(soc.aicore, op)
    accepted = [name for name in listed if name != "bfloat16" or soc.formats.bfloat16]
    if not accepted:
        return DtypeError(f"{soc} does not offer {op}, in any dtype. Choose another chip.")
    cure = cure or f"Cast to {' or '.join(accepted)}."
    return DtypeError(f"{soc} has no {dtype} {op}. {cure}")


def cube_format(op: str, dtype: np.dtype, device: Device) -> str:
    """What the cube multiplies when given `dtype`: a dtype's name, or "hf32"."""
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
    lowered = dtype == F32 and cube_format(op, dtype, device) == "float16"
    return lowered and (op == "conv2d" or device.soc.cube.fp16_rounds_result)


def cube_step(soc: Soc, operand_format: str) -> int:
    """How many products enter the accumulator with one rounding."""
    own_steps = {"float32": soc.cube.float32_step, "hf32": soc.cube.hf32_step}
    return own_steps.get(operand_format, soc.cube.step)


def step_basis(soc: Soc, operand_format: str) -> Basis:
    if operand_format not in FOUR_BYTES:
        return soc.basis("cube.step")
    # The only published cube outputs are for these two formats, and they pin down the step.
    basis = soc.basis(f"cube.{operand_format}_step")
    return "measured" if basis == "documented" and soc.cube.probed else basis
