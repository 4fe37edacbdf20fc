"""Builds descriptor dataclasses from parsed TOML, checking each field against its annotation."""

import dataclasses
import functools
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from .._dtypes import as_dtype
from .._errors import ChipError, DtypeError, suggestion
from .soc import DtypeName

_KINDS = {
    bool: "true or false",
    int: "an integer",
    str: "a string",
    list: "a list",
    dict: "a table",
}


@functools.cache
def _fields(cls: Any) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def field_paths(cls: Any) -> Iterator[str]:
    for name, kind in _fields(cls).items():
        yield name
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{inner.name}" for inner in dataclasses.fields(kind))


def expect(kind: type, value: Any, field: str) -> Any:
    if type(value) is not kind:
        raise ChipError(f"field {field!r} must be {_KINDS[kind]}, not {value!r}.")
    return value


def build(kind: Any, value: Any, field: str = "") -> Any:
    """Converts `value` to the annotated type `kind`, or raises an error that names `field`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _build_table(kind, expect(dict, value, field), f"{field}." if field else "")
    if origin is tuple:
        items = expect(list, value, field)
        kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        if len(items) != len(kinds):
            raise ChipError(f"field {field!r} must hold {len(kinds)} items, not {value!r}.")
        return tuple(build(item_kind, item, field) for item_kind, item in zip(kinds, items))
    if origin is Literal:
        choice = expect(type(arguments[0]), value, field)
        choice = choice.strip().lower() if isinstance(choice, str) else choice
        if choice not in arguments:
            raise ChipError(f"field {field!r} must be one of {list(arguments)}, not {value!r}.")
        return choice
    if origin is Annotated:
        allowed = arguments[1]
        if expect(int, value, field) not in allowed:
            raise ChipError(
                f"field {field!r} must be from {allowed[0]} to {allowed[-1]}, not {value}."
            )
        return value
    if kind is DtypeName:
        try:
            return _dtype_name(expect(str, value, field))
        except DtypeError as error:
            raise ChipError(f"field {field!r}: {error}") from None
    return expect(kind, value, field)


@functools.cache
def _dtype_name(spelling: str) -> str:
    return as_dtype(spelling).name


def _build_table(cls: Any, table: dict[str, Any], prefix: str) -> Any:
    fields = _fields(cls)
    for name in table:
        if name not in fields:
            raise ChipError(f"unknown field {prefix + name!r}.{suggestion(name, fields)}")
    for name in fields:
        if name not in table:
            raise ChipError(
                f"field {prefix + name!r} is missing. Set it, or inherit it with `extends`."
            )
    return cls(**{name: build(kind, table[name], prefix + name) for name, kind in fields.items()})
