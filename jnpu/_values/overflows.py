"""`jnpu.overflows`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._chips.device import Device, checked_device
from .._dispatch.settings import PrimitiveOrName
from .._dispatch.site import Rule
from .._dtypes import F16, F32, is_float
from .._source import UNKNOWN, Source
from ..ops._call import Key
from .executed import Executed, Site, Watcher
from .watch import watch

Kind = Literal["inf", "nan", "saturated"]

# Ops to which -inf is a mask, and no sign of an earlier overflow.
_MASKED = ("softmax", "log_softmax", "attention")
# Launches that make NaN only of an infinity. Any other can hide one as 0, on a chip that saturates.
_NEVER_INVALID = ("add", "sub", "mul", "fma", "cast", "exp", "tanh", "logistic", "sum", "matmul")
_SHOWN = 20


@dataclasses.dataclass(frozen=True, repr=False)
class Overflow:
    """One op that left the range of its dtype.

    Attributes:
        op, source, scope: its name, your line, and its named scope or module.
        kind: "inf" or "nan"; or "saturated" if the chip gave its largest value, or 0, instead.
        count: of such elements, over all the times that the op ran.
        backward: whether it is part of a backward pass.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float16([300, 2])
        >>> (found,) = jnpu.overflows(lambda x: x * x, x, device=jnpu.Device("310p"))
        >>> found.op, found.kind, found.count
        ('mul', 'saturated', 1)
    """

    op: str
    source: Source
    scope: str
    kind: Kind
    count: int
    backward: bool

    def __repr__(self) -> str:
        place = Site(self.op, self.source, self.scope, self.backward).place
        return f"{self.op} {place}: {self.count:,} {self.kind}"


class Headroom(NamedTuple):
    """How near a scope's results came to the largest value of their dtype.

    Attributes:
        factor: that value over the `largest` finite magnitude, or 0 if an op overflowed.
        op, source: which came nearest.

    Example:
        >>> import jnpu, numpy as np
        >>> found = jnpu.overflows(lambda x: x + x, np.float16([2047]), device=jnpu.Device("950"))
        >>> found.headroom[""].factor
        16.0
    """

    factor: float
    largest: float
    dtype: np.dtype
    op: str
    source: Source


class Overflows(tuple[Overflow, ...]):
    """The ops that overflowed, in the order in which they first did.

    Attributes:
        headroom: for each scope, in order. An op counts only for its innermost scope.

    Example:
        >>> import jnpu, numpy as np
        >>> len(jnpu.overflows(lambda x: x * x + 1, np.float16([300]), device=jnpu.Device("950")))
        1
    """

    headroom: dict[str, Headroom]

    def __repr__(self) -> str:
        lines = [f"Overflows: {len(self) or 'none'}.", *(f"  {found}" for found in self[:_SHOWN])]
        if len(self) > _SHOWN:
            lines.append(f"  and {len(self) - _SHOWN} more")
        tightest = sorted(self.headroom.items(), key=lambda item: item[1].factor)[:5]
        if tightest:
            lines.append("Least headroom:")
        for scope, room in tightest:
            left = f"{room.factor:.3g} times {room.largest:.4g}" if room.factor else "none"
            line = "" if room.source == UNKNOWN else f" at {room.source}"
            lines.append(
                f"  {scope or '(top level)'}: {left} in {room.dtype}, from {room.op}{line}"
            )
        return "\n".join(lines)


@functools.cache
def _largest_value(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).max)


def _top(x: np.ndarray) -> float:
    """The largest magnitude, or NaN. Floats of one sign are ordered as their bits are."""
    if not x.size:
        return 0.0
    signed, unsigned = x.view(f"i{x.itemsize}"), x.view(f"u{x.itemsize}")
    without_sign = (1 << 8 * x.itemsize - 1) - 1
    pattern = max(int(signed.max()), int(unsigned.max()) & without_sign)
    return float(np.array(pattern, unsigned.dtype).view(x.dtype))


def _floats(arrays: Iterable[Any]) -> list[np.ndarray]:
    return [x for x in map(np.asarray, arrays) if is_float(x.dtype)]


def _broadcasts_to(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return len(shape) <= len(full) and all(n in (1, m) for n, m in zip(shape[::-1], full[::-1]))


def _from_finite_inputs(op: Executed, output: np.ndarray) -> np.ndarray | bool:
    """Which elements come from finite inputs alone."""
    is_masked = any(launch.name in _MASKED for launch in op.launches)
    usable = [
        np.isfinite(x) | (x == -np.inf) if is_masked else np.isfinite(x) for x in _floats(op.inputs)
    ]
    elements_meet = any(
        launch.op and launch.op.axes(launch.inputs).actions for launch in op.launches
    )
    lined_up = all(_broadcasts_to(x.shape, output.shape) for x in usable)
    if elements_meet or not lined_up:
        return all(x.all() for x in usable)
    return functools.reduce(np.logical_and, usable, True)


def _new_in(op: Executed, outputs: Sequence[np.ndarray]) -> Iterator[tuple[Kind, int]]:
    for output in outputs:
        is_new = _from_finite_inputs(op, output)
        is_infinite = np.isposinf(output) if op.name in _MASKED else np.isinf(output)
        yield "inf", int(np.count_nonzero(is_infinite & is_new))
        yield "nan", int(np.count_nonzero(np.isnan(output) & is_new))


def _may_have_saturated(op: Executed, outputs: Sequence[np.ndarray], tops: Sequence[float]) -> bool:
    """Whether the op is worth running again without saturation."""
    if not any(launch.device.saturates for launch in op.launches):
        return False
    if any(top >= _largest_value(x.dtype) for x, top in zip(outputs, tops)):
        return True

    launches = [launch for launch in op.launches if launch.op]
    products = [launch for launch in launches if launch.op and launch.op.multiplies]
    if any(product.inputs[0].dtype == F32 for product in products):
        # The cube may have taken them as float16.
        return max(*tops, *map(_top, _floats(op.inputs))) >= _largest_value(F16)
    inner_casts = [launch for launch in launches[:-1] if launch.name == "cast"]
    if any(cast.plan.output.dtype != outputs[0].dtype for cast in inner_casts):
        return True  # As under a precision mode.

    can_hide_nan = any(launch.name not in _NEVER_INVALID for launch in launches)
    return can_hide_nan and not all(x.all() for x in outputs)


def _times_below_largest(top: float, dtype: np.dtype) -> float:
    return _largest_value(dtype) / top if top else np.inf


class OverflowWatcher(Watcher):
    def __init__(self) -> None:
        self._counts: dict[tuple[Site, str, Kind], int] = {}
        self._headroom: dict[str, Headroom] = {}

    def see(self, op: Executed) -> None:
        outputs = _floats(op.outputs)
        tops = list(map(_top, outputs))
        found: list[tuple[Kind, int]] = []
        with np.errstate(all="ignore"):
            if not all(map(np.isfinite, tops)):
                found += _new_in(op, outputs)
                tops = [_top(x[np.isfinite(x)]) for x in outputs]
            elif outputs and _may_have_saturated(op, outputs, tops):
                unsaturated = _floats(op.unsaturated())
                found += [("saturated", count) for _, count in _new_in(op, unsaturated)]
        for kind, count in found:
            if count:
                key = op.site, op.name, kind
                self._counts[key] = self._counts.get(key, 0) + count

        overflowed = any(count and kind != "nan" for kind, count in found)
        for output, top in zip(outputs, tops):
            factor = 0 if overflowed else _times_below_largest(top, output.dtype)
            so_far = self._headroom.get(op.site.scope)
            if so_far is None or factor < so_far.factor:
                self._headroom[op.site.scope] = Headroom(
                    factor, top, output.dtype, op.name, op.site.source
                )

    def found(self) -> Overflows:
        result = Overflows(
            Overflow(name, site.source, site.scope, kind, count, site.backward)
            for (site, name, kind), count in self._counts.items()
        )
        result.headroom = dict(self._headroom)
        return result


def overflows(
    fn: Callable[..., Any],
    *args: Any,
    device: Device,
    key: Key | None = None,
    kwargs: Mapping[str, Any] | None = None,
    levels: Mapping[str, int] | None = None,
    host: Iterable[PrimitiveOrName] = (),
    rules: Mapping[PrimitiveOrName, Rule] | None = None,
) -> Overflows:
    """Runs `fn`, and lists each op that turns finite inputs into inf or NaN, or that saturates.

    It keeps no values.

    Args:
        fn: a JAX function, a PyTorch module, or a function from `from_torch`.
        args, kwargs: its arguments.
        device: the chip and its level.
        key, levels, host, rules: as for `emulate`.

    Example:
        >>> import jnpu, numpy as np
        >>> x, chips = np.float16([300]), map(jnpu.Device, ("910b", "310p"))
        >>> [jnpu.overflows(lambda x: x * x, x, device=chip)[0].kind for chip in chips]
        ['inf', 'saturated']
    """
    watcher = OverflowWatcher()
    watch(watcher, fn, args, kwargs, checked_device(device), key, levels, host, rules)
    return watcher.found()
