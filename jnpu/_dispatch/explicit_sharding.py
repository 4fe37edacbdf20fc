"""On an Explicit mesh, types say where arrays are cut. Each step becomes a `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import _compat
from .._axes import Action, Axes, Label
from .._walk.frames import Node
from .._walk.signatures import axes_of
from ..ops._op import op_p

_SUMS = ("reduce_sum", "dot_general", "conv_general_dilated")


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """The names in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def explicit_mesh(node: Node) -> Any:
    """The mesh over which some operand or result is cut, if its type says so."""
    for aval in (*node.inputs, *node.outputs):
        sharding = getattr(aval, "sharding", None)
        if sharding is not None and any(sharding.spec):
            return sharding.mesh
    return None


def _adds_partial_results(node: Node) -> Action | None:
    """The action along which the step's results on parts of an axis add up to its whole result."""
    if node.name == "scatter-add":
        return Action.SCATTER
    if node.eqn.primitive is op_p:
        has_bias = len(node.inputs) - node.params["keyed"] > 2
        return Action.SUM if node.params["op"].linear and not has_bias else None
    return Action.SUM if node.name in _SUMS else None


def _cuts(node: Node, axes: Axes) -> dict[Label, tuple[str, ...]]:
    """The mesh axes over which each label stays cut. Other labels are gathered."""
    summed = _adds_partial_results(node)
    cuts: dict[Label, tuple[str, ...]] = {}
    for aval, labels in zip((*node.outputs, *node.inputs), (*axes.outputs, *axes.inputs)):
        for label, entry in zip(labels, aval.sharding.spec):
            taken = {name for names in cuts.values() for name in names}
            may_be_cut = axes.actions.get(label) in (None, summed)
            if entry and may_be_cut and label not in cuts and taken.isdisjoint(mesh_axes(entry)):
                cuts[label] = mesh_axes(entry)
    return cuts


def per_rank(node: Node, unique: bool, only_the_hosts: bool) -> Callable[..., list[Array]]:
    """The step as each rank's own launch, and an all-reduce if it sums over a cut axis."""
    mesh = explicit_mesh(node)
    axes = axes_of(node)
    assert axes is not None
    cuts = {} if only_the_hosts else _cuts(node, axes)
    summed = [label for label in cuts if label in axes.actions]
    ranks = tuple(name for label in summed for name in cuts[label])
    params = dict(node.params)
    params |= {name: None for name in ("sharding", "out_sharding") if name in params}
    if unique:
        params["unique_indices"] = True

    def specs(avals: Sequence[Any], labels: Sequence[Sequence[Label]]) -> tuple[jax.P, ...]:
        return tuple(
            jax.P(*(cuts.get(label) if size > 1 else None for label, size in zip(own, aval.shape)))
            for aval, own in zip(avals, labels)
        )

    def on_one_rank(*operands: Array) -> tuple[Array, ...]:
        if ranks and node.name == "scatter-add":
            x, *rest = operands
            (added,) = _compat.bind_with(node.eqn, [jnp.zeros_like(x), *rest], params)
            return (x + lax.psum(added, ranks),)
        results = _compat.bind_with(node.eqn, operands, params)
        return tuple(lax.psum(result, ranks) if ranks else result for result in results)

    def on_all_ranks(*operands: Array, **_: Any) -> list[Array]:
        in_specs = specs(node.inputs, axes.inputs)
        placed = [
            jax.reshard(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(operands, in_specs)
        ]
        results = jax.shard_map(
            on_one_rank,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=specs(node.outputs, axes.outputs),
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*placed)
        wanted = (jax.NamedSharding(mesh, aval.sharding.spec) for aval in node.outputs)
        return list(map(jax.reshard, results, wanted))

    return on_all_ranks
