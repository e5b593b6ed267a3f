"""DeepSpeed ZeRO, on GPUs or on a CPU.

torchrun --nproc_per_node 2 examples/deepspeed_zero.py
"""

import deepspeed
import torch
from torch import nn

import minimoment as mm

# On a CPU, DeepSpeed would first spend minutes compiling what gloo already does.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), layer, nn.Linear(64, 100))

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
    # DeepSpeed asks for this with every optimizer that it does not ship. With offload_optimizer,
    # it also needs "zero_force_ds_cpu_optimizer": False.
    "zero_allow_untested_optimizer": True,
}
optimizer = mm.AdamMini(model, lr=3e-3)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

torch.manual_seed(engine.global_rank)
for step in range(20):
    tokens = torch.randint(100, (4, 16), device=engine.device)
    loss = nn.functional.cross_entropy(engine(tokens).transpose(1, 2), (tokens + 1) % 100)
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step} loss {loss.item():.3f}")
torch.distributed.destroy_process_group()
