"""A primitive for an exact op of another front end, of which only the axes are known."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import Primitive

from .. import _compat
from .._dtypes import Spec


class StandIn(Primitive):
    """It can be traced and analysed, but not run."""

    multiple_results = True


@functools.cache
def _primitive(name: str) -> StandIn:
    def result_types(*_: Any, shape: Any, dtypes: Any, **__: Any) -> list[_compat.Aval]:
        return [_compat.abstract(Spec(*each)) for each in zip(shape, dtypes)]

    primitive = StandIn(name)
    primitive.def_abstract_eval(result_types)
    return primitive


def stand_in(
    name: str,
    operands: Sequence[Array],
    results: Sequence[Spec],
    along: tuple[int, ...] | None,
    options: str = "",
) -> list[Array]:
    """Traces one step.

    Args:
        along: the axes along which it acts, if all its arrays line up from axis 0. None if nothing
            is known.
        options: its other arguments, so that traces can be compared.
    """
    shape, dtypes = zip(*results) if results else ((), ())
    params = {"shape": shape, "dtypes": dtypes, "along": along, "options": options}
    return list(_primitive(name).bind(*operands, **params))
