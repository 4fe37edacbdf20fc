"""An audit's findings, as text, HTML and JSON."""

from __future__ import annotations

import dataclasses
import html
import json
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import ArgumentError
from .._routes import Placement
from .._source import Source
from .witness import Witness

FORMAT = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One op that breaks one promise.

    Attributes:
        axis: "run", "position" or "batch".
        shapes: of the op's operands, with `b` for the batch size.
        sizes, rows: sample `rows[0]` of a batch of `sizes[0]` disagrees with `rows[1]` of `sizes[1]`.
        switches: the first 16 batch sizes at which a sample's order changes.
        cure: the lowest level that removes the finding, or None if no level does.
        scope: the `jax.named_scope` path of its first use, which `levels=` accepts.
        count: how many nodes of the program share this line, op and shapes.
    """

    axis: str
    op: str
    source: Source
    shapes: str
    cause: str
    basis: str
    cure: int | None
    sizes: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    switches: tuple[int, ...] = ()
    scope: str = ""
    count: int = 1
    _witness: Callable[[], Witness] | None = dataclasses.field(default=None, compare=False)

    def witness(self) -> Witness:
        """Runs this one op, on cancelling terms or duplicate indices, and returns the bits that differ."""
        if self._witness is None:
            raise ArgumentError(
                "Only a finding about an order has a witness, and only in the report that audit returned."
            )
        return self._witness()

    def _headline(self) -> str:
        where = ""
        if self.axis == "position" and self.rows:
            where = f" differs between rows {self.rows[0]} and {self.rows[1]} of a batch of {self.sizes[0]}"
        elif self.sizes and self.sizes[0] != self.sizes[1]:
            later = ", ".join(map(str, self.switches[1:6])) + ", ..." * (len(self.switches) > 6)
            where = (
                f" changes from size {self.sizes[0]} to size {self.sizes[1]}"
                + f" (and at {later})" * bool(later)
            )
        return f"{self.axis}: {self.op} {self.shapes}{where}" + f", {self.count} times" * (
            self.count > 1
        )

    def _verdict(self) -> str:
        cure = "No level cures it." if self.cure is None else f"Level {self.cure} cures it."
        return f"{cure} (basis: {self.basis}{self.scope and '; scope: '}{self.scope})"

    def __repr__(self) -> str:
        return f"{self._headline()} at {self.source}. {self.cause} {self._verdict()}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `jnpu.audit` found, and what it did not check.

    Attributes:
        checked: the promises that were examined, for batch sizes up to `max_batch`.
        fallbacks: ops that run on the AI CPU.
        host: ops that were left to the host, and so were not checked.
        assumptions: promises that hold in jnpu's model by an assumed rule.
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

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def cure(self) -> int | None:
        """The lowest level that cures every finding; None if there are none, or if one has no cure."""
        cures = [finding.cure for finding in self.findings]
        return None if not cures or None in cures else max(cure or 0 for cure in cures)

    def by_line(self) -> dict[Source, list[Finding]]:
        lines: dict[Source, list[Finding]] = {}
        for finding in self.findings:
            lines.setdefault(finding.source, []).append(finding)
        return lines

    def _summary(self) -> str:
        sizes = f"batch sizes 1 to {self.max_batch}" if self.max_batch else "the given shapes"
        count, lines = len(self.findings), len(self.by_line())
        found = (
            f"{count} finding{'s' * (count > 1)} on {lines} line{'s' * (lines > 1)}"
            if count
            else "no findings"
        )
        cure = (
            ""
            if self.ok
            else " No level cures them all."
            if self.cure is None
            else f" Level {self.cure} cures all."
        )
        return f"{self.function} on {self.device}: {found}.{cure} Checked: {', '.join(self.checked)}, for {sizes}."

    def _appendices(self) -> Iterator[tuple[str, list[str]]]:
        titles = "On the AI CPU", "Left to the host, and not checked", "Assumed", "Notes"
        for title, entries in zip(
            titles, (self.fallbacks, self.host, self.assumptions, self.notes)
        ):
            if entries:
                yield title, [str(entry) for entry in entries]

    def __repr__(self) -> str:
        def wrapped(text: str, indent: int) -> str:
            return textwrap.fill(
                text,
                110,
                initial_indent=" " * indent,
                subsequent_indent=" " * (indent + 2),
                break_long_words=False,
                break_on_hyphens=False,
            )

        lines = [wrapped(self._summary(), 0)]
        for source, findings in self.by_line().items():
            lines += ["", source]
            for finding in findings:
                lines += [
                    wrapped(finding._headline(), 2),
                    wrapped(finding.cause, 4),
                    wrapped(finding._verdict(), 4),
                ]
        for title, entries in self._appendices():
            lines += ["", f"{title}:", *(wrapped(entry, 2) for entry in entries)]
        return "\n".join(lines)

    def to_html(self) -> str:
        def tag(name: str, text: str) -> str:
            return f'<{name} style="text-align: left">{html.escape(text)}</{name}>'

        def row(name: str, *cells: str) -> str:
            return f"<tr>{''.join(tag(name, cell) for cell in cells)}</tr>"

        parts = [tag("p", self._summary())]
        if self.findings:
            grouped = (finding for findings in self.by_line().values() for finding in findings)
            rows = (row("td", f.source, f._headline(), f.cause, f._verdict()) for f in grouped)
            parts.append(
                f"<table>{row('th', 'Line', 'What differs', 'Why', 'Cure')}{''.join(rows)}</table>"
            )
        for title, entries in self._appendices():
            parts.append(
                f"{tag('b', title)}<ul>{''.join(tag('li', entry) for entry in entries)}</ul>"
            )
        return "\n".join(parts)

    _repr_html_ = to_html

    def to_json(self) -> str:
        def record(fields: dict[str, Any]) -> dict[str, Any]:
            public = {name: value for name, value in fields.items() if not name.startswith("_")}
            return public | {"source": vars(fields["source"])}

        records = {
            name: [record(entry._asdict()) for entry in getattr(self, name)]
            for name in ("fallbacks", "host")
        }
        records["findings"] = [record(vars(finding)) for finding in self.findings]
        return json.dumps({"format": FORMAT, "ok": self.ok} | vars(self) | records, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Reads what `to_json` wrote. Witnesses are not stored."""

        def fields(record: dict[str, Any]) -> dict[str, Any]:
            converted = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in record.items()
            }
            return converted | (
                {"source": Source(**record["source"])} if "source" in record else {}
            )

        try:
            stored = json.loads(text)
            version, _ = stored.pop("format"), stored.pop("ok")
            if version == FORMAT:
                for name, kind in (
                    ("findings", Finding),
                    ("fallbacks", Placement),
                    ("host", Placement),
                ):
                    stored[name] = [kind(**fields(record)) for record in stored[name]]
                return cls(**fields(stored))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ArgumentError(f"This is not a jnpu report: {error!r}") from None
        raise ArgumentError(
            f"The report has format {version!r}, but this release reads format {FORMAT}."
        )
