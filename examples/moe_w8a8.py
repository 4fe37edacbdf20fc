"""A W8A8 mixture-of-experts block in torch_npu calls: audited on two chips, and then cured.

python examples/moe_w8a8.py
"""

import torch
from torch import Tensor, nn

import jnpu

jnpu.npu.install("Ascend910B3")

import torch_npu  # noqa: E402  It can be imported once a chip is installed.

WIDTH, HIDDEN, EXPERTS, CHOICES = 2048, 64, 8, 2


class Quantized(nn.Module):
    """int8 weights `[..., K, N]`, with a scale for each column."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-127, 128, shape, dtype=torch.int8), False)
        scale = (1 + torch.rand(*shape[:-2], shape[-1])) / (127 * shape[-2] ** 0.5)
        self.scale = nn.Parameter(scale.bfloat16(), False)


class Block(nn.Module):
    """A residual norm, routed experts, and a shared expert."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH, dtype=torch.bfloat16))
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False, dtype=torch.bfloat16)
        self.up = Quantized(EXPERTS, WIDTH, 2 * HIDDEN)
        self.down = Quantized(EXPERTS, HIDDEN, WIDTH)
        self.shared = Quantized(WIDTH, WIDTH)

    def normalise(self, x: Tensor, residual: Tensor) -> Tensor:
        return torch_npu.npu_add_rms_norm(x, residual, self.gamma)[0]

    def shared_expert(self, x: Tensor) -> Tensor:
        codes, scale = torch_npu.npu_dynamic_quant(x)
        weight, weight_scale = self.shared.weight, self.shared.scale
        return torch_npu.npu_quant_matmul(
            codes, weight, weight_scale, pertoken_scale=scale, output_dtype=x.dtype
        )

    def grouped(self, layer: Quantized, rows: Tensor, totals: Tensor) -> Tensor:
        codes, scale = torch_npu.npu_dynamic_quant(rows)
        (product,) = torch_npu.npu_grouped_matmul(
            [codes],
            [layer.weight],
            scale=[layer.scale],
            per_token_scale=[scale],
            group_list=totals,
            split_item=2,
            group_type=0,
            output_dtype=rows.dtype,
        )
        return product

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        x = self.normalise(x, residual)
        weights, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(self.router(x), k=CHOICES)
        rows, places, totals, _ = torch_npu.npu_moe_init_routing_v2(
            x, experts, expert_num=EXPERTS, expert_tokens_num_flag=True
        )
        hidden = torch_npu.npu_swiglu(self.grouped(self.up, rows, totals))
        rows = self.grouped(self.down, hidden, totals)
        return torch_npu.npu_moe_token_unpermute(rows, places, weights) + self.shared_expert(x)


class CuredBlock(Block):
    """The same block, as the audit advises."""

    def normalise(self, x: Tensor, residual: Tensor) -> Tensor:
        return torch_npu.npu_rms_norm(x + residual, self.gamma)[0]

    def shared_expert(self, x: Tensor) -> Tensor:
        codes, scale = torch_npu.npu_dynamic_quant(x)
        weight, weight_scale = self.shared.weight, self.shared.scale
        sums = torch_npu.npu_quant_matmul(codes, weight, weight_scale, output_dtype=torch.int32)
        return (sums.float() * weight_scale.float() * scale[:, None]).to(x.dtype)


def tokens(count: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    x, residual = torch.randn(2, count, WIDTH, generator=generator).bfloat16()
    return x, residual


def changed_by_one_more_row(block: Block, device: jnpu.Device) -> int:
    """How many of the first 40 tokens' results change when a 41st joins them."""
    run = jnpu.emulate(block, device)
    x, residual = tokens(41)
    return jnpu.compare(run(x[:40], residual[:40]), run(x, residual)[:40]).count


def main() -> None:
    torch.manual_seed(0)
    for kind, chip in ((Block, "Ascend910B3"), (Block, "ascend950"), (CuredBlock, "Ascend910B3")):
        block, device = kind(), jnpu.Device(chip, level=3)
        print(jnpu.audit(block, *tokens(4), in_axes=0, device=device))
        print(f"From 40 rows to 41, {changed_by_one_more_row(block, device)} results change.\n")


if __name__ == "__main__":
    main()
