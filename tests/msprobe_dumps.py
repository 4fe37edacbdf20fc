"""Writes dumps in msprobe's format. `SAMPLE` is one that msprobe 26.2.0 wrote on a CPU."""

import json
from pathlib import Path

SAMPLE = Path(__file__).parent / "data" / "msprobe"


def edit_index(folder, change):
    """`change` is called with the dict of calls."""
    (index,) = Path(folder).rglob("dump.json")
    whole = json.loads(index.read_text())
    change(whole["data"])
    index.write_text(json.dumps(whole))


def drop_values(node):
    """Leaves what task="statistics" writes."""
    if isinstance(node, dict):
        node.pop("data_name", None)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            drop_values(child)


def write_dump(folder, calls):
    """Each call is (op, args, kwargs, results)."""
    import torch

    (folder / "dump_tensor_data").mkdir(parents=True)

    def described(value, name):
        if value is None:
            return None
        if isinstance(value, list | tuple):
            return [described(each, f"{name}.{i}") for i, each in enumerate(value)]
        if isinstance(value, dict):
            return {key: described(each, f"{name}.{key}") for key, each in value.items()}
        if isinstance(value, torch.dtype):
            return {"type": "torch.dtype", "value": str(value)}
        if not isinstance(value, torch.Tensor):
            return {"type": type(value).__name__, "value": value}
        torch.save(value.detach().contiguous(), folder / "dump_tensor_data" / f"{name}.pt")
        entry = {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": list(value.shape)}
        return entry | {"data_name": f"{name}.pt"}

    data = {}
    for number, (op, args, kwargs, results) in enumerate(calls):
        name = f"{op}.{number}.forward"
        results = results if isinstance(results, list | tuple) else [results]
        data[name] = {
            "input_args": described(args, f"{name}.input"),
            "input_kwargs": described(kwargs, f"{name}.kwargs"),
            "output": described(results, f"{name}.output"),
        }
    (folder / "dump.json").write_text(json.dumps({"task": "tensor", "data": data}))
    return folder
