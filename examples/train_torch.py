"""An ordinary torch_npu script, which knows nothing of jnpu. It prints a hash of its weights.

jnpu run --soc 910B3 --level 1 examples/train_torch.py
"""

import hashlib

import torch
import torch_npu  # noqa: F401
from torch import nn


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(8, 32)
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.embed(tokens))[:, None]
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.mlp(x[:, 0, -1])


def main() -> None:
    torch.manual_seed(0)
    with torch.device("npu"):
        model = Classifier()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(3):
        tokens = torch.randint(8, (16, 12), device="npu")
        with torch.autocast("npu", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens), tokens[:, -1])
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
    print(f"loss {loss:.3f}, weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
