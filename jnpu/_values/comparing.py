"""`jnpu.compare`, for arrays and for recordings."""

from typing import Any

from .. import _compare
from .._errors import ArgumentError, whole_number
from .divergence import compare_recordings
from .recording import Recording


def compare(x: Any, y: Any, *, sample: int = 0, **tolerances: float) -> Any:
    recordings = [isinstance(each, Recording) for each in (x, y)]
    if all(recordings):
        return compare_recordings(x, y, whole_number("sample", sample))
    if any(recordings) or sample:
        raise ArgumentError("A recording, or sample=, needs two recordings.")
    return _compare.compare(x, y, **tolerances)
