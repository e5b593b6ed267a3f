"""A plain PyTorch loop.

python examples/plain_loop.py
"""

import torch
from torch import nn

import minimoment as mm

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), layer, nn.Linear(64, 100))

# Given the model, the optimizer finds its heads, and leaves biases and norms undecayed.
optimizer = mm.AdamMini(model, lr=3e-3, max_grad_norm=1.0)
print(optimizer.describe())

for step in range(20):
    tokens = torch.randint(100, (8, 16))
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % 100)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.3f} gradient norm {optimizer.grad_norm.item():.3f}")
