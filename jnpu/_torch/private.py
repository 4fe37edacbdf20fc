"""Every private API of PyTorch that jnpu uses. tests/test_torch_device.py exercises each."""

import contextlib
import os
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import _decomp, _utils
from torch.utils import _pytree, backend_registration

Op = Any
"""One overload of an operator, such as `aten.add.Tensor`."""

DEVICE_KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"
AUTOCAST_KEY = "AutocastPrivateUse1"

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1

Generator: TypeAlias = torch._C.Generator
"""PyTorch's own, even once `torch.Generator` is replaced."""

no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
rebuild_parameter = _utils._rebuild_parameter
rebuild_on_device = _utils._rebuild_device_tensor_from_cpu_tensor
attention_in_steps = torch.ops.aten._scaled_dot_product_attention_math.default


class _Guard(torch._C._acc.DeviceGuard):
    """Keeps an error in a backward pass from aborting the process.

    While C++ unwinds, its destructors call `type_` with Python's error still set. That call would
    fail, which is fatal there. So the error is taken here, and raised again after the pass.
    """

    taken = threading.local()

    def type_(self) -> Any:
        try:
            os.getpid()  # Any function written in C notices a pending error.
        except SystemError as noticed:
            self.taken.error = noticed.__cause__
        return _DEVICE_TYPE


def _raising_taken_errors(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except SystemError:
            error = vars(_Guard.taken).pop("error", None)
            if error is None:
                raise
        raise error

    return run


def register_backend(module: types.ModuleType) -> None:
    """Makes "npu" a device, with `module` as `torch.npu`. Works once in a process."""
    backend_registration._setup_privateuseone_for_python_backend("npu", module, None, _Guard())
    torch.autograd._engine_run_backward = _raising_taken_errors(torch.autograd._engine_run_backward)


def other_backend() -> str | None:
    """The name of the package that has taken PyTorch's one slot for a custom device."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def wrapper(cls: type, host: torch.Tensor, device: torch.device) -> Any:
    """A tensor without storage, laid out as `host` is."""
    return torch.Tensor._make_wrapper_subclass(
        cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
    )


def set_layout(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a wrapper the shape and the dtype of another, and keeps its identity."""
    with without_torch_function():
        torch._C.TensorBase.data.__set__(tensor, like)


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch._C.TensorBase.data.__get__(tensor)


def wrap_tensor_rebuilding(wrap: Callable[[Any], Any]) -> None:
    """Every tensor that `torch.load` makes from a storage goes through this one function."""
    _utils._rebuild_tensor = wrap(_utils._rebuild_tensor)


def reattach_hooks(tensor: torch.Tensor) -> None:
    """After a swap, the Python object still holds its hooks, but autograd does not know of them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


def sets_data(function: Any) -> bool:
    """Whether this is `tensor.data = ...`."""
    descriptor = getattr(function, "__self__", None)
    return descriptor is torch._C.TensorBase.data and function.__name__ == "__set__"


def identity(generator: torch.Generator) -> int:
    return generator._cdata


def base_name(op: Op) -> str:
    """ "add" for `aten.add.Tensor` and for `aten.add_.Scalar`."""
    name = op.overloadpacket.__name__
    return name if name.startswith("__") else name.removesuffix("_")


def writes(op: Op) -> bool:
    return op._schema.is_mutable


def parameters(op: Op) -> list[tuple[str, str]]:
    """The names and types of an op's inputs."""
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


def out_names(op: Op) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_out]


def defaults(op: Op) -> dict[str, Any]:
    given = op._schema.arguments
    return {each.name: each.default_value for each in given if each.has_default_value()}


def _composite(op: Op, key: str) -> Callable[..., Any] | None:
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return lambda *args, **kwargs: op._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)


def implicit_composite(op: Op) -> Callable[..., Any] | None:
    """The ops of which autograd takes `op` to consist. Only under inference_mode does it arrive."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    return _composite(op, "CompositeImplicitAutograd")


def decompositions(op: Op) -> list[Callable[..., Any]]:
    """PyTorch's own ways to write `op` in other ops: in Python, and then in C++."""
    found = [_decomp.decomposition_table.get(op), _composite(op, "CompositeExplicitAutograd")]
    return [each for each in found if each is not None]


def newest_autograd_node() -> int:
    """The number of the node that autograd made for the op that is running."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    """In a backward pass, the number of the node that is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor and to its views."""
    return 0 if tensor.is_inference() else int(tensor._version)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turns autograd on again below the dispatcher's own keys for it."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield
