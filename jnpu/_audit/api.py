"""`jnpu.audit` and `jnpu.assert_consistent`."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._chips.device import Device
from .._dispatch.auto_sharding import cut_by_compiler, refuse_unknown_cuts
from .._dispatch.dispatch import Dispatched, dispatch
from .._dispatch.launch import Launch
from .._dispatch.settings import PrimitiveOrName, Settings, Sharding
from .._dispatch.site import Rule
from .._errors import ArgumentError, InconsistencyError, whole_number
from .._from_torch import Traceable, as_traceable
from .._routes import Placements
from .._source import with_line
from .._walk.trace import as_jit_takes_it, split_call, trace
from .judge import Trust
from .marks import default_in_axes, marked_axes
from .render import AXES, unexamined
from .report import Report
from .survey import Survey
from .tracing import BATCH, LENGTH, Dimension, Tracer, at_one_size, live

MAX_BATCH_LIMIT = 2**17
MAX_LENGTH_LIMIT = 2**20
DEFAULT_MAX_LENGTH = 32768

_ALONG = {BATCH: ("position", "batch"), LENGTH: ("length", "padding")}


def _checked_axes(check: str | Iterable[str] | None, has_length: bool) -> tuple[str, ...]:
    if check is None:
        return AXES[:4] if has_length else AXES[:3]
    asked = (check,) if isinstance(check, str) else tuple(check)
    if not asked or not set(asked) <= set(AXES):
        raise ArgumentError(f"check={asked!r} must name some of {AXES}.")
    if has_length != any(axis in asked for axis in _ALONG[LENGTH]):
        raise ArgumentError(
            "length_axes and a check of 'length' or 'padding' go together, but only one is given."
        )
    return tuple(axis for axis in AXES if axis in asked)


def _runnable_launches(dispatched: Dispatched) -> list[Launch]:
    launches = list(dispatched.launches())
    for launch in launches:
        if launch.error:
            raise with_line(launch.error, launch.source)
    return launches


def collective_notes(launches: Sequence[Launch]) -> list[str]:
    return [
        f"The bits of the {launch.name} at {launch.source} depend on the number of ranks."
        for launch in launches
        if launch.op and launch.op.across_ranks and launch.claims
    ]


def _sentences(trust: Sequence[Trust]) -> tuple[str, ...]:
    ops: dict[str, list[str]] = {}
    for each in trust:
        ops.setdefault(each.sentence, []).append(each.op)
    return tuple(sentence.replace("{ops}", ", ".join(names)) for sentence, names in ops.items())


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Traces are many small objects that all stay alive. Scanning them took 30% of an audit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def audit(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: Device,
    kwargs: Mapping[str, Any] | None = None,
    in_axes: Any = ...,
    length_axes: Any = None,
    check: str | Iterable[str] | None = None,
    max_batch: int = 4096,
    max_length: int | None = None,
    levels: Mapping[str, int] | None = None,
    host: Iterable[PrimitiveOrName] = (),
    rules: Mapping[PrimitiveOrName, Rule] | None = None,
    sharding: Sharding = "ranks",
) -> Report:
    """Names each line of `fn` whose bits can change, and the level that cures it.

    It compares orders of addition and computes nothing. An op passes only if jnpu's model shows no
    difference, and the vendor or the level's definition promises that there is none.

    Args:
        fn: takes the whole batch. A JAX function, a PyTorch module, or one from `from_torch`.
        args, kwargs: an example of its inputs. Arrays can be `jax.ShapeDtypeStruct`s of any size.
        device: the chip and its level.
        in_axes: which axis of each input is the batch: one integer for all, a tuple as for
            `jax.vmap`, or a dict by name. 0 for a single input; required for several.
        length_axes: the same for the axes of tokens or cache slots. A mask may have a pair of them.
        check: some of "run", "position", "batch", "length" and "padding". By default the first
            three, and "length" if `length_axes` is given. A training step sums over its batch, so
            it takes `check=("run",)`.
        max_batch: every batch size up to this one is examined, whatever the example's.
        max_length: the same for lengths; 32768 by default.
        levels, host, rules, sharding: as for `jnpu.emulate`.

    Example:
        >>> import jax, jnpu
        >>> x = jax.ShapeDtypeStruct((4, 4096), "float32")
        >>> [jnpu.audit(jax.nn.softmax, x, device=jnpu.Device("950", n)).ok for n in (2, 3)]
        [False, True]
    """
    settings = Settings.of(device, levels, host, rules, sharding)
    checked = _checked_axes(check, has_length=length_axes is not None)
    if max_length is not None and length_axes is None:
        raise ArgumentError("max_length needs length_axes, which says where the tokens are.")
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(
            f"kwargs must be a dict of keyword inputs, not {type(kwargs).__name__}."
        )
    keywords = dict(kwargs or {})
    max_length = DEFAULT_MAX_LENGTH if max_length is None else max_length
    largest = {
        BATCH: whole_number("max_batch", max_batch, least=2, most=MAX_BATCH_LIMIT),
        LENGTH: whole_number("max_length", max_length, least=2, most=MAX_LENGTH_LIMIT),
    }
    with as_traceable(Traceable(fn, args, keywords, settings), length_axes is not None) as call:
        return _audit(call, checked, in_axes, length_axes, largest)


def _audit(
    given_call: Traceable,
    checked: tuple[str, ...],
    in_axes: Any,
    length_axes: Any,
    largest: Mapping[Dimension, int],
) -> Report:
    fn, args, keywords, settings = given_call
    call, given = split_call(fn, args, keywords)
    arrays = list(map(as_jit_takes_it, given))
    marks = {}
    if any(axis in checked for axis in _ALONG[BATCH]):
        in_axes = default_in_axes(args, keywords) if in_axes is ... else in_axes
        marks[BATCH] = marked_axes(in_axes, fn, args, keywords, "in_axes")
    if length_axes is not None:
        marks[LENGTH] = marked_axes(length_axes, fn, args, keywords, "length_axes")

    traced = trace(call, arrays).frame
    settings.check_names(traced)
    example = live(traced)
    refuse_unknown_cuts(example, settings, cut_by_compiler(arrays))
    dispatched = dispatch(example, settings)
    launches = _runnable_launches(dispatched)

    survey = Survey()
    growths = []
    for dimension, axes in marks.items():
        tracer = Tracer(call, arrays, example, axes, dimension, settings)
        growths.append(tracer.growth(largest[dimension]))
        own = tuple(axis for axis in checked if axis == "run" or axis in _ALONG[dimension])
        survey.add(growths[-1], own, tracer.longest(growths[-1].sizes.small))
    if not any(growth.program for growth in growths):
        survey.add(at_one_size(dispatched), checked[:1])

    notes = [*(growth.note for growth in growths), *collective_notes(launches)]
    return report_of(
        survey,
        launches,
        function=getattr(fn, "__name__", type(fn).__name__),
        device=str(settings.device),
        checked=checked,
        max_batch=largest[BATCH] if BATCH in marks else None,
        max_length=largest[LENGTH] if LENGTH in marks else None,
        notes=tuple(dict.fromkeys(notes)),
        unexamined=tuple(unexamined(checked)),
    )


def report_of(survey: Survey, launches: Sequence[Launch], **fields: Any) -> Report:
    findings = tuple(survey.findings())
    trust = survey.trust(max((finding.cure or 0 for finding in findings), default=0))
    return Report(
        findings=findings,
        fallbacks=tuple(Placements.of(each for each in launches if each.engine == "aicpu")),
        host=tuple(Placements.of(each for each in launches if each.engine == "host")),
        assumptions=_sentences(trust),
        by_definition=tuple(dict.fromkeys(each.op for each in trust if each.by_definition)),
        **fields,
    )


def assert_consistent(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """`audit` for a test: raises an `AssertionError` that holds the report, if there are findings.

    Args:
        fn, args, options: as for `audit`.

    Example:
        >>> import jax, jnpu
        >>> x = jax.ShapeDtypeStruct((4, 4096), "float32")
        >>> jnpu.assert_consistent(jax.nn.softmax, x, device=jnpu.Device("950", level=3)).ok
        True
    """
    __tracebackhide__ = True
    report = audit(fn, *args, **options)
    if not report.ok:
        raise InconsistencyError(str(report))
    return report
