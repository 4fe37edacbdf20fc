"""Along which axes an exact op acts, for those that `rules/moves.py` does not write out."""

import functools
import re
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from .._walk.stand_in import stand_in
from . import private
from .rules.table import Call, Rule


def _along(op: private.Op, named: dict[str, Any], ranks: set[int]) -> tuple[int, ...] | None:
    """None unless all the arrays have one rank, and the op is of a known kind."""
    if len(ranks) != 1 or op.is_view:
        return None
    (rank,) = ranks
    if spatial := re.search(r"(pool|pad|nearest|exact)(\d)d", private.base_name(op)):
        return tuple(range(rank - int(spatial[2]), rank))
    if private.base_name(op) in ("cummax", "cummin", "kthvalue", "median", "mode") and rank:
        return (named["dim"] % rank,) if "dim" in named else None
    return None


@functools.cache
def rule_for(op: private.Op, hosted_as: str | None) -> Rule:
    """An op that is left to the host takes the name by which the user did so."""
    name = hosted_as or str(op)

    def unknown(call: Call, *args: Any, **kwargs: Any) -> list[Array]:
        named = private.defaults(op) | dict(zip(dict(private.parameters(op)), args)) | kwargs
        leaves = private.tree_leaves(named)
        operands = [leaf for leaf in leaves if isinstance(leaf, Array)]
        options = repr([leaf for leaf in leaves if not isinstance(leaf, Array)])
        if torch.Tag.pointwise in op.tags:
            operands = [jnp.broadcast_to(x, call.shape) for x in operands]
            return stand_in(name, operands, call.results, (), options)
        ranks = {x.ndim for x in operands} | {len(result.shape) for result in call.results}
        return stand_in(name, operands, call.results, _along(op, named, ranks), options)

    return Rule(unknown)
