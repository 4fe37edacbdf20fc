"""Calls a PyTorch module or function on the chip, for `emulate`, or traces it, for the analyses."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._dispatch.settings import Settings
from .._dtypes import Spec, asarray, is_inexact
from .._errors import ArgumentError
from .._walk.trace import is_array
from . import arrays, backend, kernels, private, session
from .copies import on_device
from .dispatch import host_of
from .results import converted, tidying_modules
from .session import Session, Target, target_of
from .tensor import NPU, NpuTensor
from .tracing import Test, Tracing
from .watching import Watching

_MOST_COMBINATIONS = 32
_READERS = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)


class _Adopting(TorchFunctionMode):
    """Counts every tensor as being on the device, so that a module need not be moved there."""

    def __init__(self, needs_values: bool) -> None:
        super().__init__()
        self._needs_values = needs_values
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def adopt(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.adopt, value))
        if not isinstance(value, torch.Tensor) or self._is_ours(value):
            return value
        with private.without_torch_function():
            return self._known_twin(value)

    def _known_twin(self, value: torch.Tensor) -> torch.Tensor:
        if id(value) not in self._twins:
            if value.is_meta and self._needs_values:
                raise ArgumentError("emulate needs values, but a weight is on the meta device.")
            self._twins[id(value)] = value, self._twin(value)
        return self._twins[id(value)][1]

    def _is_ours(self, x: torch.Tensor) -> bool:
        return isinstance(x, NpuTensor) and (self._needs_values or x.cell is not None)

    def _twin(self, x: torch.Tensor) -> torch.Tensor:
        is_weight = isinstance(x, torch.nn.Parameter)
        host = x.host if isinstance(x, NpuTensor) else x
        watching = session.current().watching
        if is_weight and watching:
            watching.note_weight(host)
        twin = on_device(torch.nn.Parameter(host, False) if is_weight else host)
        return twin.requires_grad_(x.requires_grad)

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        twin, data = self.adopt((tensor, data))
        twin.data = data
        if self._needs_values:
            with private.without_torch_function():
                tensor.data = host_of(data)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self.adopt(value) for name, value in (kwargs or {}).items()}
        if private.sets_data(function):
            return self._set_data(*args)
        if function in _READERS:
            function = getattr(NpuTensor, function.__name__)
        return function(*self.adopt(args), **keywords)


@contextlib.contextmanager
def _running(now: Session, settings: Settings) -> Iterator[_Adopting]:
    if settings.rules:
        raise ArgumentError("rules= replaces JAX's primitives, and a PyTorch model has none.")
    backend.register()
    now.host = dict.fromkeys(settings.host, False)
    scopes: set[str] = set()
    # Autocast round the call was meant for the module, wherever that runs.
    casts = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu")
    with (
        session.entered(now),
        now.following_modules(scopes),
        tidying_modules(keeps_changes=now.tracing is None),
        torch.autograd.set_multithreading_enabled(False),
        torch.no_grad(),
        torch.autocast(NPU, dtype) if casts else contextlib.nullcontext(),
        torch.device(NPU),
        _Adopting(needs_values=now.tracing is None) as adopting,
    ):
        yield adopting
    settings.check_scopes(scopes)
    if unmet := sorted(name for name, was_met in now.host.items() if not was_met):
        raise ArgumentError(f"host names {unmet[0]!r}, but the model runs no such aten op.")


def _targets(settings: Settings) -> Callable[[str], Target]:
    @functools.cache
    def target(scope: str) -> Target:
        level = settings.level_in(scope)
        device = settings.device if level is None else settings.device.at_level(level)
        return target_of(dataclasses.replace(settings, device=device))

    return target


def _as_host(leaf: Any) -> Any:
    """A copy, since the function may write to it. As in JAX, NumPy's float64 is narrowed."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ArgumentError(f"emulate needs values, not {leaf}.")
    if not is_array(leaf):
        return leaf
    values = np.array(leaf)
    if not isinstance(leaf, jax.Array) and is_inexact(values.dtype):
        values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    return arrays.from_numpy(values)


def _as_jax(tensor: torch.Tensor) -> jax.Array:
    """Integers are narrowed as JAX would, unless they need their 64 bits."""
    values = arrays.to_numpy(host_of(tensor)).copy()
    narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    fits = narrowed is values or np.array_equal(narrowed, values)
    return jnp.asarray(narrowed) if fits else asarray(values)


def run_on_host(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = jax.tree.map(_as_host, (args, kwargs))
    with torch.no_grad():
        return converted(function(*args, **kwargs), _as_jax)


def run_on_chip(
    function: Callable[..., Any],
    settings: Settings,
    run: tuple[int, int] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    watching: Watching | None = None,
) -> Any:
    hosts = jax.tree.map(_as_host, (args, kwargs))
    with _running(
        Session(_targets(settings), run, adopts=True, watching=watching), settings
    ) as adopting:
        args, kwargs = jax.tree.map(adopting.adopt, hosts)
        results = function(*args, **kwargs)
    return converted(results, _as_jax)


class Traceable:
    """A module or function as a JAX function that can be traced, though not run.

    Attributes:
        inputs: the example's arguments and keywords, with a `ShapeDtypeStruct` for each tensor.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        settings: Settings,
        args: Any,
        kwargs: Any,
        unpadded: bool,
    ) -> None:
        """With `unpadded`, masks hide nothing: a lone, padded token takes its own path."""
        self._unpadded = unpadded
        self._function = function
        self._settings = settings
        self._minding: dict[frozenset[Test], bool] = {}
        self._examples: list[np.ndarray | None] = []
        self.inputs = jax.tree.map(self._example, (args, kwargs))
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.__wrapped__ = getattr(function, "forward", function)  # Its parameters' names.

    def _example(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            host = host_of(leaf)
            leaf = (
                jax.ShapeDtypeStruct(*arrays.spec_of(host))
                if host.is_meta
                else arrays.to_numpy(host)
            )
        elif isinstance(leaf, np.ndarray) and is_inexact(leaf.dtype):
            leaf = jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        if not is_array(leaf):
            return leaf
        has_values = not isinstance(leaf, jax.ShapeDtypeStruct) and not is_inexact(leaf.dtype)
        self._examples.append(np.asarray(leaf) if has_values and leaf.size else None)
        with jax.enable_x64(True):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    def _host(self, position: int, spec: Spec) -> torch.Tensor | None:
        """The example's integers, with its last row and token repeated. Without any, ones."""
        if is_inexact(spec.dtype):
            return None
        example = self._examples[position]
        if example is None:
            return arrays.from_numpy(np.ones(*spec))
        places = (
            np.minimum(np.arange(new), old - 1) for new, old in zip(spec.shape, example.shape)
        )
        resized = np.array(example[np.ix_(*places)])
        is_mask = (example.min(), example.max()) == (0, 1)
        if is_mask and self._unpadded:
            resized[...] = 1
        elif is_mask and resized.all():
            resized.flat[0] = 0  # Models skip a mask that hides nothing, so it keeps some padding.
        return arrays.from_numpy(resized)

    def _trace(self, tracing: Tracing, inputs: Any) -> Any:
        leaves, structure = jax.tree.flatten(inputs)
        positions = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
        hosts = [self._host(number, Spec.of(leaves[i])) for number, i in enumerate(positions)]
        now = Session(_targets(self._settings), adopts=True, tracing=tracing)
        with kernels.torch_types(), _running(now, self._settings):
            with private.without_torch_function():
                for i, host in zip(positions, hosts):
                    leaves[i] = tracing.tensor_of(leaves[i], host)
            args, kwargs = jax.tree.unflatten(structure, leaves)
            results = self._function(*args, **kwargs)
            with private.without_torch_function():
                written = [leaves[i] for i in positions if leaves[i].cell.version]
                return converted((results, written), tracing.value_of)

    def _minds_its_tests(self, usual: Tracing, results: Any, inputs: Any) -> bool:
        """Whether any other answers to its tests make the function do something else."""
        expected = usual.steps, _constants(results)
        tried: set[frozenset[Test]] = {frozenset()}
        waiting = [frozenset([test]) for test, _ in usual.tests]
        while waiting:
            contrary = waiting.pop()
            if contrary in tried:
                continue
            tried.add(contrary)
            if len(tried) > _MOST_COMBINATIONS:
                return True
            other = Tracing(contrary)
            try:
                constants = self._constants_under(other, inputs)
            except Exception:  # A check of the inputs, which stops the function or changes nothing.
                continue
            if (other.steps, constants) != expected:
                return True
            waiting += [contrary | {test} for test, _ in other.tests]
        return False

    def _constants_under(self, tracing: Tracing, inputs: Any) -> list[bytes]:
        found: list[bytes] = []
        jax.make_jaxpr(lambda: found.extend(_constants(self._trace(tracing, inputs))))()
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The results, and the values that Python reads and may act on, which count as results."""
        tracing = Tracing()
        results = self._trace(tracing, (args, kwargs))
        tests = frozenset(test for test, _ in tracing.tests)
        if tests not in self._minding:
            self._minding[tests] = self._minds_its_tests(tracing, results, (args, kwargs))
        acted_on = [value for _, value in tracing.tests if self._minding[tests]]
        return results, acted_on, tracing.escaped


def _constants(results: Any) -> list[bytes]:
    """What Python itself put among the results."""
    leaves = jax.tree.leaves(results)
    return [np.asarray(x).tobytes() for x in leaves if not isinstance(x, jax.core.Tracer)]
