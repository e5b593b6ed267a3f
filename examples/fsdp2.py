"""FSDP2, on GPUs or on a CPU.

torchrun --nproc_per_node 2 examples/fsdp2.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import minimoment as mm

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), layer, nn.Linear(64, 100))
fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)

# Built after the sharding, like any optimizer. The gradient norm is that of the whole model.
optimizer = mm.AdamMini(model, lr=3e-3, max_grad_norm=1.0)

torch.manual_seed(dist.get_rank())
for step in range(20):
    tokens = torch.randint(100, (4, 16), device=device)
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), (tokens + 1) % 100)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.3f}")
dist.destroy_process_group()
