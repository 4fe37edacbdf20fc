"""Runs a JAX or a PyTorch function under a watcher."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _from_torch
from .._chips.device import Device
from .._dispatch.settings import PrimitiveOrName, Settings
from .._dispatch.site import Rule
from .._errors import ArgumentError
from .._source import located
from ..ops._call import Key, run_key
from .executed import Watcher
from .stepping import watch_jax


def watch(
    watcher: Watcher,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    device: Device | None,
    key: Key | None,
    levels: Mapping[str, int] | None,
    host: Iterable[PrimitiveOrName],
    rules: Mapping[PrimitiveOrName, Rule] | None,
) -> Any:
    """What `fn` returns. Without a device, the arithmetic is the host's own."""
    if device is None and (levels or host or rules or key is not None):
        raise ArgumentError("key, levels, host and rules are about a chip, but device is None.")
    settings = None if device is None else Settings.of(device, levels, host, rules)
    words = run_key(key)
    kwargs = dict(kwargs or {})
    with located():
        if function := _from_torch.torch_function(fn):
            return _from_torch.watched(function, args, kwargs, settings, words, watcher)
        _from_torch.refuse_torch_tensors((args, kwargs))
        return watch_jax(fn, args, kwargs, settings, words, watcher)
