"""`jnpu.routes`: which ops of a JAX function leave the AI Core."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._chips.device import Device
from ._emulate.exact import exact_route
from ._emulate.policy import Policy, Settings
from ._errors import DtypeError, UnmodelledOpError
from ._plan.routing import Route
from ._source import Source
from ._walk.frames import Frame, Node
from ._walk.trace import as_jit_takes_it, split_call, trace
from .ops._primitive import Op


class Placement(NamedTuple):
    """Where one op runs. `engine` is "aicore", "aicpu", "refused" or, if jnpu has no rule, "unknown"."""

    op: str
    dtypes: tuple[str, ...]
    engine: str
    source: Source
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.engine}: {self.op}({', '.join(self.dtypes)}) at {self.source}{self.reason and '. '}{self.reason}"


class Placements(list[Placement]):
    """A list that prints one op to a line."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No op falls to the AI CPU or is refused."


def _placement(route: Route, node: Node) -> Placement:
    op = dict(node.params.get("options", ())).get("name") if route.op == "other" else route.op
    engine = "refused" if route.refusal else route.engine
    return Placement(
        str(op), tuple(map(str, route.dtypes)), engine, node.source, route.refusal or ""
    )


def placements(frame: Frame, policy: Policy, in_rule: bool = False) -> Iterator[Placement]:
    """The data movement inside a rule is jnpu's own, so only its ops count there."""
    for node in frame.walk():
        try:
            if isinstance(op := node.eqn.primitive, Op):
                yield _placement(
                    op.plan(node.inputs, policy.op_params(node), stages=False).route, node
                )
            elif node.frames:
                continue
            elif expansion := policy.expand(node):
                yield from placements(expansion, policy, in_rule=True)
            elif not in_rule and (route := exact_route(node, policy.device(node))):
                yield _placement(route, node)
        except (DtypeError, UnmodelledOpError) as error:
            dtypes = tuple(dict.fromkeys(str(aval.dtype) for aval in node.inputs))
            refused = isinstance(error, DtypeError)
            yield Placement(
                node.name,
                dtypes,
                "refused" if refused else "unknown",
                node.source,
                str(error) * refused,
            )


def routes(
    fn: Callable[..., Any], /, *args: Any, device: Device, everything: bool = False
) -> Placements:
    """Lists each op of `fn(*args)` that would fall to the AI CPU or be refused, with its dtype and line.

    Only shapes are needed. With `everything`, ops on the AI Core are listed too. JAX has promoted
    the operands by the time jnpu sees them: `int32 / int32` arrives as two casts and a float32 division.
    """
    policy, (call, arrays) = Policy(Settings.of(device, None, (), None)), split_call(fn, args, {})
    found = placements(trace(call, list(map(as_jit_takes_it, arrays))).frame, policy)
    return Placements(
        dict.fromkeys(entry for entry in found if everything or entry.engine != "aicore")
    )
