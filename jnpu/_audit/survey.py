"""Gathers the findings along each dimension into one report's worth."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._source import Source
from .couplings import coupling_findings, divergence_finding
from .finding import UNPROMISED, Finding
from .flow import Flow, Suspect
from .judge import Judge, Trust
from .tracing import Divergence, Growth
from .uses import Use


class Place(NamedTuple):
    """A line, the scope of its first use, and how many steps share it."""

    source: Source
    scope: str
    steps: int


class _Placed(NamedTuple):
    """A reduction that reaches a result, and where it stands."""

    use: Use
    place: Place
    judge: Judge

    def findings(self, level: int = 0) -> Iterator[Finding]:
        """At its own level, or at `level` if that is higher."""
        source, scope, steps = self.place
        for finding in self.judge.findings(self.at_least(level)):
            yield dataclasses.replace(finding, source=source, scope=scope, count=steps)

    def at_least(self, level: int) -> Use:
        device = self.use.device
        return self.use.at_level(min(max(level, device.level), device.soc.max_level))


class Survey:
    """What the walks along the batch and along the length have found."""

    def __init__(self) -> None:
        self._couplings: list[Finding] = []
        self._uses: list[_Placed] = []

    def add(self, growth: Growth, check: tuple[str, ...], longest: int = 0) -> None:
        """`check` names the promises that this dimension answers for."""
        suspects: list[Suspect] = []
        divergence = growth.divergence
        if growth.program:
            flow = Flow(growth.sizes, growth.dimension.by_sample, longest)
            suspects = flow.suspects(growth.program)
            if flow.returns_the_size:
                divergence = Divergence(None, growth.sizes)
        couplings = coupling_findings(suspects, growth, check)
        # A coupling often makes the traces differ too, and names the cause better.
        if divergence and not couplings:
            couplings = [divergence_finding(divergence, growth, check[-1])]
        self._couplings += couplings
        judge = Judge(check, growth.examined, growth.dimension.symbol)
        for cause, step, _, steps in suspects:
            if isinstance(cause, Use):
                self.add_use(cause, Place(step.node.source, step.node.scope, len(steps)), judge)

    def add_use(self, use: Use, place: Place, judge: Judge) -> None:
        self._uses.append(_Placed(use, place, judge))

    def findings(self) -> list[Finding]:
        """Those that can be shown first. If they all have a cure, the highest one passes."""
        findings = _distinct([], [f for placed in self._uses for f in placed.findings()])
        examined = 0
        while not self._couplings and (level := _cure(findings)) > examined:
            # A higher level can bring a cut of its own.
            later = [
                dataclasses.replace(finding, cause=f"At level {level}: {finding.cause}")
                for placed in self._uses
                for finding in placed.findings(level)
            ]
            findings += _distinct([f for f in findings if (f.cure or 0) > level], later)
            examined = level
        return sorted(self._couplings + findings, key=lambda finding: finding.basis == UNPROMISED)

    def trust(self, level: int) -> list[Trust]:
        """What the passes rest on, once each op is at least at `level`."""
        found = (
            trust for placed in self._uses for trust in placed.judge.trust(placed.at_least(level))
        )
        return list(dict.fromkeys(found))


def _cure(findings: Sequence[Finding]) -> int:
    """The highest cure, or 0 if some finding has none."""
    cures = [finding.cure or 0 for finding in findings]
    return max(cures) if cures and all(cures) else 0


def _distinct(known: Sequence[Finding], new: Sequence[Finding]) -> list[Finding]:
    """Both walks see each race, and a loop is walked more than once."""

    def key(finding: Finding) -> tuple[object, ...]:
        shapes = "" if finding.axis == "run" else finding.shapes
        return finding.source, finding.op, finding.axis, finding.cause, finding.cure, shapes

    seen = set(map(key, known))
    distinct = []
    for finding in new:
        if key(finding) not in seen:
            seen.add(key(finding))
            distinct.append(finding)
    return distinct
