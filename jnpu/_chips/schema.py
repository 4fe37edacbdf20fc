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
def _annotations(cls: Any) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def field_paths(cls: Any) -> Iterator[str]:
    """Each field, and each field of its tables as "table.field"."""
    for name, kind in _annotations(cls).items():
        yield name
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{inner.name}" for inner in dataclasses.fields(kind))


def expect(kind: type, value: Any, field: str) -> Any:
    if type(value) is not kind:
        raise ChipError(f"field {field!r} must be {_KINDS[kind]}, not {value!r}.")
    return value


def build(kind: Any, value: Any, field: str = "") -> Any:
    """Converts `value` to the annotated type `kind`, or raises an error that names `field`."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _table(kind, expect(dict, value, field), prefix=f"{field}." if field else "")
    if origin is tuple:
        return _items(arguments, expect(list, value, field), field)
    if origin is Literal:
        return _choice(arguments, value, field)
    if origin is Annotated:
        _, allowed = arguments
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


def _items(kinds: tuple[Any, ...], items: list[Any], field: str) -> tuple[Any, ...]:
    if kinds[-1] is ...:
        kinds = kinds[:1] * len(items)
    if len(items) != len(kinds):
        raise ChipError(f"field {field!r} must hold {len(kinds)} items, not {items!r}.")
    return tuple(build(kind, item, field) for kind, item in zip(kinds, items))


def _choice(choices: tuple[Any, ...], value: Any, field: str) -> Any:
    if type(value) not in map(type, choices):  # Also keeps `true` from passing as 1.
        expect(type(choices[0]), value, field)
    choice = value.strip().lower() if isinstance(value, str) else value
    if choice not in choices:
        raise ChipError(f"field {field!r} must be one of {list(choices)}, not {value!r}.")
    return choice


def _table(cls: Any, table: dict[str, Any], prefix: str) -> Any:
    kinds = _annotations(cls)
    for name in table:
        if name not in kinds:
            raise ChipError(f"unknown field {prefix + name!r}.{suggestion(name, kinds)}")
    for field in dataclasses.fields(cls):
        if field.name not in table and field.default is dataclasses.MISSING:
            raise ChipError(
                f"field {prefix + field.name!r} is missing. Set it, or inherit it with `extends`."
            )
    return cls(**{name: build(kinds[name], value, prefix + name) for name, value in table.items()})
