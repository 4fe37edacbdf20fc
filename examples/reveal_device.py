"""For the owner of a card: shows where jnpu's plans hold on the real device.

python examples/reveal_device.py --soc Ascend910B3 --level 2

Needs torch_npu. With `--device cpu` it probes PyTorch on the CPU instead, whose orders are not the
chip's. The script has been run that way only.
"""

import argparse
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import jnpu
from jnpu import ops


def verdict(black_box: Callable[[np.ndarray], np.ndarray], n: int, plan: Any) -> str:
    """Where the order of `black_box` first parts from `plan`, which `jnpu.plan` made."""
    try:
        tree = jnpu.reveal(black_box, n)
    except jnpu.RevealError as error:
        if error.tree is None:
            return str(error)
        difference = error.tree.difference(plan) or "Its shape is that of the plan."
        return f"{error} {difference}"
    return str(tree.difference(plan) or "The plan holds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soc", default="ascend910b")
    parser.add_argument("--level", type=int, default=0)
    parser.add_argument("--device", default="npu")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 300, 4096])
    options = parser.parse_args()
    device = jnpu.Device(options.soc, options.level)
    if options.device.startswith("npu"):
        importlib.import_module("torch_npu").npu.set_deterministic_level(options.level)

    def total(x: np.ndarray) -> np.ndarray:
        return torch.from_numpy(x).to(options.device).sum().cpu().numpy()

    def product(x: np.ndarray) -> np.ndarray:
        row = torch.from_numpy(x).to(options.device)[None]
        ones = torch.ones(len(x), 16, device=options.device)
        return (row @ ones)[0, 0].cpu().numpy()

    for n in options.sizes:
        row = jax.ShapeDtypeStruct((1, n), "float32")
        ones = jax.ShapeDtypeStruct((n, 16), "float32")
        sum_plan = jnpu.plan(ops.sum, row, -1, device=device)
        matmul_plan = jnpu.plan(ops.matmul, row, ones, device=device)
        for black_box, plan in ((total, sum_plan), (product, matmul_plan)):
            print(f"{plan.op} of {n} terms, planned as {plan.order}: {verdict(black_box, n, plan)}")


if __name__ == "__main__":
    main()
