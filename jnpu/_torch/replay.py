"""Runs one dumped call on the emulated chip, and holds the dumped result to the bound."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._chips.device import Device
from .._dispatch.settings import Settings
from .._dumps import msprobe, torch_files
from .._dumps.entries import UnreadableError, printable, reading
from .._dumps.replay import MOST_ELEMENTS_IN_A_CALL
from .._dumps.verdicts import ReplayedCall
from .._errors import Error
from . import arrays, backend, saved, session
from .dispatch import host_of, map_tensors, tensors_in
from .replay_bounds import Case, NotReplayableError, allowed
from .replay_calls import CALLS, Known
from .session import Session, Target, target_of
from .tensor import NPU, NpuTensor

Record = Callable[..., ReplayedCall]

_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_HALVES = (torch.float16, torch.bfloat16)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOTICEABLE = 0.05


def _tensor(call: msprobe.Call, entry: msprobe.Tensor) -> Tensor:
    if entry.dtype not in _DTYPES:
        raise NotReplayableError(f"{entry.dtype!r} is no dtype of PyTorch's")
    if entry.data_name is None:  # msprobe writes no file for an empty tensor.
        return torch.empty(entry.shape, dtype=_DTYPES[entry.dtype])
    path = call.file_of(entry)
    loaded = torch_files.load(path)
    with reading(path):
        values = saved.values_of(loaded)
        if values.size != entry.size:
            raise ValueError(f"its shape is {values.shape}, but the index says {entry.shape}")
    if loaded.is_complex():
        raise NotReplayableError("complex numbers are not replayed")
    return arrays.from_numpy(values.copy())


def _plain(entry: msprobe.Plain) -> Any:
    if entry.kind == "torch.dtype" and str(entry.value) in _DTYPES:
        return _DTYPES[entry.value]
    if entry.kind == "torch.Size" and isinstance(entry.value, list):
        return entry.value
    if isinstance(entry.value, int | float) or entry.kind == "str":
        return entry.value
    raise NotReplayableError(f"an argument of type {entry.kind!r} cannot be rebuilt")


def _rebuilt(call: msprobe.Call, node: Any) -> Any:
    if isinstance(node, msprobe.Tensor):
        return _tensor(call, node)
    if isinstance(node, msprobe.Plain):
        return _plain(node)
    if isinstance(node, dict):
        return {name: _rebuilt(call, child) for name, child in node.items()}
    return None if node is None else [_rebuilt(call, child) for child in node]


@functools.cache
def _target(device: Device, compatible: bool) -> Target:
    """As on a card, convolutions use HF32 unless that is switched off."""
    can_round = device.soc.cube.hf32_bits > 0 and device.precision != "force_fp16"
    conv_hf32 = can_round and device.conv_hf32 is not False
    return target_of(Settings.of(dataclasses.replace(device, conv_hf32=conv_hf32)), compatible)


def _on_chip(
    known: Known, target: Target, autocast: torch.dtype | None, args: Any, kwargs: Any
) -> list[Tensor]:
    backend.register()
    with (
        session.entered(Session(lambda scope: target, run=(0, 0), adopts=True)),
        torch.no_grad(),
        torch.autocast(NPU, autocast) if autocast else contextlib.nullcontext(),
    ):
        args, kwargs = map_tensors(NpuTensor, (args, kwargs))
        results = tensors_in(known.function(*args, **kwargs))
        return [host_of(result) for result in results[: known.results]]


def _dtypes(tensors: list[Tensor]) -> list[torch.dtype]:
    return [tensor.dtype for tensor in tensors]


def _case(call: msprobe.Call, known: Known, target: Target) -> Case:
    args = _rebuilt(call, call.sections["input"])
    kwargs = _rebuilt(call, call.sections.get("kwargs")) or {}
    leaves = [leaf for _, leaf in msprobe.leaves(call.sections["output"])]
    results = [leaf for leaf in leaves if isinstance(leaf, msprobe.Tensor)]
    dumped = [_tensor(call, result) for result in results[: known.results]]
    if not any(result.numel() for result in dumped):
        raise NotReplayableError("its results have no elements")
    known.check(*args, **kwargs)

    run = functools.partial(_on_chip, known, target, None)
    operands = tensors_in((args, kwargs))
    floats = {x.dtype for x in operands + dumped if x.is_floating_point()}
    halves = [dtype for dtype in _HALVES if dtype in floats]
    # A dump has the arguments from before autocast, so only the dtypes show that it was on.
    may_be_autocast = len(floats) > 1 and len(halves) == 1
    try:
        emulated = run(args, kwargs)
    except (Error, RuntimeError):
        if not may_be_autocast:
            raise
        emulated = []
    if may_be_autocast and _dtypes(emulated) != _dtypes(dumped):
        run = functools.partial(_on_chip, known, target, halves[0])
        emulated = run(args, kwargs)
    return Case(known.function, args, kwargs, emulated, dumped, run)


def _same_bits(x: Tensor, y: Tensor) -> Tensor:
    words = _WORDS[x.itemsize]
    return x.view(words) == y.view(words)


def _overflows_narrowly(case: Case, number: int, bound: Tensor) -> Tensor | bool:
    """Where the true value is so near the largest that rounding decides whether it overflows."""
    try:
        args, kwargs = map_tensors(
            lambda x: x.double() if x.is_floating_point() else x, (case.args, case.kwargs)
        )
        exact = tensors_in(case.function(*args, **kwargs))[number].double()
    except (Error, RuntimeError):  # A function that only the chip has.
        return False
    largest = torch.finfo(case.emulated[number].dtype).max
    return (exact.abs() - largest).abs() <= bound


def _shares(case: Case, number: int, bound: Tensor) -> Tensor:
    """Each element's difference over its bound. An infinite bound accepts anything, NaN too."""
    dumped = case.dumped[number]
    emulated = case.emulated[number]
    x = dumped.double()
    y = emulated.double()
    gap = (x - y).abs()
    if dumped.is_floating_point():
        agree = (x == y) | (x.isnan() & y.isnan())
        if (x.isinf() != y.isinf()).any():
            largest = torch.finfo(dumped.dtype).max
            capped = (x.clamp(-largest, largest) - y.clamp(-largest, largest)).abs()
            gap = torch.where(gap.isinf() & _overflows_narrowly(case, number, bound), capped, gap)
    else:
        agree = _same_bits(dumped, emulated)
        gap = gap.clamp(min=1)  # float64 would lose the difference of two large integers.
    shares = (gap / bound).nan_to_num(nan=math.inf, posinf=math.inf)
    return shares.masked_fill(agree | bound.isinf(), 0)


def _worst_element(case: Case, number: int, shares: Tensor, bound: Tensor) -> str:
    place = tuple(int(i) for i in torch.unravel_index(shares.argmax(), shares.shape))
    dumped = case.dumped[number][place].item()
    emulated = case.emulated[number][place].item()
    return (
        f"{int((shares > 1).sum()):,} of {shares.numel():,} elements of result {number} are beyond "
        f"the bound; at {list(place)} the dump has {dumped:.8g} and the chip {emulated:.8g}, "
        f"with a bound of {float(bound[place]):.3g}"
    )


def _verdict(case: Case, known: Known, record: Record) -> ReplayedCall:
    dumped_specs = [arrays.spec_of(x) for x in case.dumped]
    emulated_specs = [arrays.spec_of(x) for x in case.emulated]
    mismatch = f"the dump has {dumped_specs}, and the chip gives {emulated_specs}"
    if [spec.shape for spec in dumped_specs] != [spec.shape for spec in emulated_specs]:
        return record("wrong", mismatch, share_of_bound=math.inf)
    if dumped_specs != emulated_specs:
        return record("skipped", mismatch)

    count = sum(int((~_same_bits(x, y)).sum()) for x, y in zip(case.dumped, case.emulated))
    size = sum(x.numel() for x in case.dumped)
    record = functools.partial(record, dtype=str(dumped_specs[0].dtype), size=size, count=count)
    if count == 0:
        return record("equal")

    bounds = allowed(case, known.bound)
    largest = 0.0
    reason = f"{count:,} of {size:,} elements have other bits"
    for number, bound in enumerate(bounds):
        shares = _shares(case, number, bound)
        share = float(shares.max()) if shares.numel() else 0.0
        if share > max(largest, 1):
            reason = _worst_element(case, number, shares, bound)
        largest = max(largest, share)
    if largest > 1:
        return record("wrong", reason, share_of_bound=largest)
    first = case.emulated[0]
    if first.is_floating_point() and not (bounds[0] < _NOTICEABLE * first.double().abs()).any():
        reason += f"; the bound is over {_NOTICEABLE:.0%} of every value, so it shows little"
    return record("rounding", reason, share_of_bound=largest)


def _first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0].rstrip("."))


def judge(
    call: msprobe.Call, op: str, device: Device, compatible: bool, record: Record
) -> ReplayedCall:
    """`record` takes a verdict and the fields after it."""
    known = CALLS.get(op)
    if known is None:
        return record("skipped", f"{op} is not in the table of calls")
    target = _target(device, compatible)
    try:
        with torch.no_grad():
            case = _case(call, known, target)
            if sum(x.numel() for x in case.emulated) > MOST_ELEMENTS_IN_A_CALL:
                raise NotReplayableError("its results are past the limit of elements in a call")
            return _verdict(case, known, record)
    except UnreadableError:
        raise
    except (NotReplayableError, Error) as error:  # The second: what the chip or jnpu refuses.
        return record("skipped", _first_line(error))
    except Exception as error:  # Arguments from a file can raise anything.
        # A card gave a result for this call, so these cannot be the arguments that it had.
        reason = f"PyTorch refuses the dumped arguments: {_first_line(error)}."
        return record("skipped", reason, damaged=True)
