"""`jnpu.compare`, for arrays and for recordings."""

from typing import Any, overload

from .. import _compare
from .._compare import Comparison
from .._errors import ArgumentError, whole_number
from .divergence import Divergence, compare_recordings
from .recording import Recording


@overload
def compare(x: Recording, y: Recording, *, sample: int = 0) -> Divergence: ...
@overload
def compare(x: Any, y: Any) -> Comparison: ...
def compare(x: Any, y: Any, *, sample: int = 0) -> Comparison | Divergence:
    """Compares two arrays, or two pytrees of the same structure, bit for bit.

    Two results of `jnpu.record` give a `Divergence` instead, which names the first op that differs.

    Leaves are taken in the order in which the dicts of `x` were filled, or those of `y` if only
    they have an order of their own. In a dict that is merely sorted, as JAX returns them,
    `layers.2` comes before `layers.10`.

    Equal bits on one input do not show that two orders of addition are the same: a reordered
    bfloat16 matmul changes very few outputs. `jnpu.audit` compares the orders themselves.

    Args:
        x: an array, a torch tensor on any device, a number, or a pytree of them.
        y: another, with the same structure, shapes and dtypes.
        sample: for recordings of different sizes, the sample of the larger at which the smaller
            one starts. Negative numbers count from the end.

    Example:
        >>> import numpy as np
        >>> import jnpu
        >>> before = {"embed": np.float32([1, 2]), "attn": np.float32([3, 4])}
        >>> after = {"embed": np.float32([1, 2.5]), "attn": np.float32([0, 4])}
        >>> jnpu.compare(before, before)
        all 4 elements have equal bits
        >>> result = jnpu.compare(before, after)
        >>> result.count, result.first_path, result.first_index
        (2, "['embed']", (1,))
    """
    recordings = [isinstance(each, Recording) for each in (x, y)]
    if all(recordings):
        return compare_recordings(x, y, whole_number("sample", sample))
    if any(recordings) or sample:
        raise ArgumentError("A recording, or sample=, needs two recordings.")
    return _compare.compare(x, y)
