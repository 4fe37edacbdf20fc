"""Records aten ops as a JAX program, so that PyTorch shares every analysis with JAX.

Nothing is computed in floats. Integers and masks keep their values where they have any, since
models look at them.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from .._dtypes import Spec
from .._errors import LimitError, UnmodelledOpError
from .._source import is_inside
from .._walk.stand_in import stand_in
from . import arrays, kernels, private, session, stand_ins
from .cells import Cell, View
from .dispatch import Arguments, Keywords, map_tensors, tensors_in
from .rules.moves import PUTS
from .rules.table import MOVES, Rule, aten
from .signature import Signature, Slot
from .tensor import NpuTensor

_MOST_KNOWN_ELEMENTS = 2**22

# An odd number, so that Python's arithmetic on it is unlikely to fail.
_ANY_FLOAT = 0.739

Test = tuple[str, int, int]
"""A place where Python reads one boolean: its file, its line and its instruction."""


_traced = functools.lru_cache(maxsize=2**14)(lambda *key: jax.jit(kernels.as_function(*key)))


class Tracing:
    """One trace of a function.

    Attributes:
        contrary: the tests that are told the opposite, to see whether the function minds.
        tests: the booleans that Python read, apart from those that are known to be harmless.
        escaped: other values that count as results: those that Python read, and masks that picked
            rows.
        steps: a summary of each op, to compare one trace with another.
    """

    def __init__(self, contrary: frozenset[Test] = frozenset()) -> None:
        self.contrary = contrary
        self.tests: list[tuple[Test, Array]] = []
        self.escaped: list[Array] = []
        self.steps: list[Hashable] = []
        self._dropped_values = False

    # In and out

    def tensor_of(self, value: Array, host: torch.Tensor | None = None) -> NpuTensor:
        tensor = NpuTensor(arrays.meta(Spec.of(value)) if host is None else host)
        tensor.cell = Cell(value, known=not tensor.host.is_meta)
        return tensor

    def adopt(self, x: torch.Tensor) -> NpuTensor:
        """A weight is any value of its shape. Another tensor is a constant of the program."""
        spec = arrays.spec_of(x)
        if x.is_meta or isinstance(x, torch.nn.Parameter):
            value = lax.empty(*spec)
        else:
            value = arrays.to_numpy(x.detach())
            self.steps.append(hash(value.tobytes()) if value.size < 2**12 else None)
        if x.is_meta or arrays.is_inexact(x.dtype):
            host = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        else:
            host = x.detach().clone()
        return self.tensor_of(value, host)

    def _cell(self, x: torch.Tensor) -> Cell:
        cell = getattr(x, "cell", None) or self.adopt(getattr(x, "host", x)).cell
        assert cell is not None
        return cell

    def value_of(self, x: torch.Tensor) -> Array:
        return self._cell(x).read()

    def _values(self, x: torch.Tensor) -> torch.Tensor | None:
        """What the tensor holds, if that is known."""
        if not isinstance(x, NpuTensor):
            return None if x.is_meta else x.detach()
        return x.host if self._cell(x).root.known and not x.host.is_meta else None

    def read(self, x: NpuTensor) -> torch.Tensor:
        """The values that Python gets. Unknown ones are made up."""
        cell = self._cell(x)
        values = self._values(x)
        place = _reading_place()
        if values is not None and is_inside(place[0], "transformers"):
            return values  # It looks at masks and positions, to skip work that changes nothing.
        if values is None:
            if self._dropped_values and x.dtype == torch.bool:
                raise LimitError("The function reads a mask that is too large to be computed.")
            values = torch.full(x.shape, _guess(x.dtype, cell), dtype=x.dtype, device="cpu")
        if x.dtype != torch.bool or x.ndim:
            self._escape("read by Python", cell.read())
            return values
        self.tests.append((place, cell.read()))
        return ~values if place in self.contrary else values

    def _escape(self, how: str, value: Array) -> None:
        """From here on, any of its elements may meet any other."""
        self.escaped += stand_in(how, [value], [Spec((), value.dtype)], None)

    # Ops

    @contextlib.contextmanager
    def _in_scope(self) -> Iterator[None]:
        scope = session.current().scope
        with jax.named_scope(scope) if scope else contextlib.nullcontext():
            yield

    def _apply(
        self, op: private.Op, rule: Rule, args: Arguments, kwargs: Keywords, results: Any = ...
    ) -> tuple[Any, Callable[..., Any]]:
        """The traced results, and the function of the operands that gave them."""
        now = session.current()
        signature, operands = Signature.of(args, kwargs, minds_layout=rule.minds_layout)
        if results is ...:
            results = kernels.expected_results(op, rule, signature)
        function = _traced(rule, signature, results, now.target(now.scope))
        self.steps.append((op, signature))
        cells = list(map(self._cell, operands))
        values = [cell.read() for cell in cells]
        if rule.minds_layout:
            places = signature.places()
            values = [x.mT if _is_transposed(place) else x for x, place in zip(values, places)]
        if not op.is_view:
            picked = (cell.root for cell, x in zip(cells, operands) if x.ndim)
            self.escaped += [mask for root in picked for mask in root.chosen_by]
        with self._in_scope():
            return function(*values), function

    def by_rule(self, op: private.Op, rule: Rule, args: Arguments, kwargs: Keywords) -> Any:
        return jax.tree.map(self.tensor_of, self._apply(op, rule, args, kwargs)[0])

    def exactly(self, op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
        if op is aten._local_scalar_dense.default:
            return self.read(args[0]).item()
        if op is aten.equal.default:
            return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
        if op is aten.nonzero.default and self._values(args[0]) is None:
            return self._every_place(args[0])
        if op is aten._assert_async.msg or op is aten._assert_async.default:
            return None
        if op is aten.unsafe_split.Tensor:  # It makes views, though it does not say so.
            op = aten.split.Tensor
        if private.base_name(op) == "set":
            raise UnmodelledOpError("An audit cannot follow Tensor.set_. Use a view instead.")
        if private.base_name(op) == "as_strided":  # It can reach all of the storage.
            self._escape(str(op), self._cell(args[0]).root.read())
        hosts = self._on_hosts(op, args, kwargs)
        results = tensors_in(hosts)
        if not results:
            return hosts
        hosted = session.current().hosted_as(private.base_name(op))
        rule = stand_ins.rule_for(op, hosted) if hosted or op not in MOVES else MOVES[op]
        specs = tuple(map(arrays.spec_of, results))
        traced, function = self._apply(op, rule, args, _without_placement(kwargs), specs)
        if op is aten.unbind.int and args[1:] in ((1,), [1]):
            traced = self._cell(args[0]).columns or traced
        values = enumerate(jax.tree.leaves(traced))

        def result_of(host: torch.Tensor) -> NpuTensor:
            number, value = next(values)
            tensor = self.tensor_of(value, host)
            if op.is_view:
                put = _writer(op, rule, number, args[1:], kwargs)
                base = self._cell(args[0])
                tensor.cell = View(value, base, lambda x: jax.tree.leaves(function(x))[number], put)
            else:
                self._cell(tensor).made_by = private.base_name(op)
            return tensor

        return map_tensors(result_of, hosts)

    def _on_hosts(self, op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
        """The results' layouts, with their values if they are few and not floats."""

        def run(host_of: Callable[[Any], Any], device: str) -> Any:
            host_args, host_kwargs = map_tensors(host_of, (args, kwargs))
            if "device" in host_kwargs:
                host_kwargs["device"] = torch.device(device)
            with private.without_view_tracking():
                return op(*host_args, **host_kwargs)

        if op is aten.histc.default:
            return torch.empty(args[1], dtype=args[0].dtype, device="meta")
        known = all(self._values(x) is not None for x in tensors_in((args, kwargs)))
        if known and op.is_view:
            return run(self._values, "cpu")
        if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
            if known:
                return run(self._values, "cpu")
            raise UnmodelledOpError(f"The shape of {op} depends on floats, which an audit lacks.")
        layouts = run(_as_meta, "meta")
        results = tensors_in(layouts)
        if not known or any(arrays.is_inexact(x.dtype) for x in results):
            return layouts
        if any(x.numel() > _MOST_KNOWN_ELEMENTS for x in results):
            self._dropped_values = True
            return layouts
        return run(self._values, "cpu")

    def _every_place(self, mask: torch.Tensor) -> NpuTensor:
        """`nonzero` of unknown values: any row may be picked, so all are."""
        shape = tuple(mask.shape) or (1,)
        places = [lax.broadcasted_iota("int64", shape, axis).ravel() for axis in range(len(shape))]
        is_few = math.prod(shape) <= _MOST_KNOWN_ELEMENTS
        everywhere = torch.ones(shape, dtype=torch.bool, device="cpu").nonzero() if is_few else None
        tensor = self.tensor_of(
            jnp.stack(places, 1) if len(places) > 1 else places[0][:, None], everywhere
        )
        cell = self._cell(tensor)
        cell.columns = places
        cell.chosen_by = (self.value_of(mask),)
        return tensor

    def write(self, target: NpuTensor, source: NpuTensor) -> None:
        cell = self._cell(target)
        spec = arrays.spec_of(target)
        arguments = target, source
        cell.write(
            self._apply(aten.copy.default, MOVES[aten.copy.default], arguments, {}, (spec,))[0]
        )
        values, old_values = self._values(source), self._values(target)
        if values is None or old_values is None:
            cell.root.known = False
        else:
            old_values.copy_(values)


def _guess(dtype: torch.dtype, cell: Cell) -> float:
    if dtype == torch.bool:
        return cell.root.made_by == "all"  # So checks of the inputs pass: an `any` finds nothing.
    return _ANY_FLOAT if dtype.is_floating_point else 1


def _is_transposed(place: Any) -> bool:
    return isinstance(place, Slot) and place.transposed


def _as_meta(x: torch.Tensor) -> torch.Tensor:
    host = getattr(x, "host", x)
    if host.is_meta:
        return host
    return torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device="meta")


def _without_placement(kwargs: Keywords) -> Keywords:
    placement = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
    return {name: value for name, value in kwargs.items() if name not in placement}


def _writer(
    op: private.Op, rule: Rule, number: int, args: Sequence[Any], kwargs: Keywords
) -> Callable[[Array, Array], Array]:
    put = PUTS.get(rule.compute)
    if put is None:
        return lambda base, part: stand_in(f"{op}, written", [base, part], [Spec.of(base)], None)[0]
    return lambda base, part: put(base, part, number, *args, **kwargs)


def _reading_place() -> Test:
    """In the innermost frame outside PyTorch and jnpu."""
    frame: Any = sys._getframe(1)
    while any(is_inside(frame.f_code.co_filename, package) for package in ("torch", "jnpu")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
