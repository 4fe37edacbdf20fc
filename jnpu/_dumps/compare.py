"""Compares two dumps in their order, one tensor at a time, and words the result."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._compare import Comparison, merged
from .._errors import ArgumentError
from . import msprobe
from .entries import Entry, Listing, printable
from .listing import Reader
from .pieces import Tolerance, common_dtype, difference

_EXACT_KEYS = ("shape", "md5", "value")


@dataclasses.dataclass
class Outcome:
    """What comparing two dumps has found so far.

    Attributes:
        bits: for each tensor whose values were compared.
        widened: how many of those had two dtypes.
        beyond: how many of their elements are beyond the tolerance.
        summarised: how many tensors had only statistics to compare.
        differences: a line for each tensor or argument that differs, in order.
        problems: a line for each that could not be compared.
    """

    tolerance: Tolerance | None
    bits: list[Comparison] = dataclasses.field(default_factory=list)
    widened: int = 0
    beyond: int = 0
    first_beyond: str = ""
    summarised: int = 0
    other_statistics: list[str] = dataclasses.field(default_factory=list)
    other_arguments: list[str] = dataclasses.field(default_factory=list)
    differences: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    passed_over: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not self.summarised and not any(part.size for part in self.bits)

    def _values_line(self) -> str:
        whole = merged(self.bits, leaves={})
        if whole.equal and self.widened:
            return f"all {whole.size:,} elements have equal values"
        if whole.equal or self.tolerance is None:
            return repr(whole)
        if self.beyond:
            return (
                f"{self.beyond:,} of {whole.size:,} elements are beyond {self.tolerance}, "
                f"first at {self.first_beyond}"
            )
        return (
            f"all {whole.size:,} elements are within {self.tolerance}; {whole.count:,} differ, "
            f"by at most {whole.max_abs:.3g} absolute, {whole.max_rel:.3g} relative"
        )

    def _statistics_line(self) -> str:
        if self.other_statistics:
            found = (
                f"the statistics of {len(self.other_statistics):,} of {self.summarised:,} tensors "
                f"differ, first at {self.other_statistics[0]}"
            )
        else:
            how = "equal" if self.tolerance is None else f"within {self.tolerance}"
            found = f"the statistics of {self.summarised:,} tensors are {how}"
        return f"{found}. Equal statistics do not prove equal bits."

    def lines(self) -> list[str]:
        lines = []
        if self.other_arguments:
            count = len(self.other_arguments)
            lines.append(f"{count:,} plain numbers differ, first at {self.other_arguments[0]}")
        if any(part.size for part in self.bits):
            lines.append(self._values_line())
        if self.summarised:
            lines.append(self._statistics_line())
        if lines != self.differences:  # A lone tensor's line would be said twice.
            lines += [f"  {line}" for line in self.differences]
        if self.widened:
            lines.append(f"Tensors with two dtypes, compared in a wider one: {self.widened:,}")
        if self.passed_over:
            count = len(self.passed_over)
            lines.append(f"Files of other formats, not read: {count:,} ({self.passed_over[0]})")
        lines += [f"not compared: {problem}" for problem in self.problems]
        return list(map(printable, lines))


def _add_values(outcome: Outcome, path: str, left: Entry, right: Entry) -> None:
    assert left.open is not None and right.open is not None
    x = left.open()
    y = right.open()
    found = difference(x, y, path, outcome.tolerance)
    outcome.bits.append(found.bits)
    line = repr(found.bits)
    if x.spec.dtype != y.spec.dtype:
        outcome.widened += 1
        line += f" ({x.spec} and {y.spec}, as {common_dtype(x.spec.dtype, y.spec.dtype)})"
    if found.first_beyond is not None:
        outcome.beyond += found.beyond
        outcome.first_beyond = outcome.first_beyond or f"{path}{list(found.first_beyond)}"
        outcome.differences.append(f"{found.beyond:,} beyond; {line}")
    elif outcome.tolerance is None and not found.bits.equal:
        outcome.differences.append(line)


def _agree(key: str, x: Any, y: Any, tolerance: Tolerance | None) -> bool:
    if x == y or str(x) == str(y):  # The second is for NaN.
        return True
    if tolerance is None or key in _EXACT_KEYS:
        return False
    try:
        return not tolerance.exceeded(np.array(float(x)), np.array(float(y)))
    except (ValueError, OverflowError):
        return False


def _shared_keys(x: Mapping[str, Any], y: Mapping[str, Any], exact: bool) -> list[str]:
    keys = [key for key in msprobe.STATISTICS if key in x and key in y]
    if "md5" in keys and (not exact or x["dtype"] != y["dtype"]):
        keys.remove("md5")  # A checksum knows no tolerance, and only one dtype.
    if not keys and math.prod(x["shape"]):
        raise ArgumentError("the dumps share neither values nor statistics for it.")
    return ["shape", *keys]


def _add_summaries(outcome: Outcome, path: str, left: Entry, right: Entry) -> None:
    x = left.summary
    y = right.summary
    if x is None or y is None or left.is_argument != right.is_argument:
        raise ArgumentError("only one of them has a tensor's values there.")
    keys = ["value"] if left.is_argument else _shared_keys(x, y, outcome.tolerance is None)
    unequal = [key for key in keys if not _agree(key, x[key], y[key], outcome.tolerance)]
    if len(keys) > 1:
        outcome.summarised += 1
    if unequal:
        details = ", ".join(f"{key} {x[key]} against {y[key]}" for key in unequal)
        outcome.differences.append(f"{path}: {details}")
        is_statistic = len(keys) > 1
        (outcome.other_statistics if is_statistic else outcome.other_arguments).append(path)


def _entries(left: Listing, right: Listing) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """Two lone arrays are a pair, if one of them has no name."""
    are_lone = len(left.entries) == len(right.entries) == 1
    if are_lone and (left.is_unnamed or right.is_unnamed):
        (x,) = left.entries.values()
        (y,) = right.entries.values()
        return {"": x}, {"": y}
    return left.entries, right.entries


def _add_lone(outcome: Outcome, path: str, entry: Entry, owner: Path) -> None:
    problem = f"Only one of them has {path or '(the root)'}: {owner}."
    try:
        if entry.open is not None:
            entry.open()  # A damaged file is why its tensors have no partners.
    except ArgumentError as error:
        problem = str(error)
    outcome.problems.append(problem)


def compare_dumps(first: Path, second: Path, tolerance: Tolerance | None = None) -> Outcome:
    with (
        contextlib.closing(Reader(first)) as left_reader,
        contextlib.closing(Reader(second)) as right_reader,
    ):
        labelled = not (left_reader.is_one_rank and right_reader.is_one_rank)
        left = left_reader.listing(labelled)
        right = right_reader.listing(labelled)
        xs, ys = _entries(left, right)
        paths = ys | xs if right.has_order and not left.has_order else xs | ys

        outcome = Outcome(tolerance, passed_over=left.passed_over + right.passed_over)
        for path in paths:
            if path not in ys:
                _add_lone(outcome, path, xs[path], first)
            elif path not in xs:
                _add_lone(outcome, path, ys[path], second)
            else:
                has_values = xs[path].open is not None and ys[path].open is not None
                add = _add_values if has_values else _add_summaries
                try:
                    add(outcome, path, xs[path], ys[path])
                except ArgumentError as error:
                    outcome.problems.append(f"{path}: {error}" if path else str(error))
        return outcome
