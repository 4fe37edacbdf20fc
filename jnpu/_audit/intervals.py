"""A number that is known only to lie between two bounds.

Given such sizes, the planner runs to its end only if it decides alike for all that they stand for.
So the audit covers every size, without planning each.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import NoReturn


class Undecided(Exception):
    """The planner's next step depends on which number it is."""


def _undecided(*_: object) -> NoReturn:
    raise Undecided


def _bounds(number: Interval | int) -> tuple[int, int]:
    return (number.low, number.high) if isinstance(number, Interval) else (number, number)


def between(low: int, high: int) -> Interval | int:
    return low if low == high else Interval(low, high)


def _monotonic(combine: Callable[[int, int], int]) -> Callable[..., Interval | int]:
    """Arithmetic whose extremes lie at the operands' bounds."""

    def on_intervals(left: Interval | int, right: Interval | int) -> Interval | int:
        corners = [combine(*pair) for pair in itertools.product(_bounds(left), _bounds(right))]
        return between(min(corners), max(corners))

    return on_intervals


def _comparison(holds: Callable[[int, int], bool]) -> Callable[..., bool]:
    def on_intervals(left: Interval, right: Interval | int) -> bool:
        answers = {holds(*pair) for pair in itertools.product(_bounds(left), _bounds(right))}
        return answers.pop() if len(answers) == 1 else _undecided()

    return on_intervals


_floor_divide = _monotonic(operator.floordiv)


class Interval:
    """Any integer from `low` to `high`, which is larger."""

    def __init__(self, low: int, high: int) -> None:
        self.low = low
        self.high = high

    __add__ = __radd__ = _monotonic(operator.add)
    __mul__ = __rmul__ = _monotonic(operator.mul)
    __sub__ = _monotonic(operator.sub)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = __rsub__ = __rfloordiv__ = _undecided
    __index__ = __hash__ = bit_length = _undecided

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __floordiv__(self, divisor: Interval | int) -> Interval | int:
        return _undecided() if isinstance(divisor, Interval) else _floor_divide(self, divisor)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Interval | int):
            return False
        low, high = _bounds(other)
        return False if high < self.low or self.high < low else _undecided()

    def __bool__(self) -> bool:
        return self != 0
