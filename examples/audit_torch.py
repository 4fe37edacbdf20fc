"""Audits a Hugging Face PyTorch model from its configuration alone.

python examples/audit_torch.py

The model has the sizes of an 8-billion-parameter Llama, cut to two layers, and no weights.
Needs the torch extra and transformers.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import jnpu


def audit() -> jnpu.Report:
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=2,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16).eval()
    tokens = torch.ones(2, 16, dtype=torch.long)
    return jnpu.audit(model, tokens, device=jnpu.Device("ascend910b", level=1), length_axes=1)


if __name__ == "__main__":
    print(audit())
