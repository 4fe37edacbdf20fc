"""The errors that jnpu raises. Each is a `jnpu.Error` and also the matching built-in."""

import difflib
import operator
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """Base of every error that jnpu raises."""


class ArgumentError(Error, ValueError):
    """An argument has a value or a shape that the call does not accept."""


class ChipError(Error, ValueError):
    """A chip name is unknown, or a chip file is wrong. `jnpu socs` lists the names."""


class DtypeError(Error, TypeError):
    """The chip refuses this dtype for this op. Cast the operand, or set the option named."""


class MissingKeyError(Error, ValueError):
    """An op races at level 0, so its result depends on the run.

    Name the run with `key=jax.random.key(0)`, or remove the race with `level=1`.
    """


class UnmodelledOpError(Error, NotImplementedError):
    """jnpu has no rule for an op, and will not run it on the host unasked.

    Pass `host=["name"]` to accept the host's bits, or `rules={"name": rule}` to model it.
    """


class DivisionByZeroError(Error, ZeroDivisionError):
    """An integer divisor is zero on the AI CPU, which fails the whole call."""


class LimitError(Error, ValueError):
    """A size is past a stated limit."""


class EndlessLoopError(LimitError):
    """A loop was still running at the step limit.

    Attributes:
        outcomes: the results of the schedules that ended.
    """

    outcomes: frozenset[tuple[Any, ...]] = frozenset()


class InconsistencyError(Error, AssertionError):
    """`assert_consistent` found something. The message is the report."""


class RevealError(Error, ValueError):
    """The black box is not one fixed tree of float32 additions.

    Attributes:
        tree: the `jnpu.Tree` that was found, if only its replay gives other bits; otherwise None.
    """

    tree: Any = None


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" for the known name nearest to `name`, or "" if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def whole_number(
    name: str, value: Any, *, least: int | None = None, most: int | None = None
) -> int:
    """Checks that the argument `name` is an integer from `least` up to the limit `most`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ArgumentError(f"{name}={value!r} must be an integer.")
    if least is not None and number < least:
        raise ArgumentError(f"{name}={number} must be at least {least}.")
    if most is not None and number > most:
        raise LimitError(f"{name}={number:,} is past the limit of {most:,}.")
    return number
