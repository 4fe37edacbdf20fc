"""Comparing two 1 GB dumps, beside reading them. Each is timed in a process of its own."""

import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from jnpu._cli import main

_BYTES = 2**30
_REPEATS = 3

# The format, the dtype, and how many tensors share the gigabyte.
_CASES = [
    ("npy", "float32", 1),
    ("npz", "float32", 64),
    ("safetensors", "float16", 64),
    ("pt", "bfloat16", 64),
    ("msprobe", "bfloat16", 256),
]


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


def _read(path: Path) -> object:
    """With the format's own loader."""
    if path.suffix == ".pt":
        return torch.load(path, weights_only=True)
    if path.suffix == ".msprobe":
        return [torch.load(file, weights_only=True) for file in path.glob("*/*.pt")]
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    loaded = np.load(path)
    return loaded if path.suffix == ".npy" else dict(loaded)


def _measure(job: str, first: str, second: str) -> None:
    """Prints the best time in seconds, and this process's peak memory in MB. Linux only."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        if job == "read":
            _read(Path(first))
            _read(Path(second))
        else:
            with contextlib.redirect_stdout(io.StringIO()):
                status = main(["compare", first, second])
            assert status == (0 if first == second else 1)
        times.append(time.perf_counter() - start)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(min(times), int(peak) * 1024 / 1e6)


def _in_a_process(job: str, first: Path, second: Path) -> list[float]:
    command = [sys.executable, __file__, job, str(first), str(second)]
    return list(map(float, subprocess.check_output(command).split()))


def dumps() -> None:
    torch.manual_seed(0)
    for kind, dtype_name, count in _CASES:
        dtype = getattr(torch, dtype_name)
        x = torch.randn(2**20).repeat(_BYTES // dtype.itemsize // count // 2**20)
        with tempfile.TemporaryDirectory() as folder:
            first, second = (Path(folder, f"{name}.{kind}") for name in "ab")
            for path, factor in ((first, 1.0), (second, 1.01)):  # Every element differs.
                values = (x * factor).to(dtype)
                _write(path, {f"Torch.mm.{i}.forward": values.clone() for i in range(count)})
            reading, _ = _in_a_process("read", first, second)
            for label, other in (("equal", first), ("all differ", second)):
                comparing, peak = _in_a_process("compare", first, other)
                name = f"compare 1 GB, {kind} of {count} {dtype_name}, {label}"
                times = f"{comparing * 1e3:9.0f} ms {reading * 1e3:9.0f} ms"
                print(
                    f"{name:54} {times} {comparing / reading:7.2f}x time {peak:6.0f} MB", flush=True
                )


if __name__ == "__main__":
    _measure(*sys.argv[1:])
