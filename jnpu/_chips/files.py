"""Reads chip files: the shipped ones by name, and a user's by path."""

import dataclasses
import functools
import importlib.resources
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from .._errors import ChipError, suggestion
from .schema import build, expect, field_paths
from .soc import Soc

FORMAT = 1
_FILE_KEYS = ("format", "extends", "aliases", "variants")
Table = dict[str, Any]


def _normal(name: str) -> str:
    """Drops case, punctuation and the word "ascend", none of which tell two chips apart."""
    return re.sub(r"[\W_]", "", name.casefold()).removeprefix("ascend")


@functools.cache
def _shipped() -> dict[str, Table]:
    files = sorted(importlib.resources.files("jnpu.socs").iterdir(), key=lambda file: file.name)
    return {
        f.name[:-5]: tomllib.loads(f.read_text("utf-8")) for f in files if f.name.endswith(".toml")
    }


@functools.cache
def _names() -> dict[str, tuple[str, str]]:
    """Every accepted name, with its family and variant. A family's first variant is its default."""
    names: dict[str, tuple[str, str]] = {}
    for family, table in _shipped().items():
        default = next(iter(table["variants"]))
        names |= {alias: (family, default) for alias in (family, *table.get("aliases", ()))}
        names |= {variant: (family, variant) for variant in table["variants"]}
    return names


@functools.cache
def _normal_names() -> dict[str, str]:
    # "Ascend910B" is a first-generation 910; any other spelling of it means the ascend910b family.
    return {_normal(name): name for name in (*_names(), *_shipped())}


def _locate(name: str) -> tuple[str, str]:
    known = name.strip() if name.strip() in _names() else _normal_names().get(_normal(name))
    if known is None:
        hint = suggestion("ascend" + _normal(name), _shipped()) or suggestion(name, _names())
        raise ChipError(f"Unknown chip {name!r}.{hint} The families are {', '.join(_shipped())}.")
    return _names()[known]


def _override(base: Table, changes: Table) -> Table:
    """`base` with `changes` applied. A field that is set anew loses the label that it inherited."""
    merged, changed = dict(base), set(changes)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = base[key] | value
            changed = changed - {key} | {f"{key}.{inner}" for inner in value}
        else:
            merged[key] = value
    inherited = [field for field in base.get("assumed", ()) if field not in changed]
    return merged | {"assumed": inherited + expect(list, changes.get("assumed", []), "assumed")}


def _resolve(table: Table, family: str, variant: str | None) -> Table:
    """The complete fields of one variant of the chip that `table` describes."""
    base: Table = {"description": "", "real": True}
    if "extends" in table:
        try:
            parent, parent_variant = _locate(expect(str, table["extends"], "extends"))
        except ChipError as error:
            raise ChipError(f"field 'extends': {error}") from None
        base = _resolve(_shipped()[parent], parent, parent_variant)
    own = {key: value for key, value in table.items() if key not in _FILE_KEYS}
    family = own.get("family", own.get("name", family))
    fields = _override(base, {"family": family, "name": family} | own)
    if variant is None:
        return fields
    return _override(
        fields, {"name": variant} | expect(dict, table["variants"][variant], f"variants.{variant}")
    )


def _checked(fields: Table) -> Soc:
    soc: Soc = build(Soc, fields)
    known = list(field_paths(Soc))
    for field in soc.assumed:
        if field not in known:
            raise ChipError(
                f"field 'assumed' lists {field!r}, which is no field.{suggestion(field, known)}"
            )
    if not soc.formats.overflow:
        raise ChipError("field 'formats.overflow' must list at least one mode.")
    if soc.matmul.rotate_chunk % 16:
        raise ChipError(
            f"field 'matmul.rotate_chunk' must be a multiple of 16, not {soc.matmul.rotate_chunk}."
        )
    if soc.matmul.rotate_min_k and (soc.matmul.float32_span or soc.matmul.stream_min_k):
        raise ChipError(
            "field 'matmul.rotate_min_k' must be 0 where stream_min_k or float32_span is set."
        )
    return dataclasses.replace(soc, assumed=tuple(sorted(set(soc.assumed))))


@functools.cache
def _shipped_soc(family: str, variant: str) -> Soc:
    return _checked(_resolve(_shipped()[family], family, variant))


def get_soc(name: str | Soc) -> Soc:
    """Looks up a shipped chip by family ("ascend910b"), variant ("Ascend910B3") or alias ("Atlas A2").

    Case, spacing and the word "ascend" do not matter, with one exception: the exact spelling
    "Ascend910B" is the vendor's name for a first-generation 910.
    """
    if isinstance(name, Soc):
        return name
    if not isinstance(name, str):
        raise ChipError(
            f"A chip is a name such as 'ascend910b' or a Soc from load_soc, not {name!r}."
        )
    return _shipped_soc(*_locate(name))


def list_socs(*, variants: bool = False) -> list[str]:
    """The names of the shipped chip families, or of all their variants."""
    if variants:
        return [variant for table in _shipped().values() for variant in table["variants"]]
    return list(_shipped())


def load_soc(path: str | os.PathLike[str], variant: str | None = None) -> Soc:
    """Reads a chip from a TOML file, which may build on a shipped one with `extends = "ascend910b"`.

    If the file has a `[variants]` table, `variant` picks one; the first is the default.
    """
    if not isinstance(path, str | os.PathLike):
        raise ChipError(f"load_soc takes the path of a TOML file, not {path!r}.")
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
        if expect(int, table.get("format", FORMAT), "format") != FORMAT:
            raise ChipError(
                f"field 'format' is {table['format']}, but this release reads format {FORMAT}."
            )
        variants = expect(dict, table.get("variants", {}), "variants")
        if variant is not None and variant not in variants:
            raise ChipError(f"field 'variants' has no {variant!r}, only {list(variants)}.")
        return _checked(_resolve(table, Path(path).stem, variant or next(iter(variants), None)))
    except UnicodeDecodeError:
        raise ChipError(f"{path}: not UTF-8 text. Save the file as UTF-8.") from None
    except (ChipError, tomllib.TOMLDecodeError) as error:
        raise ChipError(f"{path}: {error}") from None
    except OSError as error:
        raise ChipError(f"{path}: {error.strerror}.") from None
