"""Decides what becomes of each node: run as it is, rewritten by a rule, or refused.

`emulate`, `audit` and `routes` all ask here, so they cannot disagree.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params

from .._chips.device import Device, checked_device, checked_level
from .._errors import ArgumentError, UnmodelledOpError, suggestion
from .._walk.frames import Frame, Node
from .._walk.indices import never_collides
from .exact import EXACT, ROUNDS_IF_COMPLEX, has_floats
from .rules import RULES
from .site import Rule, Site

_FOREIGN = ("pure_callback", "io_callback", "ffi_call", "rng_bit_generator", "rng_uniform")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `emulate` that shape the program, checked and hashable."""

    device: Device
    levels: tuple[tuple[str, int], ...]
    host: frozenset[str]
    rules: tuple[tuple[str, Rule], ...]

    @classmethod
    def of(
        cls,
        device: Any,
        levels: Mapping[str, int] | None,
        host: Iterable[Any],
        rules: Mapping[Any, Rule] | None,
    ) -> Settings:
        soc = checked_device(device).soc
        if not all(isinstance(table, Mapping | None) for table in (levels, rules)):
            raise ArgumentError("levels and rules are dicts, such as levels={'attn': 3}.")
        return cls(
            device,
            tuple(
                (str(scope), checked_level(level, soc)) for scope, level in (levels or {}).items()
            ),
            frozenset(map(_name, [host] if isinstance(host, str | Primitive) else host)),
            tuple((_name(primitive), rule) for primitive, rule in (rules or {}).items()),
        )

    def check_scopes(self, frame: Frame) -> None:
        """A misspelt scope would leave its level unapplied, so it is an error."""
        scopes = {node.scope for node in frame.walk()} if self.levels else set()
        for name, _ in self.levels:
            if not any(f"/{name}/" in f"/{scope}/" for scope in scopes):
                known = {part for scope in scopes for part in scope.split("/")}
                raise ArgumentError(
                    f"levels names {name!r}, but no op runs in such a jax.named_scope.{suggestion(name, known)}"
                )


def _name(primitive: Any) -> str:
    return str(getattr(primitive, "name", primitive))


class Policy:
    """`Settings` applied to the nodes of one trace."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._user_rules = dict(settings.rules)
        self._expansions: dict[Any, Any] = {}

    def device(self, node: Node) -> Device:
        """A jnpu op keeps its own device. The innermost scope in `levels` beats either device's level."""
        device = (
            node.params.get("device") if node.name.startswith("jnpu_") else self.settings.device
        )
        assert isinstance(device, Device)
        path = f"/{node.scope}/" if self.settings.levels else ""
        ends = [
            (path.rfind(f"/{name}/") + len(name), len(name), level)
            for name, level in self.settings.levels
            if f"/{name}/" in path
        ]
        return device.at_level(max(ends)[2]) if ends else device

    def op_params(self, node: Node) -> dict[str, Any]:
        """The parameters of a jnpu op here: its mapped axes have become part of one launch."""
        return node.params | {"device": self.device(node), "mapped": 0}

    def overridden(self, node: Node) -> bool:
        """Whether the user has given this primitive a rule or left it to the host."""
        return node.name in self._user_rules or node.name in self.settings.host

    def expand(self, node: Node, avals: list[Any] | None = None) -> Frame | None:
        """The program that replaces a node, or None if the node runs as it is."""
        name, rule = node.name, self._rule(node)
        if rule is None:
            return None
        site = Site(
            self.device(node), node.backward, name.startswith("scatter") and never_collides(node)
        )
        if (
            name == "scatter"
            and site.unique
            and not getattr(node.params["update_jaxpr"], "eqns", None)
        ):
            return None
        users = rule is self._user_rules.get(name)
        first = site.device if users else site
        avals = node.inputs if avals is None else avals
        signature = rule, site, tuple(node.params.items()), tuple(avals)
        if signature not in self._expansions:
            program = jax.make_jaxpr(lambda *operands: rule(first, *operands, **node.params))(
                *avals
            )
            if users:
                _check_results(node, program.out_avals)
            self._expansions[signature] = program
        return Frame(self._expansions[signature], node, node.eqn.invars, stands_in=True)

    def _rule(self, node: Node) -> Rule | None:
        name = node.name
        if name in self._user_rules and not _inside_rule_for(node):
            return self._user_rules[name]
        if name in self.settings.host:
            return None
        if name in RULES:
            return RULES[name] if has_floats(node) or name == "scatter" else None
        if name in EXACT and not (name in ROUNDS_IF_COMPLEX and node.inputs[0].dtype.kind == "c"):
            return None
        nested = [inner for jaxpr in jaxprs_in_params(node.params) for inner in Frame(jaxpr).walk()]
        exact_inside = all(
            inner.name in EXACT or inner.frames or not has_floats(inner) for inner in nested
        )
        if (
            exact_inside
            and name not in _FOREIGN
            and (name in ("reduce", "reduce_window") or not has_floats(node))
        ):
            return None
        operands = ", ".join(aval.str_short() for aval in node.inputs)
        raise UnmodelledOpError(
            f"{name} of {operands} has no rule for {self.settings.device.soc}. "
            f"Pass host=[{name!r}] to accept the host's bits, or rules={{{name!r}: ...}} to model it."
        )


def _inside_rule_for(node: Node) -> bool:
    """A user's rule may call the primitive that it replaces, and then gets the built-in rule."""
    caller = node.frame.caller
    while caller and (caller.name != node.name or caller.frames):
        caller = caller.frame.caller
    return caller is not None


def _check_results(node: Node, results: list[Any]) -> None:
    if [(aval.ndim, aval.dtype) for aval in results] != [
        (aval.ndim, aval.dtype) for aval in node.outputs
    ]:
        raise ArgumentError(
            f"The rule for {node.name} returned {results}, but the primitive returns {node.outputs}."
        )
