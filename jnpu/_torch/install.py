"""Makes the emulated chip this process's "npu" device, and `torch_npu` importable."""

import dataclasses
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import torch

from .. import npu
from .._chips.device import Device
from .._dispatch.settings import Settings
from .._errors import ArgumentError, UnmodelledOpError
from . import backend, card, private, session, transfer, vendor
from .sampling import NpuGenerator
from .session import Session, Target, target_of
from .tensor import NPU


class _GeneratorType(type(private.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, private.Generator)


class Generator(private.Generator, metaclass=_GeneratorType):
    """Replaces `torch.Generator`, which cannot make one for a device that is written in Python."""

    def __new__(cls, device: Any = "cpu") -> Any:
        on_card = torch.device(transfer.redirected(device)).type == NPU
        return NpuGenerator() if on_card else private.Generator(device)


def _unmodelled(module: str) -> Callable[[str], Any]:
    """`from torch_npu import npu_something` works, and calling it says that it is not modelled."""

    def attribute(name: str) -> Any:
        if not name.startswith("npu_"):
            raise AttributeError(f"jnpu's {module} has no attribute {name!r}")

        def refuse(*_: Any, **__: Any) -> None:
            raise UnmodelledOpError(f"jnpu does not model {module}.{name}.")

        return refuse

    return attribute


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves `torch_npu` from memory, so that no package of that name is ever on disk."""

    TRANSFER = "torch_npu.contrib.transfer_to_npu"

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name in ("torch_npu", "torch_npu.contrib", self.TRANSFER):
            return importlib.machinery.ModuleSpec(name, self, is_package=name != self.TRANSFER)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ == self.TRANSFER:
            transfer.redirect_cuda()
        elif module.__name__ == "torch_npu":
            version = torch.__version__.partition("+")[0]
            vars(module).update(npu=card.module(), __version__=version)
            vars(module).update(vendor.FUNCTIONS, **vendor.TYPE_NUMBERS)
            vars(module).update(__getattr__=_unmodelled("torch_npu"))
            sys.modules["torch_npu.npu"] = card.module()
            sys.modules["torch_npu.npu.amp"] = card.module().amp


@functools.cache
def _take_over() -> None:
    if "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu"):
        raise ArgumentError("A real torch_npu is installed here, and jnpu cannot run beside it.")
    backend.register()
    # Every op waits for its result, and waking a thread for it takes longer than most ops do.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    sys.meta_path.insert(0, _Finder())
    sys.modules["torch.npu.amp"] = card.module().amp
    torch.Generator = Generator
    npu.share_switch(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms)


def _target(chip: Device, level: int, hf32: bool, conv_hf32: bool, compatible: bool) -> Target:
    can_round = chip.soc.cube.hf32_bits > 0 and chip.precision != "force_fp16"
    flags: dict[str, Any] = {"hf32": hf32 and can_round, "conv_hf32": conv_hf32 and can_round}
    device = dataclasses.replace(chip, level=level, **flags)
    return target_of(Settings.of(device), compatible)


def install(chip: Device, run: tuple[int, int]) -> None:
    """The chip's level and HF32 flags come from the switches, at each op."""
    _take_over()
    card.matmul.allow_hf32 = chip.hf32
    card.conv.allow_hf32 = chip.conv_hf32 is not False

    target_for = functools.cache(functools.partial(_target, chip))

    def target(scope: str) -> Target:
        flags = card.matmul.allow_hf32, card.conv.allow_hf32, npu.are_compatible_impl_enabled()
        return target_for(npu.level_now(), *flags)

    session.install(Session(target, run))
    # On this thread a backward pass sees the user's own lines, and its launches keep one order.
    torch.autograd.set_multithreading_enabled(False)
