"""The state in which ops on the "npu" device run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._chips.device import Device
from .._dispatch.launch import Launch
from .._dispatch.settings import Settings
from .._dtypes import U32
from .._errors import ArgumentError
from .resident import Resident

if TYPE_CHECKING:
    from .tracing import Tracing
    from .watching import Watching


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """All that decides what a rule computes, apart from its arguments.

    Every op hashes one, so they are compared by identity. `target_of` makes one of each kind.

    Attributes:
        compatible: whether torch_npu's compatible implementations are on.
    """

    settings: Settings
    compatible: bool = False

    @property
    def device(self) -> Device:
        return self.settings.device


@functools.lru_cache(maxsize=1024)
def target_of(settings: Settings, compatible: bool = False) -> Target:
    return Target(
        dataclasses.replace(settings, levels=(), host=frozenset(), ops_are_rules=True), compatible
    )


Listener = Callable[[Sequence[Launch]], None]


@dataclasses.dataclass
class Session:
    """The installed device, or one call of a function from `from_torch`.

    Attributes:
        target: gives that of an op in a module with this path.
        run: two words that name the run, or None if it has no name.
        adopts: whether CPU tensors count as being on the device.
        host: the ops that the user leaves to the host, each with whether it has been met.
        scope: the path of the module that is running, if modules are being followed.
    """

    target: Callable[[str], Target]
    run: tuple[int, int] | None = None
    adopts: bool = False
    tracing: Tracing | None = None
    listener: Listener | None = None
    watching: Watching | None = None
    scope: str = ""
    races_run: int = 0
    host: dict[str, bool] = dataclasses.field(default_factory=dict)
    resident: Resident = dataclasses.field(default_factory=Resident)
    _follows_modules: bool = False

    def hosted_as(self, op_name: str) -> str | None:
        """The entry of `host` that names this op, or its family as "fft" does "_fft_r2c"."""
        for name in self.host:
            if f"_{name}_" in f"_{op_name}_":
                self.host[name] = True
                return name
        return None

    def next_key(self) -> np.ndarray:
        """Each racing launch takes its own."""
        assert self.run is not None
        self.races_run += 1
        return np.random.SeedSequence([*self.run, self.races_run]).generate_state(2, U32)

    @contextlib.contextmanager
    def unheard(self) -> Iterator[None]:
        """For steps that are jnpu's way to get a result, and that a card would not launch."""
        listener, watching = self.listener, self.watching
        self.listener = self.watching = None
        try:
            yield
        finally:
            self.listener, self.watching = listener, watching

    @contextlib.contextmanager
    def following_modules(self, seen: set[str] | None = None) -> Iterator[None]:
        """Keeps `scope` up to date. Paths start at the outermost module that is called."""
        if self._follows_modules:
            yield
            return
        paths: dict[int, str] = {}
        outer_scopes: list[str] = []
        thread = threading.get_ident()

        def enter(module: torch.nn.Module, _: Any) -> None:
            if threading.get_ident() != thread:
                return
            if id(module) not in paths:
                named = module.named_modules(prefix=self.scope)
                paths.update((id(inner), path) for path, inner in named)
            outer_scopes.append(self.scope)
            self.scope = paths[id(module)]
            if seen is not None:
                seen.add(self.scope)

        def leave(*_: Any) -> None:
            if threading.get_ident() == thread and outer_scopes:
                self.scope = outer_scopes.pop()

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
        ):
            self._follows_modules = True
            try:
                yield
            finally:
                self._follows_modules = False


class _Sessions(threading.local):
    installed: Session | None = None
    """Set on the class, for all threads."""

    entered: Session | None = None


sessions = _Sessions()


def install(session: Session) -> None:
    _Sessions.installed = session


def current() -> Session:
    session = sessions.entered or sessions.installed
    if session is None:
        raise ArgumentError('The "npu" device has no chip. Call jnpu.npu.install(soc) first.')
    return session


@contextlib.contextmanager
def entered(session: Session) -> Iterator[None]:
    outer = sessions.entered
    sessions.entered = session
    try:
        yield
    finally:
        sessions.entered = outer
