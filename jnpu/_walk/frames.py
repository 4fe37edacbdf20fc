"""The one jaxpr walker: frames, their nodes, and a loop that evaluates them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from .._compat import high_level_body, scan_counts
from .._source import UNKNOWN, Source, user_line

CONTROL_FLOW = ("cond", "while", "scan")
_CALLS = {
    **dict.fromkeys(
        ("jit", "remat2", "checkpoint", "composite", "xla_metadata_call", "eval_jaxpr"), "jaxpr"
    ),
    **dict.fromkeys(("closed_call", "call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vmap_call": "call",
}


class Frame:
    """One use of a jaxpr. JAX shares jaxprs between call sites, so the caller is part of its identity.

    Attributes:
        arguments: for each input, the caller's operand that it always equals, if there is one.
        stands_in: whether the program replaces its caller, so that its own source lines mean nothing.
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

    def evaluate(
        self,
        args: Sequence[Any],
        visit: Callable[[Node, list[Any]], Sequence[Any]],
        consts: Sequence[Any] | None = None,
        literal: Callable[[Literal], Any] = lambda atom: atom.val,
    ) -> list[Any]:
        """Feeds `args` through `visit(node, inputs) -> outputs`. They may be values, or facts about values."""
        values = dict(zip(self.jaxpr.constvars, self.consts if consts is None else consts))
        values.update(zip(self.jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for node in self.nodes:
            info = node.eqn.source_info
            names = source_info_util.current_name_stack() + info.name_stack
            with source_info_util.user_context(node.traceback, name_stack=names):
                values.update(
                    zip(node.eqn.outvars, visit(node, read(node.eqn.invars)), strict=True)
                )
        return read(self.jaxpr.outvars)


class Node:
    """An equation in its frame, with the scopes and the user's line that it inherits from its callers."""

    def __init__(self, eqn: JaxprEqn, frame: Frame) -> None:
        self.eqn, self.frame = eqn, frame
        self.name, self.params = eqn.primitive.name, eqn.params
        self.inputs: list[Any] = [atom.aval for atom in eqn.invars]
        self.outputs: list[Any] = [var.aval for var in eqn.outvars]

    @functools.cached_property
    def _located(self) -> tuple[Source, Any]:
        traceback = self.eqn.source_info.traceback
        source = UNKNOWN if self.frame.replaces_code else user_line(traceback)
        return (
            self.frame.caller._located
            if source == UNKNOWN and self.frame.caller
            else (source, traceback)
        )

    @property
    def source(self) -> Source:
        return self._located[0]

    @property
    def traceback(self) -> Any:
        return self._located[1]

    @functools.cached_property
    def _stack(self) -> tuple[Any, ...]:
        return (
            self.frame.caller._stack if self.frame.caller else ()
        ) + self.eqn.source_info.name_stack.stack

    @property
    def scope(self) -> str:
        """The enclosing `jax.named_scope` names, joined by slashes."""
        names = (entry.name for entry in self._stack if type(entry).__name__ == "Scope")
        return "/".join(name for name in names if "->" not in name)  # einsum adds its subscripts.

    @property
    def backward(self) -> bool:
        """Whether this belongs to a backward pass, and not to a forward one that is recomputed in it."""
        marks = [(type(entry).__name__, entry.name) for entry in self._stack]
        return ("Transform", "transpose") in marks and (
            "Scope",
            "rematted_computation",
        ) not in marks

    @functools.cached_property
    def callee(self) -> Frame | None:
        """The program, if this node only calls one. `callee_inputs` picks its arguments."""
        if self.name == "call_hi_primitive":
            return Frame(high_level_body(self.eqn), self, self.eqn.invars, stands_in=True)
        if self.name in _CALLS:
            program = self.params.get(_CALLS[self.name]) or next(
                iter(jaxprs_in_params(self.params))
            )
        elif self.name == "cond" and self.params.get("branches_platforms"):
            # `lax.platform_dependent`: every host takes the CPU's branch.
            choices = zip(self.params["branches"], self.params["branches_platforms"])
            program = next(
                (b for b, names in choices if names is None or "cpu" in names),
                self.params["branches"][0],
            )
        else:
            return None
        return Frame(program, self, self.callee_inputs(self.eqn.invars))

    def callee_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[1:] if self.name == "cond" else inputs

    @functools.cached_property
    def frames(self) -> list[Frame]:
        """The nested programs: a cond's branches, a while's test and body, or the one of any other node."""
        atoms, params = self.eqn.invars, self.params
        if self.callee:
            return [self.callee]
        if self.name == "cond":
            return [Frame(branch, self, atoms[1:]) for branch in params["branches"]]
        if self.name == "while":
            test, body, _ = self.loop_inputs(atoms)
            return [
                Frame(params["cond_jaxpr"], self, test),
                Frame(params["body_jaxpr"], self, body),
            ]
        if self.name == "scan":
            return [Frame(params["jaxpr"], self, self.loop_inputs(atoms)[0])]
        return [Frame(params["jaxpr"], self)] if self.name == "shard_map" else []

    def loop_inputs(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """A scan's (constants, carries, sequences), or a while's (test constants, body constants, carries)."""
        first, second = (
            scan_counts(self.eqn)
            if self.name == "scan"
            else (self.params["cond_nconsts"], self.params["body_nconsts"])
        )
        return (
            list(inputs[:first]),
            list(inputs[first : first + second]),
            list(inputs[first + second :]),
        )

    def bind(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Runs the equation as JAX would."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*inputs, **primitive.get_bind_params(self.params))
        return result if primitive.multiple_results else [result]
