"""Times jnpu beside plain JAX, in one run.

python benchmarks/run.py [GROUP ...]

The two sides take turns, and each ratio is of the fastest turns. docs/benchmarks.md has the
figures.
"""

import importlib
import sys

import gpu_passes
import jax
import programs
import pytorch
import serving
import single_ops
import values
import ways

GROUPS = {
    "matmul": single_ops.matmul,
    "cores": single_ops.cores,
    "rows": single_ops.rows,
    "serving": serving.serving,
    "fused": serving.fused,
    "random": single_ops.random,
    "model": programs.model,
    "sweep": programs.sweep,
    "races": programs.races,
    "ways": ways.ways,
    "pytorch": pytorch.pytorch,
    "values": values.values,
    "torch_values": values.torch_values,
    "dumps": lambda: importlib.import_module("dumps").dumps(),
    "first_call": programs.first_call,
    "gpu_passes": gpu_passes.gpu_passes,
    "startup": programs.startup,
}


def main(names: list[str]) -> None:
    for name in names:
        if name not in GROUPS:
            sys.exit(f"Unknown group {name!r}. Choose from {', '.join(GROUPS)}.")
    print("The columns are jnpu, the plain way and their ratio")
    for name in names or GROUPS:
        GROUPS[name]()
    # Last, since asking starts the backend, and `jnpu.npu.install` should come before that.
    print(f"JAX {jax.__version__} on {jax.default_backend()}")


if __name__ == "__main__":
    main(sys.argv[1:])
