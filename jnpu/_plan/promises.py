"""What may be relied on without a model: the vendor's promises, and the levels' definitions."""

import enum
from typing import NamedTuple

from .._chips.device import HCCL_MODES, Device
from .._chips.soc import Promise
from .cube import CubeFormat

DEFINED_AT = {"run": 1, "position": 2, "batch": 3}
"""The level whose definition gives each property."""

_COMMUTING_TERMS = 2


class Claim(NamedTuple):
    """Which row of a chip's `[promises]` speaks for a launch, and what that row's limits look at.

    Attributes:
        row: None for an op of which nothing is published.
        terms: how many the longest of its sums has.
        contiguous: whether they lie along the last axis, where a short sum fits one vector.
        cube_format: what the cube multiplies, for an op that uses it.
    """

    row: str | None
    terms: int
    contiguous: bool = True
    cube_format: CubeFormat | None = None


class Standing(enum.IntEnum):
    """Why a launch has a property, the best reason first."""

    SHOWN = enum.auto()
    BORROWED = enum.auto()
    DEFINED = enum.auto()
    UNPROMISED = enum.auto()


def _within_floor(claim: Claim, promise: Promise) -> bool:
    if claim.terms <= _COMMUTING_TERMS:
        return True
    four_bytes = claim.cube_format is not None and claim.cube_format.four_bytes
    floor = promise.float32_floor if four_bytes and promise.float32_floor else promise.floor
    return claim.contiguous and claim.terms <= floor


def _cell(claim: Claim, promise: Promise, prop: str) -> int | str:
    if prop == "batch":
        true_float32 = claim.cube_format is not None and claim.cube_format.is_true_float32
        if true_float32 and 0 < promise.float32_batch_below <= claim.terms:
            return "open"
        if claim.contiguous and 0 < promise.batch_above < claim.terms:
            return 0
    cell: int | str = getattr(promise, prop)
    return cell


def standing(claim: Claim | None, prop: str, device: Device) -> Standing:
    """`prop` is "run", "position" or "batch". Without a claim, no order can vary."""
    if claim is None:
        return Standing.SHOWN
    soc = device.soc
    promise: Promise = getattr(soc.promises, claim.row) if claim.row else Promise()
    if _within_floor(claim, promise):
        return Standing.SHOWN
    cell = 0 if prop == "run" and soc.promises.always_repeats else _cell(claim, promise, prop)
    # A collective's cells count the values of HCCL_DETERMINISTIC.
    setting = HCCL_MODES.index(device.hccl_mode) if claim.row == "collective" else device.level
    if isinstance(cell, int) and setting >= cell:
        borrowed = soc.real and soc.basis(f"promises.{claim.row}") == "assumed"
        return Standing.BORROWED if borrowed else Standing.SHOWN
    if device.level >= DEFINED_AT[prop] and cell != "never":
        return Standing.DEFINED
    # A chip that is not real is nothing but its model.
    return Standing.UNPROMISED if soc.real else Standing.SHOWN
