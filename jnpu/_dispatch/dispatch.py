"""The one loop that decides, for each step: launch an op, run it as is, rewrite it, or refuse."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _compat
from .._chips.device import Device
from .._dtypes import Spec
from .._errors import ArgumentError, DtypeError, Error, UnmodelledOpError
from .._plan.routing import Route
from .._walk.frames import Frame, Node
from .._walk.indices import never_collides
from .._walk.program import Program, Step, flatten
from .._walk.signatures import axes_of
from ..ops._op import Call, op_p
from .exact import exact_route, has_floats, in_lowered_dtypes, is_exact, lowered_dtypes
from .explicit_sharding import explicit_mesh, per_rank
from .launch import Launch
from .rules import RULES, unordered
from .scatters import only_overwrites
from .settings import Settings
from .site import Rule, Site


class Decision(NamedTuple):
    """What becomes of a step. With neither an op to launch nor a rewrite, JAX runs it as it is.

    Attributes:
        launch: what the chip is asked to run, if its tables have a row for that.
        rewrite: the program that replaces the step. Equal steps share one, so its launches take
            their line and scope from the step.
        by_users_rule: whether the rewrite is the user's, and so may compute anything.
    """

    launch: Launch | None = None
    rewrite: Program | None = None
    by_users_rule: bool = False


@dataclasses.dataclass(frozen=True)
class Dispatched:
    """A program, with a decision for each of its steps and for those of its rewrites."""

    program: Program
    decisions: dict[Step, Decision]

    def launches(self, program: Program | None = None) -> Iterator[Launch]:
        """In program order, and once for a loop's body."""
        for step in (program or self.program).walk():
            launch, rewrite, _ = self.decisions[step]
            if launch:
                yield launch
            if rewrite:
                node = step.node
                yield from (inner.at(node.source, node.scope) for inner in self.launches(rewrite))


class _Place(NamedTuple):
    """What encloses a program.

    Attributes:
        mesh_axes: the manual axes of the `shard_map`s round it, with their sizes.
        rules: the primitives whose user's rules it is part of. Such a rule may call the primitive
            that it replaces, and then gets the built-in rule.
        built_in: whether it is the body of a built-in rule, whose data movement is jnpu's own.
    """

    mesh_axes: tuple[tuple[str, int], ...] = ()
    rules: frozenset[str] = frozenset()
    built_in: bool = False


def outline(frame: Frame, settings: Settings, consts: Sequence[Any] | None = None) -> Program:
    """The steps that `dispatch` decides on."""
    return flatten(frame, lambda node: settings.overrides(node.name), consts)


def dispatch(frame: Frame, settings: Settings, consts: Sequence[Any] | None = None) -> Dispatched:
    """Decides on every step of a traced function. What cannot run is a launch with an error."""
    dispatcher = _Dispatcher(settings)
    program = outline(frame, settings, consts)
    dispatcher.decide_all(program, _Place())
    return Dispatched(program, dispatcher.decisions)


class _Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.decisions: dict[Step, Decision] = {}
        self._user_rules = dict(settings.rules)
        self._rewrites: dict[Hashable, Program] = {}

    def decide_all(self, program: Program, place: _Place) -> None:
        for step in program.steps:
            node = step.node
            for nested in step.programs:
                self.decide_all(nested, _inside(node, place))
            try:
                self.decisions[step] = Decision() if step.programs else self._decide(node, place)
            except (DtypeError, UnmodelledOpError) as error:
                self.decisions[step] = Decision(self._launch(node, node.name, error=error))

    def _device(self, node: Node) -> Device:
        """A jnpu op keeps its own device. A scope in `levels` beats either device's level."""
        device = node.params["device"] if node.eqn.primitive is op_p else self.settings.device
        level = self._scope_level(node)
        return device if level is None else device.at_level(level)

    def _scope_level(self, node: Node) -> int | None:
        return self.settings.level_in(node.scope) if self.settings.levels else None

    def _launch(self, node: Node, name: str, **fields: Any) -> Launch:
        inputs = tuple(Spec.of(aval) for aval in node.inputs if hasattr(aval, "dtype"))
        return Launch(name, self._device(node), inputs, node.source, node.scope, **fields)

    def _decide(self, node: Node, place: _Place) -> Decision:
        name = node.name
        if node.eqn.primitive is op_p:
            if explicit_mesh(node):
                return Decision(rewrite=self._per_rank(node, place, unique=False))
            return Decision(self._op_launch(node, place))
        if name in self._user_rules and name not in place.rules:
            return Decision(rewrite=self._by_users_rule(node, place), by_users_rule=True)
        if name in self.settings.host:
            return Decision(self._launch(node, name))
        if name in RULES and (has_floats(node) or name == "scatter"):
            return self._by_built_in_rule(node, place)
        if not is_exact(node):
            raise _unmodelled(node, self.settings.device)
        if lowered := lowered_dtypes(node, self._device(node)):
            traced = _trace_rule(in_lowered_dtypes(node, lowered), node, place)
            return Decision(rewrite=self._rewritten(Frame(traced, node, stands_in=True), place))
        return Decision(None if place.built_in else self._exact_launch(node))

    def _by_built_in_rule(self, node: Node, place: _Place) -> Decision:
        unique = node.name.startswith("scatter") and never_collides(node)
        if node.name == "scatter" and unique and only_overwrites(node.params):
            return Decision()
        if explicit_mesh(node) and axes_of(node):
            return Decision(rewrite=self._per_rank(node, place, unique))
        site = Site(self._device(node), node.backward, unique)
        params = tuple(node.params.items())
        key = node.name, site, params, tuple(node.inputs), place, self._scope_level(node)
        if key not in self._rewrites:
            traced = _trace_rule(functools.partial(RULES[node.name], site), node, place)
            frame = Frame(traced, node, stands_in=True)
            self._rewrites[key] = self._rewritten(frame, place._replace(built_in=True))
        return Decision(self._unordered_launch(node), self._rewrites[key])

    def _per_rank(self, node: Node, place: _Place, unique: bool) -> Program:
        rule = per_rank(node, unique, only_the_hosts=self.settings.sharding == "host")
        return self._rewritten(Frame(_trace_rule(rule, node, place), node, stands_in=True), place)

    def _op_launch(self, node: Node, place: _Place) -> Launch:
        """The axes that `vmap` gave the op become part of one launch."""
        op, _, operands = Call.of(node.inputs, node.params)
        device = self._device(node)
        inputs = tuple(map(Spec.of, operands))
        return Launch(
            op.name,
            device,
            inputs,
            node.source,
            node.scope,
            op,
            route=op.signature(device, inputs).route,
            claim=op.claim(device, inputs),
            own_device=not (place.built_in or self.settings.ops_are_rules),
        )

    def _unordered_launch(self, node: Node) -> Launch | None:
        found = unordered(node)
        if found is None:
            return None
        name, claim = found
        dtype = node.outputs[0].dtype
        route = Route(name, (dtype,), dtype, "aicore", "assumed")
        return self._launch(node, name, route=route, claim=claim)

    def _exact_launch(self, node: Node) -> Launch | None:
        route = exact_route(node, self._device(node))
        if route is None:
            return None
        error: Error | None = None
        if route.refusal:
            error = DtypeError(f"{node.name} of {Spec.of(node.inputs[-1])}: {route.refusal}")
        return self._launch(node, route.op, route=route, error=error)

    def _by_users_rule(self, node: Node, place: _Place) -> Program:
        rule = functools.partial(self._user_rules[node.name], self._device(node))
        traced = _trace_rule(rule, node, place)
        results = traced.out_avals
        if [(x.ndim, x.dtype) for x in results] != [(x.ndim, x.dtype) for x in node.outputs]:
            raise ArgumentError(
                f"The rule for {node.name} returned {results}, "
                f"but the primitive returns {node.outputs}.\n  at {node.source}"
            )
        frame = Frame(traced, node, node.eqn.invars, stands_in=True)
        return self._rewritten(frame, _Place(place.mesh_axes, place.rules | {node.name}))

    def _rewritten(self, frame: Frame, place: _Place) -> Program:
        program = outline(frame, self.settings)
        self.decide_all(program, place)
        return program


def _inside(node: Node, place: _Place) -> _Place:
    if node.name != "shard_map":
        return place
    mesh, names, _, _ = _compat.shard_map_arguments(node.eqn)
    entered = tuple((name, size) for name, size in mesh.shape.items() if name in names)
    return place._replace(mesh_axes=place.mesh_axes + entered)


def _trace_rule(rule: Rule, node: Node, place: _Place) -> Any:
    def body(*operands: Any) -> Any:
        return rule(*operands, **node.params)

    with _compat.source_context(_compat.name_stack(node.eqn), node.traceback):
        return _compat.trace_beside(node.eqn, body, node.inputs, dict(place.mesh_axes))


def _unmodelled(node: Node, device: Device) -> UnmodelledOpError:
    name = node.name
    operands = ", ".join(aval.str_short() for aval in node.inputs)
    return UnmodelledOpError(
        f"{name} of {operands} has no rule for {device.soc}. "
        f"Pass host=[{name!r}] to accept the host's bits, or rules={{{name!r}: ...}} to model it."
    )
