"""`jnpu.from_torch`: a PyTorch module as a JAX function, through torchax."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ._dtypes import as_dtype
from ._errors import ArgumentError, MissingExtraError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TorchFunction:
    """Called like the module, on JAX arrays. It is a pytree whose leaves are the weights."""

    weights: dict[str, Any]
    module: Any = dataclasses.field(metadata={"static": True})

    @property
    def __name__(self) -> str:
        return type(self.module).__name__

    def __repr__(self) -> str:
        return f"from_torch({self.__name__})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import torch
        import torchax
        from torch.utils import _pytree

        environment = torchax.default_env()
        weights, args, kwargs = environment.j2t_iso(
            jax.tree.map(_on_device, (self.weights, args, kwargs))
        )
        with environment, torch.no_grad():
            result = torch.func.functional_call(self.module, weights, args, kwargs)
        # Output classes are pytrees to torch but not to JAX, and caches are pytrees to neither.
        if isinstance(result, dict):
            result = {
                name: value
                for name, value in result.items()
                if all(map(torch.is_tensor, _pytree.tree_leaves(value)))
            }
        return environment.t2j_iso(result)


def _on_device(leaf: Any) -> Any:
    return jnp.asarray(leaf) if hasattr(leaf, "__array__") else leaf


def from_torch(module: Any) -> TorchFunction:
    """Wraps a `torch.nn.Module` for `audit`, `routes` and `emulate`. Needs the `torch` extra.

    Findings name the module's own lines. A module built under `torch.device("meta")` has shapes
    but no
    weights, which is enough for an audit. torchax breaks each torch op into JAX primitives, so the
    result has neither torch's bits nor the fused kernels of torch_npu. Call `module.eval()` first.
    """
    try:
        import torch
        import torchax  # noqa: F401
    except ImportError as error:
        raise MissingExtraError(
            f'from_torch needs the torch extra: pip install ".[torch]" ({error}).'
        ) from None
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")

    def convert(tensor: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(as_dtype(str(tensor.dtype).removeprefix("torch.")))
        if tensor.is_meta:
            return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)
        values = tensor.detach().cpu()
        return jnp.asarray(
            (values.float() if values.dtype == torch.bfloat16 else values).numpy(), dtype
        )

    named = (*module.named_parameters(), *module.named_buffers())
    return TorchFunction({name: convert(tensor) for name, tensor in named}, module)
