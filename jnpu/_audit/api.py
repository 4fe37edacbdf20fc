"""`jnpu.audit` and `jnpu.assert_consistent`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._chips.device import Device
from .._emulate.policy import Policy, Settings
from .._emulate.site import Rule
from .._errors import ArgumentError, DtypeError, InconsistencyError, whole_number
from .._routes import placements
from .._source import UNKNOWN
from .flow import Flow
from .judge import Scope
from .report import Finding, Report
from .tracing import Divergence, trace_batch

AXES = ("run", "position", "batch")
MAX_BATCH_LIMIT = 2**17


def _divergence_finding(divergence: Divergence, axis: str) -> Finding:
    node, sizes = divergence
    where = f"batch size {sizes[0]} than at " + (
        "others" if sizes[0] == sizes[1] else str(sizes[1])
    )
    cause = f"The function itself runs other ops at {where}. A test of the size, or einsum's choice of path, can do that."
    return Finding(
        axis,
        node.name if node else "",
        node.source if node else UNKNOWN,
        "",
        cause,
        "program",
        None,
        sizes,
    )


def audit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: Device,
    in_axes: Any = ...,
    levels: Mapping[str, int] | None = None,
    host: Iterable[Any] = (),
    rules: Mapping[Any, Rule] | None = None,
    max_batch: int = 4096,
    check: Iterable[str] = AXES,
) -> Report:
    """Names each line of `fn` that breaks run, position or batch consistency, and the level that cures it.

    It compares orders of addition and computes nothing, so `args` can be `jax.ShapeDtypeStruct`s of
    any size. Every batch size from 1 to `max_batch` is examined, whatever the size of the example.

    Args:
        fn: takes the whole batch.
        in_axes: which axis of each argument is the batch, as for `jax.vmap`. 0 for a single
            argument; required for several.
        levels, host, rules: as for `jnpu.emulate`.
        check: a training step sums over its batch, so it takes `check=("run",)`, and no `in_axes`.
    """
    settings, asked = (
        Settings.of(device, levels, host, rules),
        (check,) if isinstance(check, str) else tuple(check),
    )
    if not asked or not set(asked) <= set(AXES):
        raise ArgumentError(f"check={asked!r} must name some of {AXES}.")
    checked = tuple(axis for axis in AXES if axis in asked)
    max_batch = whole_number("max_batch", max_batch, least=2, most=MAX_BATCH_LIMIT)
    limit = None if checked == ("run",) else max_batch
    traced, policy = trace_batch(fn, args, in_axes, limit), Policy(settings)
    settings.check_scopes(traced.frame)
    fallbacks = dict.fromkeys(
        entry for entry in placements(traced.example, policy) if entry.engine != "aicore"
    )
    for entry in fallbacks:
        if entry.engine == "refused":
            raise DtypeError(f"{entry.op}: {entry.reason}\n  at {entry.source}")
    flow = Flow(traced, policy, Scope(checked, traced.example_size, max_batch))
    findings = flow.findings(traced.axes)
    if traced.divergence:
        findings.insert(0, _divergence_finding(traced.divergence, checked[-1]))
    return Report(
        function=getattr(fn, "__name__", type(fn).__name__),
        device=str(device),
        checked=checked,
        max_batch=limit,
        findings=tuple(findings),
        fallbacks=tuple(entry for entry in fallbacks if entry.engine == "aicpu"),
        host=tuple(flow.host),
        assumptions=tuple(
            sentence.replace("{ops}", ", ".join(ops)) for sentence, ops in flow.assumed.items()
        ),
        notes=traced.notes,
    )


def assert_consistent(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """`audit` for a test: raises an `AssertionError` that holds the report, if there are findings."""
    __tracebackhide__ = True
    report = audit(fn, *args, **options)
    if not report.ok:
        raise InconsistencyError(str(report))
    return report
