"""The graph engine's options. One that could change numerics is modelled or refused."""

import re
from collections.abc import Mapping
from typing import Literal

from .._errors import ArgumentError, suggestion

FLAG = "ge.deterministic"
LEVEL = "ge.deterministicLevel"
PRECISION = "ge.exec.precision_mode"
PRECISION_V2 = "ge.exec.precision_mode_v2"
SOC = "ge.socVersion"

Precision = Literal["must_keep_origin_dtype", "force_fp16", "allow_fp32_to_fp16"]

_MODELLED: dict[str, dict[str, Precision]] = {
    PRECISION: {
        "must_keep_origin_dtype": "must_keep_origin_dtype",
        "force_fp16": "force_fp16",
        "allow_fp32_to_fp16": "allow_fp32_to_fp16",
    },
    PRECISION_V2: {"origin": "must_keep_origin_dtype", "fp16": "force_fp16"},
}
# fmt: off
_NOT_MODELLED = {
    PRECISION: (
        "allow_fp32_to_bf16", "force_fp32", "cube_fp16in_fp32out", "allow_mix_precision",
        "allow_mix_precision_fp16", "allow_mix_precision_bf16",
    ),
    PRECISION_V2: (
        "cube_fp16in_fp32out", "mixed_float16", "mixed_bfloat16", "mixed_hif8", "cube_hif8",
    ),
}
# fmt: on

# Options for dumps, logs, caches, memory and placement, which change no value.
_HARMLESS = re.compile(
    r"dump(?!able)|profiling|(?<![a-z])log|loglevel|debug_?dir|cache|memory|memsize|timeout"
    r"|\.(deviceid|sessionid|jobid|rankid|graphrunmode)$",
    re.IGNORECASE,
)


def _check_names(options: Mapping[str, str]) -> None:
    if not isinstance(options, Mapping):
        raise ArgumentError(f"options={options!r} must be a dict, such as {{{FLAG!r}: '1'}}.")
    known = (FLAG, LEVEL, PRECISION, PRECISION_V2, SOC)
    for name in map(str, options):
        if name in known or _HARMLESS.search(name):
            continue
        advice = suggestion(name, known) + " Remove it to go on without it."
        if "hf32" in name.lower():
            advice = " Pass hf32= and conv_hf32= instead."
        raise ArgumentError(
            f"jnpu does not model the option {name!r}, which may change numerics.{advice}"
        )


def _digit(options: Mapping[str, str], name: str, highest: int) -> int | None:
    if name not in options:
        return None
    allowed = [str(digit) for digit in range(highest + 1)]
    text = str(options[name]).strip()
    if text not in allowed:
        raise ArgumentError(
            f"E10001: value {options[name]!r} for {name} is invalid. Use {', '.join(allowed)}."
        )
    return int(text)


def level_from_options(options: Mapping[str, str]) -> int:
    """The level at which kernels run. The pair is cross-checked only if the level is given."""
    _check_names(options)
    flag = _digit(options, FLAG, highest=1) or 0
    level = _digit(options, LEVEL, highest=3)
    if level is None:
        return flag
    if bool(flag) != bool(level):
        raise ArgumentError(
            f"E10001: value {flag} / {level} for {FLAG} / {LEVEL} is invalid. "
            "The two must be both zero or both non-zero."
        )
    return level


def checked_precision(
    value: object, spellings: tuple[str, ...] = (PRECISION, PRECISION_V2)
) -> Precision:
    """A precision mode by its older name, given a value of one of these options."""
    text = str(value).strip().lower()
    modelled = {name: mode for option in spellings for name, mode in _MODELLED[option].items()}
    if text in modelled:
        return modelled[text]
    advice = f"Use {', '.join(modelled)}."
    if any(text in _NOT_MODELLED[option] for option in spellings):
        raise ArgumentError(f"jnpu does not model the precision mode {text!r}. {advice}")
    raise ArgumentError(f"E10001: value {value!r} for {spellings[0]} is invalid. {advice}")


def precision_from_options(options: Mapping[str, str]) -> Precision | None:
    """An empty value counts as none."""
    given = [name for name in (PRECISION, PRECISION_V2) if str(options.get(name, "")).strip()]
    if len(given) > 1:
        raise ArgumentError(f"E10056: give {PRECISION} or {PRECISION_V2}, but not both.")
    return checked_precision(options[given[0]], (given[0],)) if given else None
