"""A chip together with its deterministic level and precision options."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax

from .._errors import ArgumentError
from .files import get_soc
from .options import SOC, Precision, checked_precision, level_from_options, precision_from_options
from .soc import Soc

HCCL_MODES = ("false", "true", "strict")
_HCCL_BY_LEVEL = ("false", "true", "strict", "strict")


def checked_level(level: Any, soc: Soc) -> int:
    is_integer = isinstance(level, numbers.Integral) and not isinstance(level, bool)
    if not is_integer or int(level) not in range(4):
        raise ArgumentError(
            f"level={level!r} is not defined. Use 0 (off), 1 (run), 2 (position) or 3 (batch)."
        )
    if int(level) > soc.max_level:
        raise ArgumentError(
            f"{soc} does not support level={level}. Its highest level is {soc.max_level}."
        )
    return int(level)


def _lower_case(value: object) -> str | None:
    return None if value is None else str(value).lower()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Device:
    """An emulated chip at a deterministic level. Immutable and hashable, and an argument for `jit`.

    Args:
        soc: a chip name or a `Soc`.
        level: 0 promises nothing; 1, the same bits on every run; 2, also in every row; 3, also at
            every batch size.
        hf32: round the float32 operands of matmuls to HF32.
        conv_hf32: the same for convolutions. By default on where the chip has HF32 but no float32
            convolution.
        allow_fp16: convert float32 operands to float16 where the cube would refuse them.
        precision: the graph engine's precision mode: "must_keep_origin_dtype" (the default here,
            but not atc's), "force_fp16" or "allow_fp32_to_fp16"; or "origin" or "fp16".
        overflow: "ieee" or "saturate". By default the chip's own mode.
        hccl: `HCCL_DETERMINISTIC`: False, True or "strict". By default False at level 0, True at
            level 1 and "strict" above, which is jnpu's choice: torch_npu never selects "strict".

    Example:
        >>> import jnpu
        >>> jnpu.Device("910B3", hf32=True).at_level(2)
        Device('Ascend910B3', level=2, hf32=True)
    """

    soc: Soc
    level: int
    hf32: bool
    conv_hf32: bool | None
    allow_fp16: bool
    precision: Precision | None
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
        precision: str | None = None,
        overflow: str | None = None,
        hccl: bool | str | None = None,
    ) -> None:
        chip = get_soc(soc)
        mode = None if precision is None else checked_precision(precision)
        if mode == "must_keep_origin_dtype":
            if allow_fp16:
                raise ArgumentError(f"allow_fp16=True contradicts precision={precision!r}.")
            mode = None
        vars(self).update(
            soc=chip,
            level=checked_level(level, chip),
            hf32=hf32,
            conv_hf32=conv_hf32,
            allow_fp16=allow_fp16,
            precision=mode,
            overflow=_lower_case(overflow),
            hccl=_lower_case(hccl),
        )
        self._check_options()

    def _check_options(self) -> None:
        chip = self.soc
        flags = {
            "hf32": self.hf32,
            "conv_hf32": self.conv_hf32 or False,
            "allow_fp16": self.allow_fp16,
        }
        for name, value in flags.items():
            if not isinstance(value, bool):
                raise ArgumentError(f"{name}={value!r} must be True or False.")
        if (self.hf32 or self.conv_hf32) and not chip.cube.hf32_bits:
            raise ArgumentError(f"{chip} has no HF32. For float32 operands, use allow_fp16=True.")
        if (self.hf32 or self.conv_hf32) and self.precision == "force_fp16":
            raise ArgumentError("Under force_fp16 no float32 operand is left to round to HF32.")
        if self.overflow not in (None, *chip.formats.overflow):
            modes = list(chip.formats.overflow)
            raise ArgumentError(f"overflow={self.overflow!r} is not a mode of {chip}: use {modes}.")
        if self.hccl not in (None, *HCCL_MODES):
            raise ArgumentError(f"hccl={self.hccl!r} is not defined. Use False, True or 'strict'.")
        if self.hccl == "strict" and not chip.hccl_strict:
            raise ArgumentError(f"{chip} does not support hccl='strict'. Use hccl=True.")
        if self.hccl == "strict" and self.saturates:
            raise ArgumentError("hccl='strict' needs overflow='ieee'.")

    @classmethod
    def from_options(cls, soc: str | Soc, options: Mapping[str, str], **keywords: Any) -> Self:
        """A device as the graph engine's options describe it.

        Args:
            soc: a chip name or a `Soc`.
            options: `ge.deterministic`, `ge.deterministicLevel`, and `ge.exec.precision_mode` or
                its `_v2`. Any other that could change numerics is refused.
            keywords: further options of `Device`.

        Example:
            >>> import jnpu
            >>> options = {"ge.deterministic": "1", "ge.exec.precision_mode_v2": "fp16"}
            >>> jnpu.Device.from_options("Ascend310P3", options)
            Device('Ascend310P3', level=1, precision='force_fp16')
        """
        level = level_from_options(options)
        if SOC in options and get_soc(options[SOC]).name != get_soc(soc).name:
            raise ArgumentError(f"{SOC} is {options[SOC]!r}, but the chip is {get_soc(soc)}.")
        if precision := precision_from_options(options):
            if keywords.get("precision") is not None:
                raise ArgumentError(
                    "Give the precision mode as an option or as a keyword, not both."
                )
            keywords["precision"] = precision
        return cls(soc, level, **keywords)

    def at_level(self, level: int) -> Self:
        """This device at another level."""
        return self if level == self.level else dataclasses.replace(self, level=level)

    @property
    def saturates(self) -> bool:
        return (self.overflow or self.soc.formats.overflow[0]) == "saturate"

    @property
    def hccl_mode(self) -> str:
        return self.hccl or _HCCL_BY_LEVEL[self.level]

    def _options(self) -> str:
        """Those that are not at their defaults, each after a comma."""
        defaults = Device.__init__.__kwdefaults__ or {}
        given = {name: getattr(self, name) for name in defaults}
        return "".join(
            f", {name}={value!r}" for name, value in given.items() if value != defaults[name]
        )

    def __str__(self) -> str:
        return f"{self.soc} at level {self.level}{self._options()}"

    def __repr__(self) -> str:
        return f"Device({str(self.soc)!r}, level={self.level}{self._options()})"


def checked_device(device: Any) -> Device:
    if not isinstance(device, Device):
        example = device if isinstance(device, str) else "ascend910b"
        raise ArgumentError(f"device={device!r} is not a Device. Pass jnpu.Device({example!r}).")
    return device


@functools.cache
def without_saturation(device: Device) -> Device:
    """The same device as if it overflowed to inf, which its chip may have no mode for."""
    formats = dataclasses.replace(device.soc.formats, overflow=("ieee",))
    return dataclasses.replace(
        device, soc=dataclasses.replace(device.soc, formats=formats), overflow=None
    )
