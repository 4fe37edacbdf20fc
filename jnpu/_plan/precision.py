"""The dtype in which a precision mode runs a float operator."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from .._chips.device import Device
from .._dtypes import BF16, F16, F32
from .._errors import DtypeError
from .routing import Route

LOWERED = (F32, BF16)
"""The dtypes that a precision mode may replace."""


@functools.lru_cache(maxsize=64)
def as_written(device: Device) -> Device:
    """A stand-in that tells which dtypes a call has before a precision mode replaces them.

    It takes bfloat16 wherever the chip takes float16. Without a mode, it is the device itself.
    """
    soc = device.soc
    if device.precision is None or soc.formats.bfloat16:
        return device
    lists = {op: names for op, names in vars(soc.aicore).items() if F16.name in names}
    aicore = dataclasses.replace(soc.aicore, **{op: (*lists[op], BF16.name) for op in lists})
    formats = dataclasses.replace(soc.formats, bfloat16=True)
    return dataclasses.replace(device, soc=dataclasses.replace(soc, aicore=aicore, formats=formats))


def running_dtype(
    dtype: np.dtype, device: Device, route_in: Callable[[np.dtype], Route]
) -> np.dtype:
    """What stands in for `dtype`, given the operator's route in any dtype.

    Under "allow_fp32_to_fp16" the cube keeps float32 here, and `cube_format` lowers it.
    """
    if device.precision is None or dtype not in LOWERED:
        return dtype
    if device.precision == "force_fp16":
        return F16
    for candidate in (dtype, F32, F16):
        try:
            route = route_in(candidate)
        except DtypeError:
            continue
        if route.engine == "aicore" and not route.refusal:
            return candidate
    return dtype
