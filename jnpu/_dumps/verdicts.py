"""What `jnpu.replay` returns."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from .._chips.device import Device

Verdict = Literal["equal", "rounding", "wrong", "skipped"]
_VERDICTS: tuple[Verdict, ...] = ("equal", "rounding", "wrong", "skipped")


@dataclasses.dataclass(frozen=True, repr=False)
class ReplayedCall:
    """One entry of a dump, as `jnpu.replay` judged it.

    Attributes:
        name: msprobe's. In a dump of several steps or ranks it starts with them: "step0/rank1/".
        op: the name without its counter, such as "Functional.linear".
        verdict: "equal" for the same bits, "rounding" within the bound, "wrong" beyond it, or
            "skipped".
        reason: why it was skipped, or how it differs.
        dtype: of the dumped result; "" if it was skipped.
        size: how many elements were judged.
        count: how many of them differ in their bits.
        share_of_bound: the largest of any element's difference over its bound. Above 1 is wrong.
        damaged: whether it was skipped for a fault of the dump, such as a missing file.

    Example:
        >>> import jnpu
        >>> jnpu.ReplayedCall("Torch.rand.0.forward", "Torch.rand", "skipped", "it is random")
        skipped: Torch.rand.0.forward: it is random
    """

    name: str
    op: str
    verdict: Verdict
    reason: str = ""
    dtype: str = ""
    size: int = 0
    count: int = 0
    share_of_bound: float = 0.0
    damaged: bool = False

    def __repr__(self) -> str:
        return ": ".join(filter(None, [self.verdict, self.name, self.reason]))


def _counts(calls: Iterable[ReplayedCall]) -> dict[str, int]:
    found = collections.Counter(call.verdict for call in calls)
    return {verdict: found[verdict] for verdict in _VERDICTS}


def _row(op: str, calls: list[ReplayedCall]) -> list[str]:
    counts = [f"{count:,}" for count in _counts(calls).values()]
    size = sum(call.size for call in calls)
    if not size:
        return [op, "-", *counts, "-", "-"]
    dtypes = ",".join(sorted({call.dtype for call in calls if call.dtype}))
    changed = sum(call.count for call in calls) / size
    share = max(call.share_of_bound for call in calls)
    return [op, dtypes, *counts, f"{100 * changed:.3g}%", f"{share:.2g}"]


def _table(calls: Sequence[ReplayedCall]) -> list[str]:
    by_op = collections.defaultdict(list)
    for call in calls:
        by_op[call.op].append(call)
    rows = [["op", "dtype", *_VERDICTS, "other bits", "of bound"]]
    rows += [_row(op, by_op[op]) for op in sorted(by_op)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        names = map(str.ljust, row[:2], widths)
        numbers = map(str.rjust, row[2:], widths[2:])
        lines.append("  ".join([*names, *numbers]))
    return lines


@dataclasses.dataclass(frozen=True, repr=False)
class Replay(Sequence[ReplayedCall]):
    """A `ReplayedCall` for each entry of a dump, in the order of execution.

    It prints the wrong calls, the reasons for skipping, and a table by op.

    Attributes:
        calls: the items of the sequence.
        device: what they were replayed on.

    Example:
        >>> import jnpu
        >>> call = jnpu.ReplayedCall("Torch.rand.0.forward", "Torch.rand", "skipped", "random")
        >>> result = jnpu.Replay((call,), jnpu.Device("910B3"))
        >>> result.counts, result.ok
        ({'equal': 0, 'rounding': 0, 'wrong': 0, 'skipped': 1}, False)
    """

    calls: tuple[ReplayedCall, ...]
    device: Device

    def __len__(self) -> int:
        return len(self.calls)

    def __getitem__(self, index: Any) -> Any:
        return self.calls[index]

    @property
    def counts(self) -> dict[str, int]:
        """How many calls have each verdict."""
        return _counts(self.calls)

    @property
    def problem(self) -> str | None:
        """Why the dump is not cleared even if no call is wrong, or None."""
        if damaged := [call for call in self.calls if call.damaged]:
            first = damaged[0]
            where = f"{len(damaged):,} of its calls"
            return f"The dump is damaged in {where}. {first.name}: {first.reason}"
        if not self.calls:
            return "Nothing was replayed: the dump lists no calls."
        if all(call.verdict == "skipped" for call in self.calls):
            forward = [call for call in self.calls if call.name.endswith(".forward")]
            first = (forward or self.calls)[0]
            return f"Nothing was replayed. {first.name}: {first.reason}."
        return None

    @property
    def ok(self) -> bool:
        """Whether some call was replayed, none is wrong, and the dump is not damaged."""
        return self.problem is None and not self.counts["wrong"]

    def __repr__(self) -> str:
        lines = [repr(call) for call in self.calls if call.verdict == "wrong" or call.damaged]
        skipped = [call for call in self.calls if call.verdict == "skipped" and not call.damaged]
        reasons = collections.Counter(call.reason for call in skipped)
        lines += [f"skipped {count:,}: {reason}" for reason, count in reasons.most_common()]
        totals = ", ".join(f"{count:,} {verdict}" for verdict, count in self.counts.items())
        return "\n".join([*lines, f"{self.device}: {totals}", "", *_table(self.calls)])
