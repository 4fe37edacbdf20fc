"""Decides what becomes of each aten op on the device: PyTorch's own, a rule, a decomposition."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import Error, UnmodelledOpError
from .._source import current_line, located, with_line
from . import arrays, kernels, private, session
from .exact import is_exact
from .rules.table import MOVES, RULES, Rule, aten
from .session import Session
from .signature import Signature
from .tensor import NPU, NpuTensor, the_card
from .variants import functional_form

Arguments = Sequence[Any]
Keywords = dict[str, Any]

COMPOSITES: dict[private.Op, Callable[..., Any]] = {}
"""Ops that are written in other ops. One may return NotImplemented, to leave a call alone."""

_CONTAINERS = (list, tuple, dict)
_TAKE_CPU_INDICES = ("index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put")
# fmt: off
_COPIES = frozenset({
    "empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "zeros_like",
    "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill", "zero", "arange",
    "_to_copy", "_unsafe_view", "cat", "stack", "flip", "roll", "repeat", "constant_pad_nd",
    "clone",
    "slice_backward", "select_backward", "squeeze", "unsqueeze", "transpose", "t", "tril", "triu",
})
# fmt: on


class _Decomposing(threading.local):
    """The ops whose decompositions are running, outermost first."""

    ops: tuple[private.Op, ...] = ()


_decomposing = _Decomposing()


def composite(*ops: private.Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        COMPOSITES.update(dict.fromkeys(ops, function))
        return function

    return register


def dispatch(op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
    # On one thread the last duplicate index wins, and no idle thread spins on a core of XLA's.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with private.without_torch_function():
            written = _written_in_other_ops(op)
            result = written(*args, **kwargs) if written else NotImplemented
            return launch(op, args, kwargs) if result is NotImplemented else result
    except Error as error:
        raise with_line(error, current_line()) from None
    finally:
        torch.set_num_threads(threads)
        _forget_written(op, args, kwargs)


def _forget_written(op: private.Op, args: Arguments, kwargs: Keywords) -> None:
    now = session.sessions.entered or session.sessions.installed
    if now and now.resident and private.writes(op):
        with private.without_torch_function():
            now.resident.forget(map(host_of, tensors_in((args, kwargs))))


class _Named(NamedTuple):
    """Stands for the op of a rule that PyTorch's dispatcher does not know."""

    name: str
    is_view: bool = False


def launch_rule(name: str, rule: Rule, arguments: Keywords) -> Any:
    """Runs one of torch_npu's own functions."""
    now = session.current()
    with located(), private.without_torch_function():
        _check_devices(now, name, tensors_in(arguments))
        return by_rule(now, _Named(name), rule, (), arguments)


@functools.cache
def _written_in_other_ops(op: private.Op) -> Callable[..., Any] | None:
    if op in RULES:
        return COMPOSITES.get(op)
    return COMPOSITES.get(op) or private.implicit_composite(op)


def map_tensors(function: Callable[[Any], Any], values: Any) -> Any:
    """Applies `function` to the tensors in an op's arguments or results."""
    if isinstance(values, torch.Tensor):
        return function(values)
    if not isinstance(values, _CONTAINERS):
        return values
    if isinstance(values, dict):
        return {name: map_tensors(function, value) for name, value in values.items()}
    return [map_tensors(function, value) for value in values]


def tensors_in(values: Any) -> list[Any]:
    if isinstance(values, torch.Tensor):
        return [values]
    if not isinstance(values, _CONTAINERS):
        return []
    found = []
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _CONTAINERS):
            found += tensors_in(value)
    return found


def host_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.host if isinstance(tensor, NpuTensor) else tensor.detach()


def _check_devices(
    now: Session, op: object, tensors: Arguments, takes_indices: bool = False
) -> None:
    """As on a card, only a number or an index may come from the CPU."""
    if any(x.layout != torch.strided for x in tensors):
        raise UnmodelledOpError(f"jnpu does not model sparse tensors, which {op} is given.")
    if now.adopts or _decomposing.ops:
        return
    strangers = [x for x in tensors if not isinstance(x, NpuTensor) and x.ndim]
    if takes_indices and isinstance(tensors[0], NpuTensor):
        strangers = [x for x in strangers if arrays.is_inexact(x.dtype)]
    if strangers:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{the_card()} and {strangers[0].device}! (in {op})"
        )


def launch(op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
    """Runs an op that is not one of the `COMPOSITES`, or that one of them leaves alone."""
    now = session.current()
    tensors = tensors_in((args, kwargs))
    if not all(type(x) is NpuTensor for x in tensors):
        _check_devices(now, op, tensors, private.base_name(op) in _TAKE_CPU_INDICES)
    hosted = now.host and now.hosted_as(private.base_name(op))
    if hosted or is_exact(op, args, kwargs) or _stays_integer(op, args, kwargs, tensors):
        if now.tracing and private.writes(op) and private.base_name(op) != "set":
            return _through_functional_form(op, args, kwargs)
        return exactly(now, op, args, kwargs)
    if op in RULES:
        return by_rule(now, op, RULES[op], args, kwargs)
    if private.writes(op) and functional_form(op):
        return _through_functional_form(op, args, kwargs)
    return _decomposed(op, args, kwargs, tensors)


def _stays_integer(op: private.Op, args: Arguments, kwargs: Keywords, tensors: Arguments) -> bool:
    """Arithmetic from integers to integers is exact, but for a truncating division."""
    if any(arrays.is_inexact(x.dtype) for x in tensors) or not tensors:
        return False
    if op is aten._int_mm.default:  # The cube runs it, and a chip may refuse it.
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or kwargs.get("rounding_mode") == "trunc":
        return False
    if private.writes(op):
        return True
    signature, _ = Signature.of(args, kwargs)
    return _gives_integers(op, signature)


@functools.lru_cache(maxsize=4096)
def _gives_integers(op: private.Op, signature: Signature) -> bool:
    try:
        results = kernels.results_of(op, signature, torch.get_default_dtype())
    except (RuntimeError, AttributeError):  # Its shape depends on the values, or the CPU says why.
        return True
    return not any(arrays.is_inexact(arrays.torch_dtype(result.dtype)) for result in results)


def by_rule(now: Session, op: private.Op, rule: Rule, args: Arguments, kwargs: Keywords) -> Any:
    if now.tracing:
        return now.tracing.by_rule(op, rule, args, kwargs)
    if now.listener:
        _report(now, op, rule, args, kwargs)
    numbers_as_data = rule.pointwise and not rule.fixed_numbers
    signature, operands = Signature.of(
        args, kwargs, minds_layout=rule.minds_layout, numbers_as_data=numbers_as_data
    )
    hosts = [host_of(x) if isinstance(x, torch.Tensor) else x for x in operands]

    def run(session: Session) -> Any:
        return kernels.launcher(session, op, rule, signature)(session, hosts)

    if now.watching is None:
        results = run(now)
    elif now.watching.on_host:
        results = now.watching.run_on_host(op, args, kwargs)
        now.watching.show(op, (), operands, results, run)
    else:
        results = run(now)
        launches = kernels.launcher(now, op, rule, signature).kernel.launches
        now.watching.show(op, launches, operands, results, run)
    return map_tensors(NpuTensor, results)


def _report(now: Session, op: private.Op, rule: Rule, args: Arguments, kwargs: Keywords) -> None:
    """Tells the listener what the chip is asked to run."""
    assert now.listener is not None
    signature, _ = Signature.of(args, kwargs, minds_layout=rule.minds_layout)
    if rule.pointwise:  # Only the dtypes matter, so one trace serves all shapes and numbers.
        signature = signature.flattened(1).with_any_numbers()
    results = kernels.expected_results(op, rule, signature)
    now.listener(kernels.kernel_for(rule, signature, results, now.target(now.scope)).launches)


def exactly(now: Session, op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
    """Runs PyTorch's CPU kernel on the hosts."""
    device = kwargs.get("device")
    if device is not None and device.type == NPU and device.index:
        raise RuntimeError(f"Invalid device {device}: jnpu emulates one card, {the_card()}.")
    leaves = device is not None and device.type != NPU and not now.adopts
    if now.tracing:
        return now.tracing.exactly(op, args, kwargs)
    if device is not None and not leaves:
        kwargs = kwargs | {"device": torch.device("cpu")}
    host_args, host_kwargs = map_tensors(host_of, (args, kwargs))
    with private.without_view_tracking():
        result = op(*host_args, **host_kwargs)
    if now.listener and not op.is_view:
        _report_exact(now, op, args, kwargs)
    if leaves:
        return result
    if private.writes(op):
        return _written_tensors(result, tensors_in((args, kwargs)))
    return map_tensors(NpuTensor, result)


def _report_exact(now: Session, op: private.Op, args: Arguments, kwargs: Keywords) -> None:
    """An op that only copies has no row in the chip's tables."""
    functional = functional_form(op) if private.writes(op) else op
    if functional in MOVES and private.base_name(op) not in _COPIES:
        outputs = private.out_names(op)
        _report(now, functional, MOVES[functional], args, _without(kwargs, outputs))


def _written_tensors(result: Any, given: Sequence[torch.Tensor]) -> Any:
    """An op that writes returns its own operands, whose layouts it may have changed."""
    owners = {id(x.host): x for x in given if isinstance(x, NpuTensor)}

    def owner_of(host: torch.Tensor) -> torch.Tensor:
        owner = owners.get(id(host))
        if owner is None:
            return NpuTensor(host)
        layout = (owner.shape, owner.stride(), owner.storage_offset())
        if layout != (host.shape, host.stride(), host.storage_offset()):
            owner.become(NpuTensor(host))
        return owner

    return map_tensors(owner_of, result)


def _without(kwargs: Keywords, names: Sequence[str]) -> Keywords:
    return {name: value for name, value in kwargs.items() if name not in names}


def _through_functional_form(op: private.Op, args: Arguments, kwargs: Keywords) -> Any:
    functional = functional_form(op)
    if functional is None:
        raise _unmodelled(op, tensors_in(args))
    names = private.out_names(op)
    targets = tensors_in([kwargs[name] for name in names] if names else args[0])
    options = _without(kwargs, names)
    if names and "dtype" in dict(private.parameters(functional)) and options.get("dtype") is None:
        options["dtype"] = targets[0].dtype
    results = tensors_in(dispatch(functional, args, options))
    changes_layout = torch.Tag.inplace_view in op.tags
    for target, result in zip(targets, results):
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to {target.dtype}")
        if changes_layout or (names and target.shape != result.shape):
            target.become(result.to(target.dtype))
        elif target.shape != result.shape:
            raise RuntimeError(f"output with shape {target.shape} doesn't match {result.shape}")
        else:
            dispatch(aten.copy_.default, (target, result), {})
    if not names and isinstance(args[0], list | tuple):
        return None
    return targets[0] if len(targets) == 1 else targets


def _decomposed(op: private.Op, args: Arguments, kwargs: Keywords, tensors: Arguments) -> Any:
    """A decomposition can lead back to its own op. It then takes its next one, or has none."""
    outer = _decomposing.ops
    ways = private.decompositions(op)[outer.count(op) :]
    _decomposing.ops = (*outer, op)
    try:
        for way in ways:
            result = way(*args, **kwargs)
            if result is not NotImplemented:
                return result
    finally:
        _decomposing.ops = outer
    raise _unmodelled(outer[0] if outer else op, tensors)


def _unmodelled(op: private.Op, tensors: Arguments) -> UnmodelledOpError:
    operands = ", ".join(str(arrays.spec_of(x)) for x in tensors) or "no tensors"
    return UnmodelledOpError(
        f"jnpu has no rule for {op} of {operands}, and will not pass off the host's bits as the "
        "chip's. Compute it on the CPU with .cpu() or, for emulate and audit, pass "
        f"host=[{private.base_name(op).strip('_')!r}]."
    )
