"""torch_npu's deterministic switches, for code that is used to them.

This is jnpu's only mutable state, and no op reads it. `device` takes a snapshot as an immutable
`Device`, so a jitted function can never hold a stale level. Every function is thread-safe.
"""

import dataclasses
import os
import threading
import warnings
from typing import Any

from ._chips.device import Device
from ._chips.soc import Soc
from ._errors import ArgumentError, Error, whole_number

__all__ = [
    "LevelError",
    "are_compatible_impl_enabled",
    "are_deterministic_algorithms_enabled",
    "device",
    "set_deterministic_level",
    "use_compatible_impl",
    "use_deterministic_algorithms",
]


class LevelError(Error, RuntimeError):
    """The level is above 3. torch_npu raises a `RuntimeError` for that too."""


@dataclasses.dataclass
class _Switches:
    level: int = 0
    deterministic: bool = False
    compatible: bool = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"

    @property
    def effective_level(self) -> int:
        return max(self.level, 1) if self.deterministic else 0


_switches, _lock = _Switches(), threading.Lock()


def _checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name}={value!r} must be True or False.")
    return value


def set_deterministic_level(level: int) -> None:
    """Sets the level, and switches deterministic algorithms to match, with torch_npu's warning."""
    if whole_number("level", level, least=0) > 3:
        raise LevelError(f"level={level} is not defined. Use 0/1/2/3.")
    with _lock:
        conflict = _switches.deterministic != (level > 0)
        _switches.level, _switches.deterministic = int(level), bool(level > 0)
    if conflict:
        was, now = ("off", "on") if level else ("on", "off")
        warnings.warn(
            f"Level {level} conflicts with deterministic algorithms being {was}; "
            f"they are now {now}.",
            stacklevel=2,
        )
    warnings.warn(
        "The level now decides determinism: do not call use_deterministic_algorithms as well.",
        stacklevel=2,
    )


def _get_deterministic_level() -> int:
    """The level at which ops would run. As in torch_npu, reading it also stores it."""
    with _lock:
        _switches.level = _switches.effective_level
        return _switches.level


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """torch's switch. While it is off the level is 0; while it is on, at least 1.

    `warn_only` has no effect.
    """
    with _lock:
        _switches.deterministic = _checked_flag("mode", mode)


def are_deterministic_algorithms_enabled() -> bool:
    with _lock:
        return _switches.deterministic


def use_compatible_impl(is_enable: bool) -> None:
    """Stores torch_npu's flag. It changes nothing that jnpu models."""
    with _lock:
        _switches.compatible = _checked_flag("is_enable", is_enable)


def are_compatible_impl_enabled() -> bool:
    with _lock:
        return _switches.compatible


def device(soc: str | Soc, **options: Any) -> Device:
    """A `Device` at the level that the switches give now. Later changes do not affect it."""
    with _lock:
        level = _switches.effective_level
    return Device(soc, level, **options)
