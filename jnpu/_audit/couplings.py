"""Findings whose cause is the function itself, which no level cures."""

import dataclasses
import functools

from .._source import UNKNOWN
from .._walk.frames import Node
from ..ops._op import op_p
from ..ops._quantize import SharesScales
from .finding import PROGRAM, Finding
from .flow import Suspect
from .paired import PairedStep
from .tracing import Divergence, Growth
from .tracks import Coupling
from .uses import Growing
from .witness import neighbours_witness

_UNKNOWN = "jnpu has no rule for how this moves the {}, so it cannot vouch for it."

# For each coupling along the batch: the promises that it breaks, the most telling first, and why.
_ALONG_THE_BATCH = {
    Coupling.MIXES: (
        ("batch", "position"),
        "It combines or selects across the batch axis, so a sample's result can depend on the "
        "other samples.",
    ),
    Coupling.UNKNOWN: (("batch", "position"), _UNKNOWN.format("samples")),
    Coupling.PLACE: (
        ("position", "batch"),
        "Its values depend on each sample's place in the batch.",
    ),
    Coupling.ONE_KEY: (
        ("position", "batch"),
        "One random key serves the whole batch, so a sample's numbers depend on its place. Give "
        "each its own key.",
    ),
    Coupling.SIZE: (("batch",), "The batch size itself enters the result."),
}
_ALONG_THE_LENGTH = {
    Coupling.MIXES: "A token's result can depend on later tokens, or on how many there are.",
    Coupling.UNMASKED: "It takes in every token, and no mask hides the later ones.",
    Coupling.UNKNOWN: _UNKNOWN.format("tokens"),
    Coupling.PLACE: "Its values depend on which rank holds each token.",
    Coupling.ONE_KEY: "One random key serves all tokens, so their numbers can follow the length.",
    Coupling.SIZE: "The length itself enters the result.",
    Coupling.LAST_TOKEN: "It hands the last token's value to earlier ones.",
}


def _name(node: Node) -> str:
    return node.params["op"].name if node.eqn.primitive is op_p else node.name


def coupling_findings(
    suspects: list[Suspect], growth: Growth, check: tuple[str, ...]
) -> list[Finding]:
    """One for each line. A mean over the batch also divides by its size, but one cause will do."""
    by_line: dict[str, Finding] = {}
    coupled = [
        (suspect, suspect.cause) for suspect in suspects if isinstance(suspect.cause, Coupling)
    ]
    for suspect, how in sorted(coupled, key=lambda pair: pair[1].value):
        if growth.dimension.by_sample:
            broken, cause = _ALONG_THE_BATCH[how]
        else:
            broken, cause = ("length", "padding"), _ALONG_THE_LENGTH[how]
        axis = next((axis for axis in broken if axis in check), None)
        if axis is None:
            continue
        step = suspect.step
        node = step.node
        arrays = map(Growing.of, step.inputs or step.outputs)
        finding = Finding(
            axis,
            _name(node),
            node.source,
            " ".join(array.text(growth.sizes, growth.dimension.symbol) for array in arrays),
            cause,
            PROGRAM,
            cure=None,
            scope=node.scope,
            count=len(suspect.steps),
        )
        by_line.setdefault(node.source, _with_shared_scale(finding, step))
    return list(by_line.values())


def _with_shared_scale(finding: Finding, step: PairedStep) -> Finding:
    """A quantise op whose blocks span tokens can say more, and show it."""
    launch = step.launches[1] if step.launches else None
    if not (launch and isinstance(launch.op, SharesScales) and step.inputs[0].growing):
        return finding
    spec = launch.inputs[0]
    return dataclasses.replace(
        finding,
        cause="Several tokens share one scale, so a token's codes depend on the others.",
        advice="Give each token its own scales, or use a fixed scale.",
        _witness=functools.partial(
            neighbours_witness, launch.op, launch.device, spec, step.inputs[0].growing[0]
        ),
    )


def divergence_finding(divergence: Divergence, growth: Growth, axis: str) -> Finding:
    node, sizes = divergence
    cause = (
        f"The function itself computes something else at {growth.dimension.noun} {sizes[0]} than "
        f"at {sizes[1]}. A test of the size, or einsum's choice of path, can do that."
    )
    if node is None:
        return Finding(axis, "result", UNKNOWN, "", cause, PROGRAM, None, sizes)
    return Finding(
        axis, _name(node), node.source, "", cause, PROGRAM, None, sizes, scope=node.scope
    )
