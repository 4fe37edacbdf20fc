"""An audit's report, and the JSON in which it is stored."""

import dataclasses
import json
from typing import Any, Self

from .._errors import ArgumentError
from .._routes import Placement
from .._source import Source
from . import render
from .finding import Finding

FORMAT = 2


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `jnpu.audit` found, what its passes rest on, and what it did not examine.

    Attributes:
        function, device: what was audited, and where.
        checked: the promises that were examined, up to `max_batch` and `max_length`.
        findings: those that are only unpromised come last.
        fallbacks: ops that run on the AI CPU.
        host: ops that were left to the host, and so were not checked.
        assumptions: what the passes take on trust.
        notes: how the function was examined, and the lines of its collective sums.
        by_definition: the ops that pass, now or at `cure`, only because the level is defined so.
        unexamined: what can still change the bits.

    Example:
        >>> import jax, jnpu
        >>> x = jax.ShapeDtypeStruct((4, 40000), "float32")
        >>> report = jnpu.audit(lambda x: x.sum(1), x, device=jnpu.Device("910b", 2))
        >>> report.ok, report.cure, jnpu.Report.from_json(report.to_json()) == report
        (False, 3, True)
    """

    function: str
    device: str
    checked: tuple[str, ...]
    max_batch: int | None
    findings: tuple[Finding, ...]
    fallbacks: tuple[Placement, ...]
    host: tuple[Placement, ...]
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    max_length: int | None = None
    by_definition: tuple[str, ...] = ()
    unexamined: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def cure(self) -> int | None:
        """The lowest level that cures every finding; None if there are none, or one has no cure."""
        cures = [finding.cure for finding in self.findings if finding.cure is not None]
        return max(cures) if cures and len(cures) == len(self.findings) else None

    def by_line(self) -> dict[Source, list[Finding]]:
        """The findings, by your line."""
        lines: dict[Source, list[Finding]] = {}
        for finding in self.findings:
            lines.setdefault(finding.source, []).append(finding)
        return lines

    def __repr__(self) -> str:
        return render.as_text(self)

    def to_html(self) -> str:
        """The report as a fragment of HTML, which is how a notebook shows it."""
        return render.as_html(self)

    _repr_html_ = to_html

    def to_json(self) -> str:
        """The report as JSON, whose keys are the attributes' names. Witnesses are not stored."""
        records = {
            "findings": [_record(vars(finding)) for finding in self.findings],
            "fallbacks": [_record(entry._asdict()) for entry in self.fallbacks],
            "host": [_record(entry._asdict()) for entry in self.host],
        }
        return json.dumps({"format": FORMAT, "ok": self.ok} | vars(self) | records, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads what `to_json` wrote, in this release or an earlier one.

        Args:
            text: the JSON.
        """
        try:
            stored = json.loads(text)
            version = stored.pop("format")
            if version in (1, FORMAT):
                return cls._from_record(stored, version)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ArgumentError(f"This is not a jnpu report: {error!r}") from None
        raise ArgumentError(
            f"The report has format {version!r}, but this release reads formats 1 and {FORMAT}."
        )

    @classmethod
    def _from_record(cls, stored: dict[str, Any], version: int) -> Self:
        del stored["ok"]  # It follows from the findings.
        if version == 1:
            stored["unexamined"] = [
                "what the vendor promises",
                *render.unexamined(stored["checked"]),
            ]
        for name, kind in (("findings", Finding), ("fallbacks", Placement), ("host", Placement)):
            stored[name] = [kind(**_fields(record)) for record in stored[name]]
        return cls(**_fields(stored))


def _record(fields: dict[str, Any]) -> dict[str, Any]:
    public = {name: value for name, value in fields.items() if not name.startswith("_")}
    return public | {"source": vars(fields["source"])}


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    fields = {
        name: tuple(value) if isinstance(value, list) else value for name, value in record.items()
    }
    if "source" in record:
        fields["source"] = Source(**record["source"])
    return fields
