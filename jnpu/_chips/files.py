"""Reads chip files: the shipped ones by name, and a user's by path."""

import dataclasses
import functools
import os
import re
import tomllib
from pathlib import Path

from .._errors import ChipError, suggestion
from .migration import Table, from_format_1
from .schema import build, expect, field_paths
from .soc import Soc

FORMAT = 2
_FILE_KEYS = ("format", "extends", "aliases", "variants")


def _normal(name: str) -> str:
    """Drops case, punctuation and the word "ascend", none of which tell two chips apart."""
    return re.sub(r"[\W_]", "", name.casefold()).removeprefix("ascend")


@functools.cache
def _shipped() -> dict[str, Table]:
    package = Path(__file__).parents[1]
    # An installed jnpu holds `socs/`. In a clone, that folder stands beside the package.
    folder = package / "socs" if (package / "socs").is_dir() else package.parent / "socs"
    return {
        file.stem: tomllib.loads(file.read_text("utf-8")) for file in sorted(folder.glob("*.toml"))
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
    """The family and the variant. An exact spelling comes first."""
    exact = name.strip()
    known = exact if exact in _names() else _normal_names().get(_normal(name))
    if known is None:
        hint = suggestion("ascend" + _normal(name), _shipped()) or suggestion(name, _names())
        raise ChipError(f"Unknown chip {name!r}.{hint} The families are {', '.join(_shipped())}.")
    return _names()[known]


def _override(base: Table, changes: Table) -> Table:
    """`base` with `changes` applied. A field that is set anew loses the label that it inherited."""
    merged = dict(base)
    changed: set[str] = set()
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = base[key] | value
            changed.update(f"{key}.{inner}" for inner in value)
        else:
            merged[key] = value
            changed.add(key)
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
    changes = expect(dict, table["variants"][variant], f"variants.{variant}")
    return _override(fields, {"name": variant} | changes)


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
    """Looks up a shipped chip.

    Args:
        name: a family ("ascend910b"), a variant ("Ascend910B3") or an alias ("Atlas A2"). Case,
            spacing and the word "ascend" do not matter, with one exception: the exact spelling
            "Ascend910B" is the vendor's name for a first-generation 910.

    Example:
        >>> import jnpu
        >>> jnpu.get_soc("atlas a2")
        <Soc Ascend910B1: 24 cube and 48 vector cores>
    """
    if isinstance(name, Soc):
        return name
    if not isinstance(name, str):
        raise ChipError(
            f"A chip is a name such as 'ascend910b' or a Soc from load_soc, not {name!r}."
        )
    return _shipped_soc(*_locate(name))


def list_socs(*, variants: bool = False) -> list[str]:
    """The names of the shipped chip families.

    Args:
        variants: name all their variants instead.

    Example:
        >>> import jnpu
        >>> "ascend950" in jnpu.list_socs(), "Ascend910B3" in jnpu.list_socs(variants=True)
        (True, True)
    """
    if variants:
        return [variant for table in _shipped().values() for variant in table["variants"]]
    return list(_shipped())


def _from_file(table: Table, stem: str, variant: str | None) -> Soc:
    version = expect(int, table.get("format", 1), "format")
    if version not in (1, FORMAT):
        raise ChipError(
            f"field 'format' is {version}, but this release reads formats 1 and {FORMAT}."
        )
    variants = expect(dict, table.get("variants", {}), "variants")
    if variant is not None and variant not in variants:
        raise ChipError(f"field 'variants' has no {variant!r}, only {list(variants)}.")
    variant = variant or next(iter(variants), None)
    fields = _resolve(table, stem, variant)
    if version == 1:
        fields = from_format_1(fields, own=table | variants.get(variant, {}))
    return _checked(fields)


def load_soc(path: str | os.PathLike[str], variant: str | None = None) -> Soc:
    """Reads a chip from a TOML file, which may build on a shipped one.

    Args:
        path: of the file.
        variant: one of its `[variants]`; by default the first.

    Example:
        >>> import jnpu, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "mine.toml")
        ...     _ = path.write_text('extends = "910B3"\\ncube_cores = 12')
        ...     jnpu.load_soc(path)
        <Soc mine: 12 cube and 40 vector cores>
    """
    if not isinstance(path, str | os.PathLike):
        raise ChipError(f"load_soc takes the path of a TOML file, not {path!r}.")
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
        return _from_file(table, Path(path).stem, variant)
    except UnicodeDecodeError:
        raise ChipError(f"{path}: not UTF-8 text. Save the file as UTF-8.") from None
    except (ChipError, tomllib.TOMLDecodeError) as error:
        raise ChipError(f"{path}: {error}") from None
    except OSError as error:
        raise ChipError(f"{path}: {error.strerror}.") from None
