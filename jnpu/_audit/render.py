"""A report as text and as HTML. Both have the same sections, and say each cause once."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .finding import UNPROMISED, Finding

if TYPE_CHECKING:
    from .report import Report

AXES = ("run", "position", "batch", "length", "padding")
_WIDTH = 110


class _Section(NamedTuple):
    title: str
    text: str
    items: Sequence[str]


def unexamined(checked: Sequence[str]) -> list[str]:
    others = [axis for axis in AXES if axis not in checked]
    if {"position", "batch"} & set(checked) and {"length", "padding"} & set(checked):
        others.append("batch size and length changing together")
    return [*others, "the number of ranks", "kernels that a card would fuse"]


def _listed(words: Iterable[str]) -> str:
    *most, last = dict.fromkeys(words)
    return f"{', '.join(most)} and {last}" if most else last


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _grouped(
    findings: Iterable[Finding], key: Callable[[Finding], Hashable]
) -> list[list[Finding]]:
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return list(groups.values())


def _verdict(report: Report) -> str:
    """The first line: what was found, the cure, and what a pass rests on."""
    heading = f"{report.function} on {report.device}:"
    if report.ok:
        sentences = [f"{heading} no findings."]
    else:
        lines = _counted(len(report.by_line()), "line")
        found = f"{_counted(len(report.findings), 'finding')} on {lines}"
        cure = (
            "No level cures them all." if report.cure is None else f"Level {report.cure} cures all."
        )
        sentences = [f"{heading} {found}.", cure]
    if report.by_definition and (report.ok or report.cure is not None):
        sentences.append(
            f"For {_listed(report.by_definition)}, that rests on the level's definition alone."
        )
    if own := [finding.op for finding in report.findings if finding.own_device and finding.cure]:
        sentences.append(f"Set the level of {_listed(own)} on its own device.")
    return " ".join(sentences)


def _extent(report: Report) -> str:
    sizes = []
    if report.max_batch:
        sizes.append(f"batch sizes 1 to {report.max_batch}")
    if report.max_length:
        sizes.append(f"lengths 1 to {report.max_length}")
    return f"Checked: {', '.join(report.checked)}, for {' and '.join(sizes) or 'the given shapes'}."


def _place(finding: Finding) -> str:
    details = []
    if finding.scope:
        details.append(f"in {finding.scope}")
    if finding.count > 1:
        details.append(f"{finding.count} times")
    if finding.own_device:
        details.append(f"on its own device, {finding.own_device}")
    return ", ".join([finding.source, *details])


def _shown(findings: list[Finding]) -> _Section:
    """Findings with one cause, one item for each line and op."""
    items = []
    for same_op in _grouped(findings, lambda finding: (finding.source, finding.op)):
        first = same_op[0]
        call = f"{first.op} {first.shapes}".strip()
        whens = "; ".join(dict.fromkeys(finding.when for finding in same_op))
        items.append(f"{_place(first)}: {call}. {whens}")
    first = findings[0]
    title = f"{_listed(finding.axis for finding in findings).capitalize()}. {first.remedy}"
    return _Section(title, f"{first.cause} (basis: {first.basis})", items)


def _unpromised(findings: list[Finding]) -> _Section:
    """One item for each op."""
    items = []
    for same_op in _grouped(findings, lambda finding: finding.op):
        cures = [finding.cure for finding in same_op]
        worst = (
            same_op[cures.index(None)] if None in cures else max(same_op, key=lambda f: f.cure or 0)
        )
        axes = _listed(axis for axis in AXES if any(finding.axis == axis for finding in same_op))
        by_file: dict[str, dict[str, None]] = {}
        for finding in same_op:
            by_file.setdefault(finding.source.shown_file, {})[str(finding.source.line)] = None
        lines = "; ".join(f"{file}:{', '.join(numbers)}" for file, numbers in by_file.items())
        items.append(f"{worst.op}: {axes}. {worst.remedy} At {lines}")
    return _Section("Unpromised.", findings[0].cause, items)


def _sections(report: Report) -> Iterator[_Section]:
    shown = [finding for finding in report.findings if finding.basis != UNPROMISED]
    yield from map(_shown, _grouped(shown, lambda f: (f.cause, f.cure, f.basis)))
    if unpromised := [finding for finding in report.findings if finding.basis == UNPROMISED]:
        yield _unpromised(unpromised)
    appendices = {
        "On the AI CPU:": report.fallbacks,
        "Left to the host, and not checked:": report.host,
        "Assumed:": report.assumptions,
        "Notes:": report.notes,
    }
    for title, entries in appendices.items():
        if entries:
            yield _Section(title, "", [str(entry) for entry in entries])
    yield _Section("Not examined:", f"{', '.join(report.unexamined)}.", ())


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent * 2,
        break_long_words=False,
        break_on_hyphens=False,
    )


def as_text(report: Report) -> str:
    lines = [_verdict(report), _extent(report)]
    for title, text, items in _sections(report):
        lines += ["", _wrapped(f"{title} {text}", ""), *(_wrapped(item, "  ") for item in items)]
    return "\n".join(lines)


def as_html(report: Report) -> str:
    colour = "#2e7d32" if report.ok else "#c0392b"
    parts = [
        f'<div style="border-left: 4px solid {colour}; padding-left: 1em; text-align: left">',
        f"<p><strong>{html.escape(_verdict(report))}</strong>",
        f"<br>{html.escape(_extent(report))}</p>",
    ]
    for title, text, items in _sections(report):
        parts.append(f"<p><strong>{html.escape(title)}</strong> {html.escape(text)}</p>")
        if items:
            parts.append(f"<ul>{''.join(f'<li>{html.escape(item)}</li>' for item in items)}</ul>")
    return "\n".join([*parts, "</div>"])
