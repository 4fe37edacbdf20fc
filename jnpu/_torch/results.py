"""What a PyTorch function gives back, and what it leaves in its modules."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .tensor import NpuTensor


def _is_cache(value: Any) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def converted(
    value: Any, convert: Callable[[torch.Tensor], Any], outer: tuple[int, ...] = ()
) -> Any:
    """A tree of converted tensors. Objects become dicts, and transformers' caches are dropped."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if _is_cache(value) or id(value) in outer or isinstance(value, torch.nn.Module):
        return None
    inside = (*outer, id(value))
    if isinstance(value, list | tuple):
        items = [converted(item, convert, inside) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        fields = value
    elif callable(value):
        return value
    else:
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        fields = getattr(value, "__dict__", {}) | slots
        if not fields:
            return value
    kept = {name: item for name, item in fields.items() if not _is_cache(item)}
    return {name: converted(item, convert, inside) for name, item in kept.items()}


def _on_host(value: Any) -> Any:
    if type(value) in (list, tuple) and any(isinstance(item, NpuTensor) for item in value):
        return type(value)(map(_on_host, value))
    return value.host if isinstance(value, NpuTensor) else value


@contextlib.contextmanager
def tidying_modules(keeps_changes: bool) -> Iterator[None]:
    """A module may store what it computes, as a rotary table. That must not stay on the device.

    A trace's changes are undone. Otherwise they are kept, as CPU tensors.
    """
    before: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def remember(module: torch.nn.Module, _: Any) -> None:
        for table in (vars(module), vars(module)["_buffers"]):
            before.setdefault(id(table), (table, dict(table)))

    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(remember):
            yield
    finally:
        for table, old in before.values():
            changed = [
                name for name, new in table.items() if name not in old or new is not old[name]
            ]
            for name in changed:
                if keeps_changes:
                    table[name] = _on_host(table[name])
                elif name in old:
                    table[name] = old[name]
                else:
                    del table[name]
