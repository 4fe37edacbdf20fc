"""One jitted program for each function and settings, so that a new key traces nothing.

Like `jax.jit`, the cache keeps no function alive, and so none of the weights that one closes over.
"""

import collections
import contextlib
import dataclasses
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from .._walk.trace import Skeleton

_MOST_PROGRAMS = 64
_UNCHANGING = (types.FunctionType, types.NoneType, type, jax.stages.Wrapped)

Build = Callable[[Callable[[], Skeleton]], Callable[..., Any]]
"""Makes the program, given a way to get its call whenever it has to trace."""

_programs: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()
_lock = threading.RLock()


class _Weak(weakref.ref[Any]):
    """A leaf that is held weakly, told apart from a leaf that is itself a weak reference."""


def _compares_by_identity(leaf: Any) -> bool:
    return type(leaf).__hash__ is object.__hash__


def _weakly(leaf: Any) -> Any:
    """A leaf that compares by value is kept: the next call may bring an equal one."""
    if _compares_by_identity(leaf):
        with contextlib.suppress(TypeError):  # Some objects cannot be referred to weakly.
            return _Weak(leaf)
    return leaf


def _forget(key: Hashable) -> None:
    with _lock:
        _programs.pop(key, None)


def cached_program(
    call: Skeleton, options: Hashable, owner: object, build: Build
) -> Callable[..., Any]:
    """The program for `call` and `options`.

    An object can change while it still compares equal. A call that holds one is cached for its
    `owner` only, so that a new `emulate` sees the change, as a new `jit` would.
    """
    held = tuple(map(_weakly, call.leaves))
    identities = tuple(
        weak if isinstance(weak, _Weak) else identity
        for weak, identity in zip(held, call.identities)
    )
    # Unlike `isinstance`, `issubclass` remembers its answer for a protocol.
    can_change = any(
        _compares_by_identity(leaf) and not issubclass(type(leaf), _UNCHANGING)
        for leaf in call.leaves
    )
    weak_owner = _Weak(owner) if can_change else None
    key = call.treedef, identities, options, weak_owner
    with _lock:
        if key in _programs:
            _programs.move_to_end(key)
            return _programs[key]
        without_leaves = dataclasses.replace(call, identities=(), leaves=())

        def current_call() -> Skeleton:
            leaves = tuple(leaf() if isinstance(leaf, _Weak) else leaf for leaf in held)
            return dataclasses.replace(without_leaves, leaves=leaves)

        program = _programs[key] = build(current_call)
        # These references live as long as the program does, and end it when their object goes.
        vars(current_call)["watchers"] = [
            weakref.ref(weak(), lambda _: _forget(key))
            for weak in (*held, weak_owner)
            if isinstance(weak, _Weak)
        ]
        if len(_programs) > _MOST_PROGRAMS:
            _programs.popitem(last=False)
        return program
