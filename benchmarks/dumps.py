"""Comparing two 1 GB dumps, beside reading them. Each is timed in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch

_BYTES = 2**30

# The format, the dtype, and how many tensors share the gigabyte.
_CASES = [
    ("npy", "float32", 1),
    ("npz", "float32", 64),
    ("safetensors", "float16", 64),
    ("pt", "bfloat16", 64),
    ("msprobe", "bfloat16", 256),
]


# Each format's own loader: its module, and a statement that reads the dump `x`.
_LOADERS = {
    "npy": ("numpy", "numpy.load(x)"),
    "npz": ("numpy", "dict(numpy.load(x))"),
    "safetensors": ("safetensors.numpy", "safetensors.numpy.load_file(x)"),
    "pt": ("torch", "torch.load(x)"),
    "msprobe": ("torch", "[torch.load(file) for file in pathlib.Path(x).glob('*/*.pt')]"),
}
_COMPARE = "assert main(['compare', a, b]) == (a != b)"

# The peak is read from /proc, since `getrusage` would count the parent's.
_PROGRAM = """
import pathlib, sys, time
{imports}
a, b = sys.argv[1:]
start = time.perf_counter()
{work}
seconds = time.perf_counter() - start
print(seconds, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


class _Cost(NamedTuple):
    whole: float  # Seconds, from the start of the process to its end.
    work: float  # Seconds, once its modules are imported.
    peak: float  # MB.


def _write(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    if path.suffix == ".pt":
        torch.save(tensors, path)
    elif path.suffix == ".msprobe":
        (path / "dump_tensor_data").mkdir(parents=True, exist_ok=True)
        calls = {}
        for name, x in tensors.items():
            torch.save(x, path / "dump_tensor_data" / f"{name}.pt")
            entry = {"type": "torch.Tensor", "dtype": str(x.dtype), "shape": list(x.shape)}
            calls[name] = {"output": [entry | {"data_name": f"{name}.pt"}]}
        (path / "dump.json").write_text(json.dumps({"data": calls}))
    else:
        arrays = {name: x.numpy() for name, x in tensors.items()}
        if path.suffix == ".npy":
            np.save(path, *arrays.values())
        elif path.suffix == ".npz":
            np.savez(path, **arrays)
        else:
            safetensors.numpy.save_file(arrays, path)


def _measure(imports: str, work: str, first: Path, second: Path) -> _Cost:
    code = _PROGRAM.format(imports=imports, work=work)
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", code, first, second])
    whole = time.perf_counter() - start
    seconds, kibibytes = map(float, printed.splitlines()[-1].split())
    return _Cost(whole, seconds, kibibytes * 1024 / 1e6)


def dumps() -> None:
    torch.manual_seed(0)
    for kind, dtype_name, count in _CASES:
        dtype = getattr(torch, dtype_name)
        x = torch.randn(2**20).repeat(_BYTES // dtype.itemsize // count // 2**20)
        with tempfile.TemporaryDirectory() as folder:
            first, second = (Path(folder, f"{name}.{kind}") for name in "ab")
            noisy = x + 0.02 * torch.randn(2**20).repeat(len(x) // 2**20)
            for path, values in ((first, x.to(dtype)), (second, noisy.to(dtype))):
                _write(path, {f"Torch.mm.{i}.forward": values.clone() for i in range(count)})
            module, loader = _LOADERS[kind]
            imports = f"import {module}; from jnpu._cli import main"
            read = _measure(f"import {module}", f"for x in a, b: {loader}", first, second)
            for label, other in (("equal", first), ("noisy", second)):
                cost = _measure(imports, _COMPARE, first, other)
                name = f"compare 1 GB, {kind} of {count} {dtype_name}, {label}"
                command = _beside(cost.whole, read.whole)
                work = _beside(cost.work, read.work)
                print(f"{name:54} {command}; past imports {work}; {cost.peak:.0f} MB", flush=True)


def _beside(ours: float, plain: float) -> str:
    return f"{ours:5.2f} s {plain:5.2f} s {ours / plain:5.2f}x"
