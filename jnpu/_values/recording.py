"""`jnpu.record`."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._chips.device import Device
from .._dispatch.settings import PrimitiveOrName, is_in_scope
from .._dispatch.site import Rule
from .._dtypes import Spec
from .._errors import ArgumentError, LimitError, suggestion, whole_number
from .._source import Source
from ..ops._call import Key
from .executed import Executed, Site, Watcher, Weight
from .watch import watch

MAX_BYTES = 2**32


class Checksum(NamedTuple):
    """All that is kept of a PyTorch parameter."""

    spec: Spec
    crc: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Recorded:
    """One op of a recording.

    Attributes:
        op, source, scope: its name, your line, and its named scope or module.
        backward: whether it is part of a backward pass. Its line is then the forward op's.
        values: its results.

    Example:
        >>> import jnpu, numpy as np
        >>> (op,) = jnpu.record(lambda x: x + x, np.float16([3]), device=jnpu.Device("950"))
        >>> op.op, op.values
        ('add', (array([6.], dtype=float16),))
    """

    op: str
    values: tuple[np.ndarray, ...]
    _site: Site
    _inputs: tuple[np.ndarray | Checksum, ...]

    @property
    def source(self) -> Source:
        """Your line."""
        return self._site.source

    @property
    def scope(self) -> str:
        """The `jax.named_scope` path, or the module's."""
        return self._site.scope

    @property
    def backward(self) -> bool:
        """Whether it is part of a backward pass."""
        return self._site.backward

    def __repr__(self) -> str:
        return f"{self.op} {' '.join(str(Spec.of(x)) for x in self.values)} {self._site.place}"


class Recording(tuple[Recorded, ...]):
    """The ops of one run, in order. Give two of them to `jnpu.compare`.

    Attributes:
        device: None for the host.
        result: what the function returned.

    Example:
        >>> import jnpu, numpy as np
        >>> jnpu.record(lambda x: (x * x).sum(), np.float32([1, 2]), device=None)
        Recording of 2 ops on the host
    """

    device: Device | None
    result: Any
    _argument_shapes: list[tuple[int, ...]]

    def __repr__(self) -> str:
        return f"Recording of {len(self)} ops on {self.device or 'the host'}"


class _Recorder(Watcher):
    matches_ops = True

    def __init__(self, scopes: Sequence[str] | None, max_bytes: int) -> None:
        self.ops: list[Recorded] = []
        self.scopes_met: set[str] = set()
        self._scopes = scopes
        self._max_bytes = max_bytes
        self._size = 0
        self._checksums: dict[object, Checksum] = {}
        self._views: dict[int, tuple[Any, np.ndarray]] = {}

    def wants(self, scope: str) -> bool:
        self.scopes_met.add(scope)
        return self._scopes is None or any(is_in_scope(scope, name) for name in self._scopes)

    def expect(self, size: int) -> None:
        if size > self._max_bytes:
            raise LimitError(
                f"The recording would take {size:,} bytes or more, which is past "
                f"max_bytes={self._max_bytes:,}. Narrow it with scopes=, or use smaller inputs."
            )

    def _kept(self, x: Any) -> Any:
        """A JAX array cannot change, so it is neither copied nor counted twice."""
        if isinstance(x, Weight):
            if x.identity not in self._checksums:
                stored = x.values.T if x.values.flags.f_contiguous else x.values
                crc = zlib.crc32(np.ascontiguousarray(stored).view(np.uint8).data)
                self._checksums[x.identity] = Checksum(Spec.of(x.values), crc)
            return self._checksums[x.identity]
        if id(x) in self._views:
            return self._views[id(x)][1]
        view = np.asarray(x)
        self._size += view.nbytes
        self.expect(self._size)
        if not isinstance(x, jax.Array):
            return view.copy()
        self._views[id(x)] = x, view
        return view

    def see(self, op: Executed) -> None:
        values, inputs = (tuple(map(self._kept, arrays)) for arrays in (op.outputs, op.inputs))
        self.ops.append(Recorded(op.name, values, op.site, inputs))


def _check_scopes(names: Sequence[str], met: set[str]) -> None:
    for name in names:
        if not any(is_in_scope(scope, name) for scope in met):
            parts = {part for scope in met for part in scope.replace(".", "/").split("/")}
            raise ArgumentError(
                f"scopes names {name!r}, but no op ran there.{suggestion(name, parts)}"
            )


def record(
    fn: Callable[..., Any],
    *args: Any,
    device: Device | None,
    key: Key | None = None,
    kwargs: Mapping[str, Any] | None = None,
    scopes: str | Iterable[str] | None = None,
    max_bytes: int = MAX_BYTES,
    levels: Mapping[str, int] | None = None,
    host: Iterable[PrimitiveOrName] = (),
    rules: Mapping[PrimitiveOrName, Rule] | None = None,
) -> Recording:
    """Runs `fn`, and keeps the operands and the results of each op that computes floats.

    Args:
        fn: a JAX function, a PyTorch module, or a function from `from_torch`.
        args, kwargs: its arguments.
        device: the chip and its level, or None for the host's own arithmetic.
        scopes: keep only the ops in these named scopes or modules.
        max_bytes: a larger recording is refused.
        key, levels, host, rules: as for `emulate`.

    Example:
        >>> import jnpu, numpy as np
        >>> x, chips = np.float16([300]), map(jnpu.Device, ("950", "310p"))
        >>> runs = [jnpu.record(lambda x: x * x - x, x, device=chip) for chip in chips]
        >>> jnpu.compare(*runs).first.op
        'mul'
    """
    if isinstance(scopes, str):
        scopes = [scopes]
    names = None if scopes is None else list(scopes)
    recorder = _Recorder(names, whole_number("max_bytes", max_bytes, least=1))
    result = watch(recorder, fn, args, kwargs, device, key, levels, host, rules)
    _check_scopes(names or (), recorder.scopes_met)
    recording = Recording(recorder.ops)
    recording.device = device
    recording.result = result
    leaves = jax.tree.leaves((args, kwargs))
    recording._argument_shapes = [tuple(leaf.shape) for leaf in leaves if hasattr(leaf, "shape")]
    return recording
