"""The graph engine's `ge.deterministic` and `ge.deterministicLevel` options."""

from collections.abc import Mapping

from .._errors import ArgumentError, suggestion

FLAG, LEVEL = "ge.deterministic", "ge.deterministicLevel"


def _read(options: Mapping[str, str], name: str, allowed: str) -> int | None:
    if name not in options:
        return None
    text = str(options[name]).strip()
    if text not in list(allowed):
        raise ArgumentError(
            f"E10001: value {options[name]!r} for {name} is invalid. Use {', '.join(allowed)}."
        )
    return int(text)


def level_from_options(options: Mapping[str, str]) -> int:
    """The level at which kernels run. The pair is cross-checked only if the level is given."""
    if not isinstance(options, Mapping):
        raise ArgumentError(f"options={options!r} must be a dict, such as {{{FLAG!r}: '1'}}.")
    for name in options:
        # Other graph options may come along, but a misspelling of these two must not pass as "off".
        if name not in (FLAG, LEVEL) and "determinis" in str(name).lower():
            raise ArgumentError(f"Unknown option {name!r}.{suggestion(name, (FLAG, LEVEL))}")
    flag, level = _read(options, FLAG, "01") or 0, _read(options, LEVEL, "0123")
    if level is None:
        return flag
    if bool(flag) != bool(level):
        raise ArgumentError(
            f"E10001: value {flag} / {level} for {FLAG} / {LEVEL} is invalid. "
            "The two must be both zero or both non-zero."
        )
    return level
