"""A chip together with its deterministic level and precision options."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import jax

from .._errors import ArgumentError
from .files import get_soc
from .options import level_from_options
from .soc import Soc

_HCCL_BY_LEVEL = ("false", "true", "strict", "strict")


def checked_level(level: Any, soc: Soc) -> int:
    if (
        isinstance(level, bool)
        or not isinstance(level, numbers.Integral)
        or int(level) not in range(4)
    ):
        raise ArgumentError(
            f"level={level!r} is not defined. Use 0 (off), 1 (run), 2 (position) or 3 (batch)."
        )
    if int(level) > soc.max_level:
        raise ArgumentError(
            f"{soc} does not support level={level}. Its highest level is {soc.max_level}."
        )
    return int(level)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Device:
    """An emulated chip at a deterministic level. Immutable and hashable; `jit` takes it as an argument.

    Args:
        soc: a chip name or a `Soc`.
        level: 0 promises nothing; 1, the same bits on every run; 2, also in every row; 3, also at
            every batch size.
        hf32: round the float32 operands of matmuls to HF32.
        conv_hf32: the same for convolutions. By default on where the chip has HF32 but no float32
            convolution.
        allow_fp16: convert float32 operands to float16 where the cube would refuse them.
        overflow: "ieee" or "saturate". By default the chip's own mode.
        hccl: `HCCL_DETERMINISTIC`: False, True or "strict". By default False at level 0, True at
            level 1 and "strict" above, which is jnpu's choice: torch_npu never selects "strict".
    """

    soc: Soc
    level: int
    hf32: bool
    conv_hf32: bool | None
    allow_fp16: bool
    overflow: str | None
    hccl: str | None

    def __init__(
        self,
        soc: str | Soc,
        level: int = 0,
        *,
        hf32: bool = False,
        conv_hf32: bool | None = None,
        allow_fp16: bool = False,
        overflow: str | None = None,
        hccl: bool | str | None = None,
    ) -> None:
        chip = get_soc(soc)
        vars(self).update(
            soc=chip,
            level=checked_level(level, chip),
            hf32=hf32,
            conv_hf32=conv_hf32,
            allow_fp16=allow_fp16,
            overflow=None if overflow is None else str(overflow).lower(),
            hccl=None if hccl is None else str(hccl).lower(),
        )
        for name, value in (
            ("hf32", hf32),
            ("conv_hf32", conv_hf32 or False),
            ("allow_fp16", allow_fp16),
        ):
            if not isinstance(value, bool):
                raise ArgumentError(f"{name}={value!r} must be True or False.")
        if (hf32 or conv_hf32) and not chip.cube.hf32_bits:
            raise ArgumentError(f"{chip} has no HF32. For float32 operands, use allow_fp16=True.")
        if self.overflow not in (None, *chip.formats.overflow):
            raise ArgumentError(
                f"overflow={overflow!r} is not a mode of {chip}: use {list(chip.formats.overflow)}."
            )
        if self.hccl not in (None, *_HCCL_BY_LEVEL):
            raise ArgumentError(f"hccl={hccl!r} is not defined. Use False, True or 'strict'.")
        if self.hccl == "strict" and not chip.hccl_strict:
            raise ArgumentError(f"{chip} does not support hccl='strict'. Use hccl=True.")
        if self.hccl == "strict" and self.saturates:
            raise ArgumentError("hccl='strict' needs overflow='ieee'.")

    @classmethod
    def from_options(cls, soc: str | Soc, options: Mapping[str, str], **keywords: Any) -> Device:
        """Reads the level from `ge.deterministic` and `ge.deterministicLevel`, as the graph engine does."""
        return cls(soc, level_from_options(options), **keywords)

    def at_level(self, level: int) -> Device:
        """This device at another level."""
        return self if level == self.level else dataclasses.replace(self, level=level)

    @property
    def saturates(self) -> bool:
        return (self.overflow or self.soc.formats.overflow[0]) == "saturate"

    @property
    def hccl_mode(self) -> str:
        return self.hccl or _HCCL_BY_LEVEL[self.level]

    def _options(self) -> str:
        given = {name: value for name, value in vars(self).items() if name not in ("soc", "level")}
        shown = (
            name
            for name, value in given.items()
            if value or (name == "conv_hf32" and value is False)
        )
        return "".join(f", {name}={given[name]!r}" for name in shown)

    def __str__(self) -> str:
        return f"{self.soc} at level {self.level}{self._options()}"

    def __repr__(self) -> str:
        return f"Device({str(self.soc)!r}, level={self.level}{self._options()})"


def checked_device(device: Any) -> Device:
    if not isinstance(device, Device):
        example = device if isinstance(device, str) else "ascend910b"
        raise ArgumentError(f"device={device!r} is not a Device. Pass jnpu.Device({example!r}).")
    return device
