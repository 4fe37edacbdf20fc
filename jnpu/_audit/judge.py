"""Turns one op's disagreements into findings, each with the lowest level that cures it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .._chips.soc import weakest
from .._dtypes import Spec
from .._source import UNKNOWN
from .orders import Disagreement, Use
from .report import Finding
from .witness import witness

_DOCUMENTED_AS = {"mean": "sum", "log_softmax": "softmax"}


class Scope(NamedTuple):
    """What the user asked to have checked."""

    check: tuple[str, ...]
    example_size: int
    max_batch: int


def _disagreement(use: Use, axis: str, scope: Scope) -> Disagreement | None:
    if axis == "run":
        return use.race((scope.example_size, scope.max_batch))
    return use.position(scope.max_batch) if axis == "position" else use.batch(scope.max_batch)


def _finding(use: Use, axis: str, found: Disagreement, cure: int | None) -> Finding:
    causes = dict.fromkeys(stage.cause for stage in found.stages)
    cause = (
        " ".join(f"At size {n}: {text}" for n, text in zip(found.sizes, causes))
        if len(causes) > 1
        else next(iter(causes))
    )
    if cure is None and use.op.name == "jnpu_collective":
        cause += " The device's hccl option overrides its level."
    cut = [stage.basis for stage in found.stages if stage.order.span or not stage.uniform]
    basis = weakest(*(cut or [stage.basis for stage in found.stages]))
    shapes = " ".join(str(Spec.of(operand)) for operand in use.operands)
    rows = () if found.stages[0].races else found.samples
    shown = functools.partial(witness, use, found, axis)
    return Finding(
        axis,
        use.name,
        UNKNOWN,
        shapes,
        cause,
        basis,
        cure,
        found.sizes,
        rows,
        found.switches,
        _witness=shown,
    )


def judge(use: Use, scope: Scope, follows_samples: bool) -> list[Finding]:
    """An op that races breaks every promise; what else it breaks is judged at the level that stops the race."""
    findings = []
    for axis in ("run", *(axis for axis in scope.check if axis != "run" and follows_samples)):
        if found := _disagreement(use, axis, scope):
            higher = range(use.device.level + 1, use.device.soc.max_level + 1)
            cure = next(
                (level for level in higher if not _disagreement(use.at_level(level), axis, scope)),
                None,
            )
            findings.append(
                _finding(use, axis if axis in scope.check else scope.check[0], found, cure)
            )
            if axis == "run":
                if cure is None:
                    break
                use = use.at_level(cure)
    return findings


def assumptions(use: Use, findings: Sequence[Finding], scope: Scope) -> list[str]:
    """Sentences about `{ops}`, for what this op's verdict takes on trust."""
    soc, stages = use.device.soc, use.stages(scope.example_size)
    sentences = []
    if any(stage.basis == "assumed" for stage in stages):
        sentences.append(f"On {soc}, the order of additions of {{ops}} is assumed, not published.")
    # The 950 slices a float32 K unless an operand fits on the chip, which no level is known to change.
    sliced = use.name == "matmul" and any(
        stage.order.span for stage in use.at_level(soc.max_level).stages(1)
    )
    documented = _DOCUMENTED_AS.get(use.name, use.name) in soc.level3_documented and not sliced
    relies = use.device.level == 3 or any(finding.cure == 3 for finding in findings)
    if relies and "batch" in scope.check and not documented:
        sentences.append(
            f"No public kernel shows that level 3 keeps its promise for {{ops}} on {soc}; jnpu assumes so."
        )
    return sentences
