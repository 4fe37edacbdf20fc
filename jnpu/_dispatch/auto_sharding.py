"""Refuses reductions of arrays with Auto shardings, whose cuts only the compiler knows."""

from collections.abc import Sequence
from typing import Any

import jax

from .. import _compat
from .._errors import UnmodelledOpError
from .._source import with_line
from .._walk.frames import Frame, Node
from .._walk.program import Program, Step, Value
from .dispatch import dispatch
from .explicit_sharding import mesh_axes
from .settings import Settings


def _auto_axes(mesh: Any) -> set[str]:
    return {name for name in mesh.auto_axes if mesh.shape[name] > 1}


def _names_any(spec: Any, names: set[str]) -> bool:
    return any(
        entry is jax.P.UNCONSTRAINED or not names.isdisjoint(mesh_axes(entry)) for entry in spec
    )


def _is_cut(sharding: Any) -> bool:
    """Whether an array with this sharding is cut along axes that its type does not show."""
    if isinstance(sharding, jax.NamedSharding):
        return _names_any(sharding.spec, _auto_axes(sharding.mesh))
    return sharding is not None and not sharding.is_fully_replicated


def _may_be_cut(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):  # Under an outer jit, only the mesh is known.
        return bool(_auto_axes(jax.typeof(array).sharding.mesh))
    return _is_cut(getattr(array, "sharding", None))


def cut_by_compiler(arrays: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arrays that have, or may have, an Auto sharding."""
    return tuple(position for position, array in enumerate(arrays) if _may_be_cut(array))


def _makes_cuts(node: Node) -> bool:
    if node.name == "shard_map":
        mesh, _, _, out_specs = _compat.shard_map_arguments(node.eqn)
        return any(_names_any(spec, _auto_axes(mesh)) for spec in out_specs)
    if node.name == "sharding_constraint":
        return _is_cut(node.params["sharding"])
    if node.name == "device_put":
        return any(
            isinstance(to, jax.sharding.Sharding) and _is_cut(to) for to in node.params["devices"]
        )
    return False


def refuse_unknown_cuts(frame: Frame, settings: Settings, cut_inputs: Sequence[int]) -> None:
    """Raises if an array with an Auto sharding reaches a reduction outside `shard_map`."""
    if settings.sharding == "host":
        return
    if not (
        cut_inputs or any(map(_may_be_cut, frame.consts)) or any(map(_makes_cuts, frame.walk()))
    ):
        return
    dispatched = dispatch(frame, settings)

    def refuse_reductions(step: Step) -> None:
        for launch in dispatched.launches(Program([], [step], [])):
            if launch.op and launch.claims:
                error = UnmodelledOpError(
                    f"{launch.name} takes an array with an Auto sharding, so jnpu cannot know "
                    "where the compiler cuts it. To model the ranks, use jax.shard_map or an "
                    "Explicit mesh. If the sharding is only the host's, pass sharding='host'."
                )
                raise with_line(error, launch.source)

    def follow(program: Program, cut: set[Value]) -> bool:
        """Whether a cut array reaches the program's results."""
        for step in program.steps:
            takes_cut = any(value in cut or _may_be_cut(value.constant) for value in step.inputs)
            if step.node.name == "shard_map":
                mesh, manual, _, _ = _compat.shard_map_arguments(step.node.eqn)
                takes_cut = takes_cut and bool(_auto_axes(mesh) - manual)
            if takes_cut:
                refuse_reductions(step)
            nested = [follow(inner, set()) for inner in step.programs]
            if takes_cut or any(nested) or _makes_cuts(step.node):
                cut.update(step.outputs)
        return not cut.isdisjoint(program.outputs)

    program = dispatched.program
    follow(program, {program.inputs[position] for position in cut_inputs})
