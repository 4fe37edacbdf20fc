"""A jaxpr as frames and nodes that know their callers, and so their scopes and the user's line."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from .. import _compat
from .._source import UNKNOWN, Source, user_line

Item = TypeVar("Item")

CONTROL_FLOW = ("cond", "while", "scan")

# Primitives that only call a program, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "composite": "jaxpr",
    "xla_metadata_call": "jaxpr",
    "eval_jaxpr": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


class Frame:
    """One use of a jaxpr. JAX shares jaxprs between call sites, so the caller is part of it.

    Args:
        program: a jaxpr, with or without its constants.
        caller: the node in which it is nested.
        arguments: for each input, the caller's operand that it always equals, if there is one.
        stands_in: whether it replaces its caller, so that its own source lines mean nothing.
    """

    def __init__(
        self,
        program: Any,
        caller: Node | None = None,
        arguments: Sequence[Any] = (),
        stands_in: bool = False,
    ) -> None:
        self.program = program
        self.jaxpr = getattr(program, "jaxpr", program)
        self.consts = list(getattr(program, "consts", ()))
        self.caller = caller
        self.replaces_code: bool = stands_in or bool(caller and caller.frame.replaces_code)
        self.arguments = dict(zip(self.jaxpr.invars, arguments))

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return [Node(eqn, self) for eqn in self.jaxpr.eqns]

    @functools.cached_property
    def producers(self) -> dict[Any, Node]:
        return {var: node for node in self.nodes for var in node.eqn.outvars}

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those of the programs nested in it."""
        for node in self.nodes:
            yield node
            for frame in node.frames:
                yield from frame.walk()

    def propagate(
        self,
        args: Sequence[Any],
        visit: Callable[[Node, list[Any]], Sequence[Any]],
        consts: Sequence[Any] | None = None,
        literal: Callable[[Literal], Any] = lambda atom: atom.val,
    ) -> list[Any]:
        """Feeds `args` through `visit(node, inputs) -> outputs`. They need not be arrays."""
        values = dict(zip(self.jaxpr.constvars, self.consts if consts is None else consts))
        values.update(zip(self.jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for node in self.nodes:
            values.update(zip(node.eqn.outvars, visit(node, read(node.eqn.invars)), strict=True))
        return read(self.jaxpr.outvars)

    def evaluate(
        self,
        args: Sequence[Any],
        visit: Callable[[Node, list[Any]], Sequence[Any]],
        consts: Sequence[Any] | None = None,
        literal: Callable[[Literal], Any] = lambda atom: atom.val,
    ) -> list[Any]:
        """`propagate`, where whatever `visit` binds keeps the node's scopes and line."""

        def in_context(node: Node, inputs: list[Any]) -> Sequence[Any]:
            with _compat.source_context(_compat.name_stack(node.eqn), node.traceback):
                return visit(node, inputs)

        return self.propagate(args, in_context, consts, literal)


class Node:
    """An equation in its frame. `inputs` and `outputs` are abstract values."""

    def __init__(self, eqn: JaxprEqn, frame: Frame) -> None:
        self.eqn = eqn
        self.frame = frame
        self.name: str = eqn.primitive.name
        self.params: dict[str, Any] = eqn.params
        self.inputs: list[_compat.Aval] = [atom.aval for atom in eqn.invars]
        self.outputs: list[_compat.Aval] = [var.aval for var in eqn.outvars]

    @functools.cached_property
    def _line_and_traceback(self) -> tuple[Source, Any]:
        """The node's own or, if none of that is the user's code, its caller's."""
        traceback = self.eqn.source_info.traceback
        source = UNKNOWN if self.frame.replaces_code else user_line(traceback)
        if source == UNKNOWN and self.frame.caller:
            return self.frame.caller._line_and_traceback
        return source, traceback

    @property
    def source(self) -> Source:
        return self._line_and_traceback[0]

    @property
    def traceback(self) -> Any:
        return self._line_and_traceback[1]

    @functools.cached_property
    def _names(self) -> _compat.Names:
        own = _compat.enclosing_names(self.eqn)
        if self.frame.caller is None:
            return own
        outer = self.frame.caller._names
        return _compat.Names(outer.scopes + own.scopes, outer.transformations + own.transformations)

    @property
    def scope(self) -> str:
        """The enclosing `jax.named_scope` names, joined by slashes."""
        # einsum opens a scope of its subscripts.
        return "/".join(name for name in self._names.scopes if "->" not in name)

    @property
    def backward(self) -> bool:
        """Whether this belongs to a backward pass, and not to a forward one recomputed in it."""
        scopes, transformations = self._names
        return "transpose" in transformations and "rematted_computation" not in scopes

    @functools.cached_property
    def callee(self) -> Frame | None:
        """The program, if this node only calls one. `callee_inputs` picks its arguments."""
        if self.name == "call_hi_primitive":
            return Frame(_compat.high_level_body(self.eqn), self, self.eqn.invars, stands_in=True)
        if self.name in _CALLS:
            program = self.params.get(_CALLS[self.name]) or next(jaxprs_in_params(self.params))
        elif self.name == "cond" and self.params.get("branches_platforms"):
            program = self._cpu_branch()
        else:
            return None
        return Frame(program, self, self.callee_inputs(self.eqn.invars))

    def _cpu_branch(self) -> Any:
        """Of `lax.platform_dependent`. Every host takes it, so that the bits are the same."""
        for branch, platforms in zip(self.params["branches"], self.params["branches_platforms"]):
            if platforms is None or "cpu" in platforms:
                return branch
        return self.params["branches"][0]

    def callee_inputs(self, inputs: Sequence[Item]) -> Sequence[Item]:
        return inputs[1:] if self.name == "cond" else inputs

    @functools.cached_property
    def frames(self) -> list[Frame]:
        """A cond's branches, a while's test and body, or another's only nested program."""
        atoms = self.eqn.invars
        if self.callee:
            return [self.callee]
        if self.name == "cond":
            return [Frame(branch, self, atoms[1:]) for branch in self.params["branches"]]
        if self.name == "while":
            test_constants, body_constants, _ = self.loop_inputs(atoms)
            return [
                Frame(self.params["cond_jaxpr"], self, test_constants),
                Frame(self.params["body_jaxpr"], self, body_constants),
            ]
        if self.name == "scan":
            constants, _, _ = self.loop_inputs(atoms)
            return [Frame(self.params["jaxpr"], self, constants)]
        if self.name == "shard_map":
            return [Frame(self.params["jaxpr"], self)]
        return []

    def loop_inputs(self, inputs: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """A scan's constants, carries and sequences; a while's two constants and carries."""
        if self.name == "scan":
            first, second = _compat.scan_counts(self.eqn)
        else:
            first, second = self.params["cond_nconsts"], self.params["body_nconsts"]
        end = first + second
        return list(inputs[:first]), list(inputs[first:end]), list(inputs[end:])

    def bind(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the equation as JAX would."""
        return _compat.bind(self.eqn, inputs)
