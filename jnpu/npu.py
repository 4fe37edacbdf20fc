"""The emulated card of a PyTorch script, and torch_npu's deterministic switches.

No op of `jnpu.ops` reads these. `device` takes a snapshot as an immutable `Device`, so a jitted
function can never hold a stale level. The switches are thread-safe.
"""

import dataclasses
import os
import secrets
import threading
import warnings
from collections.abc import Callable
from typing import Any

from ._chips.device import Device, checked_level
from ._chips.files import get_soc
from ._chips.soc import Soc
from ._errors import ArgumentError, Error, whole_number
from ._from_torch import torch_side

SWITCHES = (
    "are_compatible_impl_enabled",
    "are_deterministic_algorithms_enabled",
    "set_deterministic_level",
    "use_compatible_impl",
    "use_deterministic_algorithms",
    "_get_deterministic_level",
)
"""Those that `torch.npu` has too."""

__all__ = [
    "LevelError",
    "are_compatible_impl_enabled",
    "are_deterministic_algorithms_enabled",
    "device",
    "install",
    "key",
    "set_deterministic_level",
    "use_compatible_impl",
    "use_deterministic_algorithms",
]


class LevelError(Error, RuntimeError):
    """The level is above 3. torch_npu raises a `RuntimeError` for that too."""


class _Flag:
    def __init__(self) -> None:
        self._on = False
        self.get: Callable[[], bool] = lambda: self._on
        self.set: Callable[[bool], None] = lambda on: setattr(self, "_on", on)


@dataclasses.dataclass
class _Switches:
    level: int = 0
    deterministic: _Flag = dataclasses.field(default_factory=_Flag)
    compatible: bool = os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
    key: int | None = None


_switches = _Switches()
_lock = threading.RLock()


def share_switch(get: Callable[[], bool], set_: Callable[[bool], None]) -> None:
    """From now on, "deterministic algorithms" is PyTorch's own switch."""
    with _lock:
        flag = _switches.deterministic
        if flag.get():
            set_(True)
        flag.get = get
        flag.set = set_


def level_now() -> int:
    """While deterministic algorithms are off the level is 0; while they are on, at least 1."""
    with _lock:
        return max(_switches.level, 1) if _switches.deterministic.get() else 0


def _checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name}={value!r} must be True or False.")
    return value


def _set_level(level: int) -> None:
    with _lock:
        _switches.level = level
        _switches.deterministic.set(level > 0)


def install(
    soc: str | Soc, key: int | None = None, *, level: int | None = None, **options: Any
) -> None:
    """Makes `"npu"` a PyTorch device, and `torch_npu` importable. Call it again to change the chip.

    Args:
        soc: a chip name or a `Soc`.
        key: names the run, from which each racing launch takes its order of arrival. By default it
            is random, as on a card; `jnpu.npu.key()` tells it.
        level: sets the switches. By default they stay as they are, which at first is level 0.
        options: further options of `Device`. The defaults are torch_npu's: HF32 for convolutions
            only, and float16 where the cube has no float32.

    Example:
        >>> import jnpu, torch
        >>> jnpu.npu.install("Ascend910B3")
        >>> torch.ones(2, device="npu") / 3
        tensor([0.3333, 0.3333], device='npu:0')
    """
    chip = get_soc(soc)
    if chip.torch.lowers_float32 and "precision" not in options:
        options.setdefault("allow_fp16", True)
    card = Device(chip, **options)
    level = None if level is None else checked_level(level, chip)
    run = secrets.randbits(32) if key is None else whole_number("key", key)
    torch_side("install").install(card, divmod(run % 2**64, 2**32))
    _switches.key = run
    if level is not None:
        _set_level(level)


def key() -> int | None:
    """The name of this process's run, which `install(soc, key=...)` replays. None before that.

    Example:
        >>> import jnpu
        >>> jnpu.npu.install("Ascend910B3", key=7)
        >>> jnpu.npu.key()
        7
    """
    return _switches.key


def set_deterministic_level(level: int) -> None:
    """Sets the level, and switches deterministic algorithms to match, with torch_npu's warnings.

    Args:
        level: 0 to 3.

    Example:
        >>> import jnpu, warnings
        >>> with warnings.catch_warnings(action="ignore"):
        ...     jnpu.npu.set_deterministic_level(0)
        >>> jnpu.npu.device("950").level
        0
    """
    if whole_number("level", level, least=0) > 3:
        raise LevelError(f"level={level} is not defined. Use 0/1/2/3.")
    with _lock:
        conflict = _switches.deterministic.get() != (level > 0)
        _set_level(int(level))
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
        _switches.level = level_now()
        return _switches.level


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """PyTorch's switch. While it is off the level is 0; while it is on, at least 1.

    Args:
        mode: on or off.
        warn_only: changes nothing, since every op that jnpu models has a deterministic form.

    Example:
        >>> import jnpu
        >>> jnpu.npu.use_deterministic_algorithms(False)
        >>> jnpu.npu.device("950").level
        0
    """
    with _lock:
        _switches.deterministic.set(_checked_flag("mode", mode))


def are_deterministic_algorithms_enabled() -> bool:
    """Whether `use_deterministic_algorithms` is on.

    Example:
        >>> import jnpu
        >>> jnpu.npu.use_deterministic_algorithms(False)
        >>> jnpu.npu.are_deterministic_algorithms_enabled()
        False
    """
    with _lock:
        return _switches.deterministic.get()


def use_compatible_impl(is_enable: bool) -> None:
    """torch_npu's flag. On the "npu" device it makes GELU honour `approximate` on every chip.

    Args:
        is_enable: on or off.

    Example:
        >>> import jnpu
        >>> jnpu.npu.use_compatible_impl(False)
    """
    _switches.compatible = _checked_flag("is_enable", is_enable)


def are_compatible_impl_enabled() -> bool:
    """Whether `use_compatible_impl` is on.

    Example:
        >>> import jnpu
        >>> jnpu.npu.use_compatible_impl(False)
        >>> jnpu.npu.are_compatible_impl_enabled()
        False
    """
    return _switches.compatible


def device(soc: str | Soc, **options: Any) -> Device:
    """A `Device` at the level that the switches give now. Later changes do not affect it.

    Args:
        soc, options: as for `Device`.

    Example:
        >>> import jnpu
        >>> jnpu.npu.device("950", hf32=True).hf32
        True
    """
    return Device(soc, level_now(), **options)
