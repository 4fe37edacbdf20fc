"""Average pooling."""

import math
from collections.abc import Sequence

from jax import Array, lax
from jax.typing import ArrayLike

from .._chips.device import Device
from .._dtypes import F32, Spec
from .._errors import ArgumentError, whole_number
from .._order.order import Order
from .._order.windows import Window, patches
from ._call import call_op
from ._elementwise import cast, compute
from ._kernels import require_modelled
from ._op import Context
from ._sum import sum_over


def window_sums(context: Context, x: Array, windows: Sequence[Window]) -> Array:
    """In float32, over the last axes. Each is a chain over its window, in row-major order."""
    terms = patches(x, range(x.ndim - len(windows), x.ndim), windows)
    return lax.squeeze(sum_over(context, terms, [-1], "avg_pool", F32, Order()), [-1])


def _avg_pool(
    context: Context,
    x: Array,
    *,
    window: tuple[int, ...],
    stride: tuple[int, ...] | None,
    padding: tuple[int, ...] | None,
) -> Array:
    require_modelled(x.dtype)
    geometry = window, stride or window, padding or (0,) * len(window)
    if len(window) > x.ndim or any(len(part) != len(window) for part in geometry):
        raise ArgumentError(
            f"avg_pool of {Spec.of(x)}: window, stride and padding need one number for each "
            "pooled axis."
        )
    windows = []
    for size, step, pad in zip(*geometry):
        whole_number("window", size, least=1)
        whole_number("stride", step, least=1)
        windows.append(Window(size, step, (whole_number("padding", pad, least=0), pad)))
    means = compute(context, "div", window_sums(context, x, windows), math.prod(window))
    return cast(context, means, x.dtype)


def avg_pool(
    x: ArrayLike,
    window: Sequence[int],
    *,
    device: Device,
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
) -> Array:
    """The mean of each window over the last axes. Padding counts as zeros.

    A window is added as one float32 chain, in row-major order, and then divided. That is assumed.

    Args:
        x: floats.
        window: its size along each of the last axes.
        device: the chip.
        stride: for each of those axes; by default the window's size.
        padding: for each, on both sides.

    Example:
        >>> import jnpu, numpy as np
        >>> print(jnpu.ops.avg_pool(np.float16([1, 2, 3, 5]), [2], device=jnpu.Device("950")))
        [1.5 4. ]
    """
    if not isinstance(window, Sequence):
        raise ArgumentError(f"window={window!r} must be a sequence, such as (2, 2).")
    return call_op(_avg_pool, device, None, x, window=window, stride=stride, padding=padding)
