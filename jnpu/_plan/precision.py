"""The dtype in which a precision mode runs a float operator."""

from collections.abc import Callable

import numpy as np

from .._chips.device import Device
from .._dtypes import BF16, F16, F32
from .._errors import DtypeError
from .routing import Route

LOWERED = (F32, BF16)
"""The dtypes that a precision mode may replace."""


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
