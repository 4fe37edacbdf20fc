"""Reads chip files of format 1.

The fields that format 2 adds all have defaults, which turn their rules off. So a file that extends
nothing keeps its meaning, and only what format 1 spelt otherwise is translated here.
"""

from typing import Any

from .._errors import ChipError
from .schema import expect

Table = dict[str, Any]

_LEVEL_3_OPS = ("matmul", "sum", "softmax", "rms_norm", "attention")


def from_format_1(fields: Table, own: Table) -> Table:
    """`fields` are the chip's, inherited ones included. `own` names those that the file sets."""
    fields = dict(fields)
    if "races" in own and "scatter_add" in expect(list, fields["races"], "races"):
        # It also stood for JAX's scatters of single elements.
        fields["races"] = [*fields["races"], "index_put"]
    if "level3_documented" in fields:
        documented = expect(list, fields.pop("level3_documented"), "level3_documented")
        fields["promises"] = _with_level_3(fields.get("promises", {}), documented)
    renamed = {"level3_documented": "promises"}
    fields["assumed"] = [renamed.get(str(field), field) for field in fields["assumed"]]
    return fields


def _with_level_3(promises: Table, documented: list[Any]) -> Table:
    """The list named the ops whose batch consistency at level 3 is public."""
    names = [expect(str, name, "level3_documented").strip().lower() for name in documented]
    if not set(names) <= set(_LEVEL_3_OPS):
        raise ChipError(f"field 'level3_documented' must list some of {list(_LEVEL_3_OPS)}.")
    promises = dict(promises)
    for op in _LEVEL_3_OPS:
        row = promises.get(op, {})
        if row.get("batch", "open") in (3, "open"):
            promises[op] = row | {"batch": 3 if op in names else "open"}
    return promises
