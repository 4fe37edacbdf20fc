"""The ways in for PyTorch models. This file does not import torch until one of them is used."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ._chips.device import Device
from ._dispatch.settings import Settings
from ._errors import ArgumentError, MissingExtraError, whole_number
from ._source import located


def torch_side(name: str) -> Any:
    """A module of `jnpu._torch`."""
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise MissingExtraError(
            f'This needs the torch extra: pip install ".[torch]" ({error}).'
        ) from None
    return importlib.import_module(f"._torch.{name}", __package__)


@dataclasses.dataclass(frozen=True, repr=False)
class TorchFunction:
    """Marks a function as PyTorch's. Called by itself, it runs on the CPU."""

    function: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __repr__(self) -> str:
        return f"from_torch({self.__name__})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_tracers(args, kwargs)
        return torch_side("functions").run_on_host(self.function, args, kwargs)


def _refuse_tracers(*inputs: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
        with located():
            raise ArgumentError(
                "A PyTorch model cannot be called under a JAX transformation. Write the whole "
                "function in PyTorch, and give it to from_torch; for gradients, use backward()."
            )


def torch_function(fn: Any) -> Callable[..., Any] | None:
    """The module or function inside `fn`, if it is PyTorch's."""
    if isinstance(fn, TorchFunction):
        return fn.function
    torch = sys.modules.get("torch")
    return fn if torch and isinstance(fn, torch.nn.Module) else None


def refuse_torch_tensors(inputs: Any) -> None:
    """A JAX function would compute with them on the host."""
    torch = sys.modules.get("torch")
    if torch and any(isinstance(leaf, torch.Tensor) for leaf in jax.tree.leaves(inputs)):
        raise ArgumentError(
            "An argument is a torch tensor. Wrap a PyTorch function in jnpu.from_torch, or give a "
            "JAX function NumPy or JAX arrays."
        )


def _as_torch_npu_sets_it(settings: Settings) -> Settings:
    """Where the cube has no float32, torch_npu lets those matmuls run in float16."""
    device = settings.device
    if not device.soc.torch.lowers_float32 or device.precision is not None:
        return settings
    return dataclasses.replace(settings, device=dataclasses.replace(device, allow_fp16=True))


def emulated(function: Callable[..., Any], settings: Settings, key: Any) -> Callable[..., Any]:
    settings = _as_torch_npu_sets_it(settings)

    def on_the_chip(*args: Any, **kwargs: Any) -> Any:
        _refuse_tracers(args, kwargs, key)
        with located():
            return torch_side("functions").run_on_chip(function, settings, _run(key), args, kwargs)

    return on_the_chip


def _run(key: Any) -> tuple[int, ...] | None:
    return None if key is None else tuple(np.asarray(key).tolist())


def watched(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    settings: Settings | None,
    key: Any,
    watcher: Any,
) -> Any:
    """Without settings, the host computes. Its ops are then cut as on the 950."""
    _refuse_tracers(args, kwargs, key)
    watching = torch_side("watching").Watching(watcher, on_host=settings is None)
    settings = _as_torch_npu_sets_it(settings or Settings.of(Device("ascend950", level=3)))
    return torch_side("functions").run_on_chip(
        function, settings, _run(key), args, kwargs, watching
    )


class Traceable(NamedTuple):
    """A call in the form that the analyses trace."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings


@contextlib.contextmanager
def as_traceable(call: Traceable, along_length: bool = False) -> Iterator[Traceable]:
    """A JAX call stays as it is. A PyTorch one is traced with true 64-bit types."""
    function = torch_function(call.fn)
    if function is None:
        refuse_torch_tensors((call.args, call.kwargs))
        yield call
        return
    settings = _as_torch_npu_sets_it(call.settings)
    traceable = torch_side("functions").Traceable(
        function, settings, call.args, call.kwargs, unpadded=along_length
    )
    args, kwargs = traceable.inputs
    settings = dataclasses.replace(settings, ops_are_rules=True)
    with jax.enable_x64(True):
        yield Traceable(traceable, args, kwargs, settings)


def from_torch(module_or_function: Callable[..., Any]) -> TorchFunction:
    """Marks a PyTorch function for `audit`, `emulate` and the like. They also take a bare module.

    It runs as on the "npu" device, under `no_grad`. Every tensor that it uses counts as being
    there, so weights can stay on the CPU or, for `audit` and `routes`, on the meta device. Needs
    the `torch` extra.

    Args:
        module_or_function: takes and gives tensors. `emulate` converts them from and to JAX arrays.

    Example:
        >>> import jnpu, torch
        >>> centred = jnpu.from_torch(lambda x: x - x.mean(0))
        >>> jnpu.audit(centred, torch.ones(4, 8), device=jnpu.Device("950", level=3)).ok
        False
    """
    torch_side("private")
    if not callable(module_or_function):
        kind = type(module_or_function).__name__
        raise ArgumentError(f"from_torch takes a torch.nn.Module or a function, not {kind}.")
    return TorchFunction(torch_function(module_or_function) or module_or_function)


def tensor_parallel(model: Any, ranks: int, plan: Mapping[str, str] | None = None) -> Any:
    """A module that computes, in one process, what `model` would on so many ranks.

    A "colwise" layer's outputs are shared among the ranks. A "rowwise" layer's K is: each rank
    rounds its part, and the chip's all-reduce adds those.

    Args:
        model: a `torch.nn.Module`. It is not changed, and the result shares its weights.
        ranks: how many.
        plan: a style for each pattern of module paths, such as `{"*.down_proj": "rowwise"}`. By
            default the model's own Hugging Face `tp_plan`.

    Example:
        >>> import jnpu, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 2))
        >>> jnpu.tensor_parallel(model, 4, {"0": "rowwise"})[0]
        RowParallelLinear(in_features=8, out_features=2, bias=True, ranks=4)
    """
    return torch_side("parallel").tensor_parallel(
        model, whole_number("ranks", ranks, least=1), plan
    )
